"""When `recover` acts, and when it leaves a job alone, on a fake clock."""

from dataclasses import replace

import pytest

from stallwatch.coordinator.monitor import messages as m
from stallwatch.coordinator.monitor.policy import Policy
from stallwatch.coordinator.monitor.timing import when_abort_is_due
from tests.coordinator.fake_job import FakeJob
from tests.support.scenes import PEER_ERROR

MISMATCH, STALL = ("all_reduce", "barrier", "all_reduce"), ("all_reduce", None, "all_reduce")


def stopped(calls, facts=None, **policy):
    job = FakeJob(abort=True, recover=True, **policy).run(20)
    job.facts = facts or {}
    job.stop(*calls)
    return job


@pytest.mark.parametrize(
    ("calls", "policy", "after_s"), [(MISMATCH, {}, 0), (STALL, {}, 180), (STALL, {"stall_after": 30}, 30)]
)
def test_a_proof_is_acted_on_at_once_and_a_guess_after_the_delay_or_the_users_threshold(calls, policy, after_s):
    assert stopped(calls, **policy).run(400).times(m.Abort) == [pytest.approx(after_s + 1, abs=2)]


def test_the_delay_is_stated_and_a_stall_that_passes_within_it_costs_nothing():
    job = stopped(STALL).run(150)
    assert "must first be idle for 3 min" in job.seen(m.OpenIncident)[0].verdict.notes[-1]
    job.resume()
    assert job.run(400).seen(m.Abort) == []


@pytest.mark.parametrize(("calls", "waits"), [(STALL, True), (MISMATCH, False)])
def test_the_cool_down_holds_back_a_retry_but_not_a_stop(calls, waits):
    job = stopped(calls, {"since_retry_s": 10}, stall_after=5).run(15)
    assert bool(job.seen(m.Abort)) != waits
    job.facts = {}
    assert len(job.run(30).seen(m.Abort)) == 1


@pytest.mark.parametrize("calls", [MISMATCH, STALL])
def test_a_job_that_recovers_by_itself_is_left_alone(calls):
    job = stopped(calls, {"recovers_itself": lambda: True}, stall_after=5).run(400)
    assert (len(job.verdicts), job.seen(m.Abort)) == (1, [])
    assert job.explanation.startswith("Left alone")


@pytest.mark.parametrize(("failure", "after_s"), [(None, 0), (replace(PEER_ERROR, uncaught=False), 180)])
def test_ranks_that_have_caught_a_peers_death_get_time_to_carry_on(failure, after_s):
    job = stopped(STALL)
    job.kill(1)
    job.ranks[0] = {"failure": failure}
    assert job.run(400).times(m.Abort) == [pytest.approx(after_s + 1, abs=2)]


@pytest.mark.parametrize(("has_crashed", "recover", "acts"), [(True, True, 1), (False, True, 0), (True, False, 0)])
def test_a_job_that_ends_during_the_delay_is_recovered_only_if_nobody_cancelled_it(has_crashed, recover, acts):
    job = FakeJob(abort=True, recover=recover).run(20)
    job.stop(*STALL)
    job.run(100).facts = {"has_crashed": lambda: has_crashed}
    for number in range(3):
        job.fail_because_of_a_peer(number)
    assert len(job.run(10).seen(m.Abort)) == acts


@pytest.mark.parametrize("spared", ["in_debugger", "idle"])
def test_a_job_that_abort_spares_is_not_recovered_either(spared):
    job = stopped(STALL, stall_after=5).run(60)
    (opened,) = job.seen(m.OpenIncident)
    policy = Policy(5, abort=True, recover=True)
    assert when_abort_is_due(opened.verdict, opened.evidence, job.summary(), policy).seconds == 0
    assert when_abort_is_due(replace(opened.verdict, **{spared: True}), opened.evidence, job.summary(), policy).seconds
