from dataclasses import replace

import pytest

from stallwatch.coordinator.jobs.summary import JobSummary
from stallwatch.coordinator.monitor.comparison import is_settled
from stallwatch.coordinator.monitor.policy import Policy
from stallwatch.coordinator.monitor.schedule import InspectionDelay, Schedule
from stallwatch.coordinator.monitor.timing import when_due
from stallwatch.diagnosis import diagnose
from stallwatch.model.cluster import STILL_AFTER_S
from stallwatch.model.collectives import Call, Entry
from stallwatch.model.hardware import Hardware
from tests.support.scenes import group, in_transfer, live, rank

TWO, THREE, GPUS = group(2), group(3), group(2, "nccl")
JOB = JobSummary(still_s=100, waiting=True, waited_s=100, timeout_s=600, joined=True, known_s=1000)


def waiting(number, world=THREE, operation="all_reduce", **facts):
    return rank(number, world, 1, [operation], **facts)


@pytest.mark.parametrize(
    ("ranks", "job", "seconds"),
    [
        pytest.param(
            [waiting(0), waiting(1), waiting(2, operation="barrier")], {"still_s": 0.5}, 0, id="a proof needs no timer"
        ),
        pytest.param(
            [waiting(0), waiting(1, operation="barrier"), rank(2, THREE, 1)], {"still_s": 5}, 25, id="a tie waits"
        ),
        pytest.param(
            [waiting(n, operation="barrier" if n == 2 else "all_reduce", told_to_end=True) for n in range(3)],
            {},
            60,
            id="clean-up after Ctrl-C",
        ),
        pytest.param([waiting(0, TWO), rank(1, TWO, 1, idle_s=70)], {}, -10, id="idle"),
        pytest.param([waiting(0, TWO), rank(1, TWO, 1, idle_s=1)], {}, 59, id="working"),
        pytest.param(
            [waiting(0, TWO), rank(1, TWO, 1, idle_s=1)], {"waited_s": 541}, -1, id="working until the timeout"
        ),
        pytest.param(
            [waiting(0), rank(1, THREE, 1, idle_s=70), rank(2, THREE, 1, idle_s=2)], {}, 58, id="idle behind a worker"
        ),
        pytest.param([waiting(0, TWO)], {}, 440, id="unwatched"),
        pytest.param([waiting(0, GPUS), waiting(1, GPUS)], {}, -40, id="stuck"),
        pytest.param(
            [waiting(0, GPUS), waiting(1, GPUS, hardware=Hardware("GPU-1", 1, busy=True))],
            {},
            60,
            id="a GPU works off its queue",
        ),
        pytest.param([rank(n, GPUS, issued=1, connecting=True) for n in (0, 1)], {}, 200, id="NCCL is connecting"),
        pytest.param(
            [waiting(0, TWO, wait=None, idle_s=99), rank(1, TWO, 1, idle_s=99)], {}, 440, id="nobody is blocked"
        ),
    ],
)
def test_when_a_verdict_becomes_an_incident(ranks, job, seconds):
    evidence = live(*ranks)
    assert when_due(diagnose(evidence), evidence, replace(JOB, **job), Policy()).seconds == seconds


def test_start_up_gets_five_times_as_long():
    assert [Policy().threshold_s(JobSummary(joined=joined)) for joined in (True, False)] == [60, 300]


@pytest.mark.parametrize(
    ("policy", "proven", "aborts"),
    [
        (Policy(9), True, False),
        (Policy(None, True), True, True),
        (Policy(None, True), False, False),
        (Policy(9, True), False, True),
    ],
)
def test_abort_acts_on_a_guess_only_with_the_users_own_threshold(policy, proven, aborts):
    assert policy.aborts(proven) == aborts


def test_routine_long_waits_are_not_looked_at():
    delay, seen = InspectionDelay(), []
    for now, seconds in ((0, 8), (10, 200), (20, 8)):
        delay.note_harmless_wait(now, seconds)
        seen.append(delay.seconds(now, 60))
    assert seen == [STILL_AFTER_S, STILL_AFTER_S, 12]
    assert delay.seconds(700, 60) == STILL_AFTER_S


@pytest.mark.parametrize(
    ("change", "settled"),
    [({}, True), ({"cpu_s": 0.5}, False), ({"still_s": 0.2}, False), ({"wait": in_transfer(TWO, "send", 1)}, False)],
)
def test_two_looks_agree_only_if_nothing_has_moved(change, settled):
    blocked = rank(0, TWO, wait=in_transfer(TWO, "recv", 1), still_s=5)
    assert is_settled(live(blocked), live(replace(blocked, **change)), 1.0) == settled


@pytest.mark.parametrize(("settled", "seconds"), [(True, -40), (False, 60)])
def test_a_slow_gloo_collective_is_not_stuck_while_data_moves(settled, seconds):
    evidence = live(waiting(0, TWO), waiting(1, TWO), settled=settled)
    assert when_due(diagnose(evidence), evidence, JOB, Policy()).seconds == seconds


def test_a_rank_at_work_with_a_receive_posted_is_no_deadlock():
    gpus = group(2, "nccl")
    saving = replace(rank(1, gpus, issued=0, idle_s=1), entries=(Entry(0, 1, Call("recv", peer=0), False),))
    evidence = live(rank(0, gpus, 0, ["barrier"], idle_s=99), saving)
    assert when_due(diagnose(evidence), evidence, JOB, Policy()).seconds == 59


@pytest.mark.parametrize(("ranks", "still_s", "has_ended"), [(8, 3.0, True), (4096, 3.0, False), (4096, 0.0, True)])
def test_late_counters_from_the_nodes_of_a_large_job_do_not_end_its_wait(ranks, still_s, has_ended):
    schedule = Schedule(Policy(), 0.0)
    job = JobSummary(ranks, ranks, ranks, ranks, progress=10, still_s=1.0, waiting=True, joined=True)
    schedule.observe(100.0, job)
    assert schedule.observe(102.0, replace(job, progress=11, still_s=still_s)) == has_ended
