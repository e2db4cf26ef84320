"""Healthy jobs get no incident, and are the same with stallwatch as without."""

import contextlib
import os
import random
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.scenarios.harness import (
    JOBS,
    Started,
    Watcher,
    environment,
    free_port,
    hooked,
    run,
    socket_path,
    start_agent,
    start_run,
    torchrun,
    wait_until,
)

pytestmark = pytest.mark.slow

STALL_AFTER_S = 3
EAGER_TO_KILL = ("--stall-after", str(STALL_AFTER_S), "--on-incident", "abort")


def few_threads():
    """The limit counts all threads of a user, and not those of root. So each job gets a user of its own."""
    user = random.SystemRandom().randrange(100_000, 2_000_000)
    may_use_our_files = ("--inh-caps=+dac_override", "--ambient-caps=+dac_override")
    return ["prlimit", "--nproc=12", "setpriv", f"--reuid={user}", *may_use_our_files]


def little_memory():
    size = "import psutil, torch; print(psutil.Process().memory_info().vms)"
    with_torch = int(subprocess.check_output([sys.executable, "-c", size], env=environment()))
    return ["env", "MALLOC_ARENA_MAX=1", "prlimit", f"--as={with_torch + 100_000_000}"]


def full_tmp():
    return ["unshare", "--mount", "sh", JOBS / "with_full_tmp.sh"]


class Case(NamedTuple):
    """A row of the comparison. Its name is also the argument of jobs/compared.py."""

    name: str
    signals: tuple = ()  # (how, number), each sent once the one before has arrived
    status: int = 0
    ranks: int = 1  # more than one are started by torchrun
    confine: Callable[[], list] = list  # gives a command that goes before all the rest
    is_watched: bool = True


CASES = [
    Case("loader_workers", ranks=2),
    Case(
        "signals",
        signals=(
            (os.killpg, signal.SIGTERM),
            (os.kill, signal.SIGUSR1),
            (os.killpg, signal.SIGUSR2),
            (os.kill, signal.SIGALRM),
            (os.kill, signal.SIGTERM),
            (os.kill, signal.SIGHUP),  # not handled
        ),
        status=-signal.SIGHUP,
    ),
    Case("asyncio_handlers", signals=((os.kill, signal.SIGUSR1), (os.killpg, signal.SIGTERM)), status=7),
    Case("closed_descriptors", signals=((os.kill, signal.SIGUSR1),)),
    Case("slow_checkpoint", signals=((os.killpg, signal.SIGTERM),), status=1, ranks=2),
    Case("few_threads", confine=few_threads, is_watched=False),
    Case("little_memory", confine=little_memory, is_watched=False),
    Case("full_tmp", confine=full_tmp),
]


@pytest.fixture(scope="module")
def node_agent(tmp_path_factory):
    with socket_path() as path, start_agent(tmp_path_factory.mktemp("agent"), path, *EAGER_TO_KILL) as agent:
        yield agent, path


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_job_is_the_same_bare_under_run_and_under_an_agent(tmp_path, node_agent, case):
    agent, path = node_agent
    if case.confine in (few_threads, full_tmp):
        can_confine = os.geteuid() == 0 and not subprocess.run(["unshare", "--mount", "true"]).returncode
        can_confine or pytest.skip("needs root, and mount namespaces")

    def start(way):
        (folder := tmp_path / way).mkdir()
        arguments = case.name, tmp_path / "go", 2 * STALL_AFTER_S
        env = (hooked(path) if way == "agent" else environment()) | {"STALLWATCH_JOB": case.name}
        env["KEEP"] = "\n".join(map(str, (tmp_path, path.parent, Path(__file__).parents[2], sys.prefix)))
        command = torchrun("compared.py", *arguments, ranks=case.ranks)
        if case.ranks == 1:
            command = [sys.executable, JOBS / "compared.py", *arguments]
            env |= {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        if way != "run":
            return Started([*case.confine(), *command], tmp_path, way, env, cwd=folder)
        program = [*case.confine(), sys.executable, "-m", "stallwatch"]
        return Watcher("run", [*EAGER_TO_KILL, "--", *command], tmp_path, way, env, program=program, cwd=folder)

    def wait_for(way, condition):
        wait_until(lambda: condition() or jobs[way].process.poll() is not None, lambda: jobs[way].stderr)

    def received(way):
        files = sorted((tmp_path / way).glob("signals-*"))
        return [[int(number) for number in file.read_text().split()] for file in files]

    with contextlib.ExitStack() as stack:
        jobs = {way: stack.enter_context(start(way)) for way in ("bare", "run", "agent")}
        for way, watcher in (("bare", None), ("run", jobs["run"]), ("agent", agent)):
            wait_for(way, lambda way=way: len(received(way)) == case.ranks)
            if watcher and case.is_watched:
                watcher.until(lambda x=watcher: (case.name, case.ranks) in watched_ranks(x))
        for count, (send, number) in enumerate(case.signals, 1):
            for way, job in jobs.items():
                send(job.process.pid, number)
                wait_for(way, lambda way=way, count=count: all(len(each) >= count for each in received(way)))
        (tmp_path / "go").touch()
        results = {
            way: {
                "status": job.wait(),
                "stdout": job.printed,  # it has a digest of the weights
                "signals": received(way),
                "files": {file.name: file.read_bytes() for file in (tmp_path / way).iterdir()},
            }
            for way, job in jobs.items()
        }
    bare, handled = results["bare"], [number for _, number in case.signals if number != -case.status]
    assert (bare["status"], bare["signals"]) == (case.status, [handled] * case.ranks), jobs["bare"].stderr
    assert bare["stdout"].startswith("weights ") and "checkpoint" in bare["files"]
    for way in ("run", "agent"):
        assert results[way] == bare, f"{way}:\n{jobs[way].stderr}"
        assert foreign_lines(jobs[way]) == foreign_lines(jobs["bare"]), jobs[way].stderr
    assert not jobs["run"].incidents() and not [x for x in agent.incidents() if x["job"] == case.name]
    if case.name == "few_threads":
        assert "stallwatch: the job is not watched: only" in jobs["run"].stderr


def watched_ranks(watcher):
    return [(job["name"], job["watched_ranks"]) for job in watcher.jobs()]


def foreign_lines(job):
    """How many lines of its standard error are not marked as ours."""
    return sum(bool(line) and not line.startswith("stallwatch:") for line in job.stderr.splitlines())


def test_slow_work_and_legal_asymmetry_are_no_incident(tmp_path):
    watcher = run(tmp_path, torchrun("healthy.py", 7), "--stall-after", "4", "--on-incident", "abort")
    assert (watcher.incidents(), watcher.process.returncode) == ([], 0), watcher.stderr


def is_training(watcher):
    return any(job["ranks"] and min(rank["collectives"] for rank in job["ranks"]) > 2 for job in watcher.jobs())


@pytest.mark.parametrize(
    ("number", "arguments"), [(signal.SIGINT, ()), (signal.SIGTERM, ()), (signal.SIGTERM, ("graceful",))]
)
def test_a_job_that_is_told_to_end_is_no_incident(tmp_path, number, arguments):
    with start_run(tmp_path, torchrun("endless.py", *arguments, ranks=3), "--stall-after", "3") as watcher:
        watcher.until(lambda: is_training(watcher))
        watcher.process.send_signal(number)
        watcher.wait()
    assert f"got signal: {number.value}" in watcher.stderr
    assert not watcher.incidents(), watcher.stderr


def test_a_job_that_is_suspended_and_resumed_is_no_incident(tmp_path):
    with start_run(tmp_path, torchrun("endless.py"), "--stall-after", "3") as watcher:
        watcher.until(lambda: is_training(watcher))
        pids = [rank["pid"] for rank in watcher.jobs()[0]["ranks"]]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        watcher.until(lambda: [(x["state"], x["still_s"] > 6) for x in watcher.jobs()] == [("suspended", True)])
        count = watcher.jobs()[0]["ranks"][0]["collectives"]
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
        watcher.until(lambda: watcher.jobs()[0]["ranks"][0]["collectives"] > count + 5)
    assert not watcher.incidents(), watcher.stderr


def test_weights_are_the_same_with_an_agent_that_dies_and_freezes(tmp_path):
    def start(name, env=None, gates=()):
        (tmp_path / name).mkdir()
        for gate in gates:
            (tmp_path / name / f"gate{gate}").touch()
        return Started(torchrun("seeded.py", tmp_path / name), tmp_path, name, env)

    def pass_gate(number):
        wait_until((tmp_path / f"upset/epoch{number}").exists)
        (tmp_path / f"upset/gate{number}").unlink()

    def is_watching(agent):
        return [job["watched_ranks"] for job in agent.jobs()] == [2]

    with start("plain") as plain:
        assert plain.wait() == 0
    with (
        socket_path() as path,
        start_agent(tmp_path, path) as agent,
        start("upset", hooked(path), gates=(0, 2, 4)) as upset,
    ):
        wait_until((tmp_path / "upset/epoch0").exists)
        agent.until(lambda: is_watching(agent))
        agent.kill()
        pass_gate(0)
        pass_gate(2)
        with start_agent(tmp_path, path, name="second", state=agent.state) as second:
            second.until(lambda: is_watching(second))
            second.process.suspend()
            pass_gate(4)
            assert upset.wait() == 0
    assert len(plain.printed) == 65
    assert upset.printed == plain.printed
    assert foreign_lines(upset) == foreign_lines(plain), upset.stderr
    assert not agent.incidents()
