"""Asking NCCL's RAS, against a stand-in on a port that the kernel has chosen."""

import asyncio
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from stallwatch.hook import ras
from stallwatch.recorder.ras import MAX_NOTES, notes_on
from tests.scenarios import harness
from tests.support.ras import RasServer, member, missing, own_report, report

ROOT = Path(__file__).parents[2]
JOB = """
import os, torch, torch.distributed as dist
from tests.support.ras import RasServer, own_report
port = int(os.environ["NCCL_RAS_ADDR"].rpartition(":")[2])
if os.environ["RANK"] == "0":
    RasServer(own_report(), port, on_command=lambda command: print("asked:", command, flush=True))
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if dist.get_rank() == 1:
    dist.barrier()
dist.all_reduce(torch.ones(1))
"""


@pytest.fixture
def ask(monkeypatch):
    def ask(port, ranks=1):
        monkeypatch.setenv("NCCL_RAS_ADDR", f"localhost:{port}")
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        return asyncio.run(ras.ask())

    return ask


def test_it_speaks_nccls_protocol(ask):
    with RasServer(own_report()) as server:
        assert ask(server.port).data == own_report()
    assert server.commands == ["timeout 5", "set format json", "status"]


def test_an_nccl_without_json_is_not_asked_for_its_status(ask):
    with RasServer(own_report(), has_json=False) as server:
        assert "2.28.7" in ask(server.port).problem
    assert "status" not in server.commands


def test_a_port_that_another_job_shares_is_not_contacted(ask):
    with RasServer(own_report()) as ours, RasServer(own_report(), ours.port) as other:
        assert "another job shares" in ask(ours.port).problem
        assert ours.commands == other.commands == []
        assert ask(ours.port, ranks=2).data


def test_a_port_of_another_process_is_not_contacted():
    with RasServer(own_report()) as server:
        code = "import asyncio; from stallwatch.hook import ras; print(asyncio.run(ras.ask()).problem)"
        env = harness.environment(NCCL_RAS_ADDR=f"127.0.0.1:{server.port}")
        assert "has no RAS port" in subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert server.commands == []


@pytest.mark.parametrize(
    ("answer", "limit", "problem"),
    [
        (report([member(0, pid=1)]), {}, "does not name this process"),
        (None, {"RAS_DEADLINE_S": 0.05}, "did not answer"),
        (b" " * 2000, {"MAX_RAS_BYTES": 1000}, "is over"),
    ],
)
def test_an_answer_that_is_anothers_or_late_or_too_large_is_dropped(ask, monkeypatch, answer, limit, problem):
    for name, value in limit.items():
        monkeypatch.setattr(ras, name, value)
    with RasServer(answer) as server:
        status = ask(server.port)
    assert problem in status.problem and not status.data


@pytest.mark.parametrize(
    ("ranks", "absent", "words"),
    [
        ([member(0), member(1)], [], "sees no error, missing rank or unequal count in 1 communicator"),
        ([member(0)], [missing(1)], "not answering: its rank 1 (pid 101 on 10.0.0.1)"),
        ([member(0)], [missing(1, considered_dead=True)], "considered dead: its rank 1"),
        ([member(0), member(1, async_error=6)], [], "reporting a remote or network error: its rank 1"),
        ([member(0), member(1, async_error=7)], [], "sees no error"),
        ([member(0, init_state=7), member(1, init_state=7)], [], "still initialising: its ranks 0-1"),
        ([member(0), member(1, all_reduces=6)], [], "fewer calls of AllReduce than the others' 7: its rank 1"),
    ],
)
def test_what_stands_out_becomes_a_note(ranks, absent, words):
    (note,) = notes_on(report(ranks, absent))
    assert words in note


def test_a_damaged_answer_is_refused_or_gives_a_few_plain_notes():
    chance, whole = random.Random(20), report([member(0), member(1, all_reduces=6)], [missing(2)])
    for _ in range(300):
        at = chance.randrange(len(whole))
        data = (
            whole[:at] + chance.choice([b"", b"-", b"9" * 30, b"\\u001b", b"\xff"]) + whole[at + chance.randrange(3) :]
        )
        try:
            notes = notes_on(data)
        except ValueError as error:
            assert "not the JSON" in str(error)
        else:
            assert 0 < len(notes) <= MAX_NOTES and all(map(str.isprintable, notes))


@pytest.mark.slow
@pytest.mark.parametrize("allowed", ["yes", pytest.param("", marks=pytest.mark.exhaustive)])
def test_a_job_is_asked_once_after_its_verdict_and_only_if_it_allows_that(tmp_path, allowed):
    (tmp_path / "train.py").write_text(f"import sys; sys.path.append({str(ROOT)!r})\n{JOB}")
    env = harness.environment(STALLWATCH_NCCL_RAS=allowed, NCCL_RAS_ADDR=f"127.0.0.1:{harness.free_port()}")
    run = harness.run(tmp_path, harness.torchrun(tmp_path / "train.py"), "--on-incident", "abort", env=env)
    (incident,) = run.incidents()
    folder, note = run.folder_of(incident), "fewer calls of AllReduce"
    assert (incident["cause"], run.stdout.count("asked: status")) == ("mismatch", bool(allowed))
    for text in (json.dumps(incident["notes"]), run.stderr, (folder / "report.html").read_text()):
        assert (note in text) == bool(allowed)
    assert (folder / "nccl-ras.json").exists() == bool(allowed)
    assert not allowed or run.stderr.index(incident["summary"]) < run.stderr.index(note)
