"""What the owner of a job learns from its own log."""

import os
import signal
import sys

import psutil
import pytest

from tests.scenarios.backends import GLOO
from tests.scenarios.harness import (
    Started,
    environment,
    free_port,
    hooked,
    socket_path,
    start_agent,
    start_run,
    torchrun,
    wait_until,
)
from tests.scenarios.job_log import CASES, check_log

ONE_RANK = [sys.executable, "-c", "import torch.distributed as d; d.init_process_group('gloo'); print('trained')"]


def as_only_rank():
    return {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}


def until_logged(job, words):
    wait_until(lambda: words in job.stderr, lambda: f"{words!r} in:\n{job.stderr}")


@pytest.mark.parametrize(("name", "culprit", "has_line", "way"), CASES)
def test_the_end_of_the_log_names_the_culprit(tmp_path, name, culprit, has_line, way):
    check_log(tmp_path, GLOO, name, culprit, has_line, way)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"STALLWATCH": "YES", "STALLWATCH_SOCKET": "/nowhere.sock"}, "no agent answers at /nowhere.sock. Start"),
        ({"STALLWATCH": "enable"}, "STALLWATCH=enable cannot be read: expected 1, true"),
    ],
)
def test_a_job_that_is_not_watched_is_told_why_once(tmp_path, variables, words):
    with Started(ONE_RANK, tmp_path, "job", environment(**variables, **as_only_rank())) as job:
        assert (job.wait(), job.printed) == (0, "trained\n")
    [line] = [line for line in job.stderr.splitlines() if "stallwatch" in line]
    assert line.startswith("stallwatch: this job is not watched")
    assert words in line


def test_a_job_with_an_unreadable_setting_is_told_and_never_aborted(tmp_path):
    flags = ("--on-incident", "abort", "--stall-after", "3")
    with socket_path() as path, start_agent(tmp_path, path, *flags) as agent:
        env = hooked(path, STALLWATCH_ON_INCIDENT="off")
        with Started(torchrun("faults.py", "stalls_twice", tmp_path), tmp_path, "job", env) as job:
            until_logged(job, "\nstallwatch: Evidence: ")
            for gate in ("first", "second"):
                (tmp_path / gate).touch()
            assert job.wait() == 0
    assert job.stderr.count("STALLWATCH_ON_INCIDENT=off is ignored (expected one of report") == 1
    assert "the job is left running" in job.stderr
    assert "\nstallwatch: job faults is moving again" in job.stderr
    assert not agent.incidents()[0].get("actions")


def test_the_verdict_is_printed_once_when_rank_zero_is_frozen(tmp_path):
    with (
        socket_path() as path,
        start_agent(tmp_path, path, "--stall-after", "3"),
        Started(torchrun("endless.py"), tmp_path, "job", hooked(path)) as job,
    ):
        until_logged(job, "watching job endless")
        first = next(x for x in job.process.children() if x.environ().get("RANK") == "0")
        first.send_signal(signal.SIGSTOP)
        until_logged(job, "Culprit: rank 0")
    assert job.stderr.count("stallwatch: job endless") == 1


def test_abort_ends_the_ranks_children(tmp_path):
    command = torchrun("leaves_a_child.py", tmp_path)
    with start_run(tmp_path, command, "--on-incident", "abort") as watcher:
        assert watcher.wait() == 86
        children = [int(path.name.removeprefix("child")) for path in tmp_path.glob("child*")]
        running = [x for x in children if psutil.pid_exists(x) and psutil.Process(x).status() != psutil.STATUS_ZOMBIE]
        for pid in running:
            os.kill(pid, signal.SIGKILL)
    assert (len(children), running) == (2, [])
