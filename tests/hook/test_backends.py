"""The backends behind their interface, and what the hook does where it does not know its ground."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from stallwatch.hook.backends import KNOWN, name_of
from stallwatch.hook.backends.base import STUCK_AFTER_S, CounterContext, GroupReading
from stallwatch.hook.backends.gloo import Gloo
from stallwatch.hook.read_safety import ReadSafety
from stallwatch.model.backends import CAUTIOUS, TRAITS, traits_of
from stallwatch.model.heartbeat import Heartbeat, RecorderStatus, SequenceCounter
from stallwatch.model.vocabulary import Phase
from tests.hook import contract
from tests.scenarios.backends import GLOO
from tests.scenarios.harness import run, start_run, torchrun
from tests.support.scenes import group

UNFAMILIAR = Path(__file__).parent / "jobs/unfamiliar.py"


def test_gloo_keeps_the_contract(tmp_path):
    contract.check(tmp_path, GLOO)


def test_each_row_of_traits_has_a_class_and_the_rest_get_caution():
    assert KNOWN.keys() == TRAITS.keys()
    assert traits_of("xccl") == traits_of("nccl2", untested_torch=True) == CAUTIOUS
    assert traits_of("gloo", untested_torch=True) == replace(CAUTIOUS, runs_on_host=True)


@pytest.mark.parametrize(
    ("kind", "own_name", "ours"),
    [("ProcessGroupNCCL", "nccl", "nccl"), ("Other", "NCCL", "nccl2"), ("_BackendWrapper", "nccl", "torchcomms-nccl")],
)
def test_backends_that_call_themselves_nccl_are_told_apart(kind, own_name, ours):
    assert name_of(type(kind, (), {"name": lambda self: own_name})()) == ours


@pytest.mark.slow
def test_a_newer_torch_is_named_and_nothing_is_proven_on_it(tmp_path):
    job = torchrun(UNFAMILIAR, "newer_torch", "", ranks=3)
    watcher = run(tmp_path, job, "--stall-after", "3", "--on-incident", "abort")
    found = [(x["cause"], x["proven"], [each["rank"] for each in x["culprits"]]) for x in watcher.incidents()]
    assert found == [("mismatch", False, [2])], watcher.stderr
    assert "is newer than 2.0, the last that was tested" in watcher.stderr


@pytest.mark.slow
def test_a_failure_inside_the_hook_reaches_the_log_and_a_metric_and_accuses_nobody(tmp_path):
    job = torchrun(UNFAMILIAR, "changed_status", tmp_path / "go")
    with start_run(tmp_path, job, "--stall-after", "1", "--on-incident", "abort") as watcher:
        watcher.until(lambda: re.findall(r"rank_hook_problems\{.*\} (\S+)", watcher.metrics()) == ["1.0", "1.0"])
        watcher.until(lambda: watcher.jobs()[0]["still_s"] > 7)  # beyond the threshold at start-up too
        (tmp_path / "go").touch()
        assert (watcher.wait(), watcher.incidents()) == (0, [])
    problem = "the hook failed while reading the rank's state: KeyError"
    assert watcher.stderr.count(f"stallwatch: {problem}") == 2
    assert len(re.findall(rf"rank \d of job unfamiliar: {problem}", watcher.stderr)) == 1


@pytest.mark.parametrize("before", [0, 4], ids=["first", "later"])
@pytest.mark.parametrize(("ahead", "stays_mixed"), [(1, False), (2, True)])
def test_a_heartbeat_inside_a_gloo_collective_leaves_no_mark(before, ahead, stays_mixed):
    """Gloo raises its counter some microseconds before its status."""

    def is_mixed(enqueued):
        known = CounterContext([RecorderStatus("gloo", 0, enqueued, enqueued)] * bool(enqueued), 0, False, False, False)
        return gloo.counter(GroupReading(group(2), before + ahead), known).mixed

    gloo = Gloo(SimpleNamespace(_C=SimpleNamespace(_distributed_c10d=None)), "gloo")
    assert [is_mixed(before) for _ in range(3)] == [True] * 3
    assert is_mixed(before + ahead) == stays_mixed


@pytest.mark.parametrize(
    ("status", "counter", "thread_moves", "is_read_after_s"),
    [
        pytest.param(lambda now: (5, 5), SequenceCounter(5), False, None, id="a pause with nothing outstanding"),
        pytest.param(lambda now: (now + 9, now), SequenceCounter(5), False, None, id="work that keeps finishing"),
        pytest.param(lambda now: (6, 5), SequenceCounter(6), False, 2, id="one operation stands"),
        pytest.param(lambda now: (now + 6, 5), SequenceCounter(6), True, 2, id="the host runs ahead of it"),
        pytest.param(
            lambda now: (5, 5), SequenceCounter(5, unsure=True), False, 2, id="the status may hide a transfer"
        ),
        pytest.param(
            lambda now: (5, 5), SequenceCounter(5, unsure=True), True, None, id="but the job may be capturing"
        ),
    ],
)
def test_when_legacy_nccl_may_be_read(status, counter, thread_moves, is_read_after_s):
    clock, allowed = SimpleNamespace(now=0), []
    stillness = ReadSafety(lambda: clock.now)
    for clock.now in range(20):
        beat = Heartbeat(
            Phase.RUNNING, 1, True, (group(2, "nccl"),), (counter,), (RecorderStatus("nccl", 0, *status(clock.now)),)
        )
        stillness.note("counters", beat.lanes)
        stillness.note_heartbeat(beat, position=clock.now * thread_moves)
        allowed += [clock.now] * stillness.allows_reading(
            SimpleNamespace(name="nccl", stuck_after_s=STUCK_AFTER_S), beat
        )
    assert min(allowed, default=None) == is_read_after_s
