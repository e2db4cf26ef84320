"""When a wait is reported, and when its job may be ended: rhythm, limits, idle jobs, parts of jobs and signals."""

from dataclasses import replace

import pytest

from stallwatch.coordinator.monitor import messages as m
from stallwatch.model.blockers import Blocker, BlockerKind
from stallwatch.model.vocabulary import Phase
from tests.coordinator.fake_job import FakeJob
from tests.support.scenes import OWN_ERROR, at

STALL, IDLE = ("all_reduce", "all_reduce", None), (None, None, None)
MISMATCH = ("all_reduce", "all_reduce", "barrier")
ABORT = {"abort": True, "stall_after": 30}


def stopped(calls, ranks=(), is_working=False, **policy):
    job = FakeJob(**policy).run(20)
    job.ranks.update(ranks)
    job.is_late_rank_working = is_working
    job.stop(*calls)
    return job


def about(*seconds):
    return [pytest.approx(each, abs=2) for each in seconds]


@pytest.mark.parametrize(("usual_s", "seconds"), [(0, 60), (15, 60), (50, 150), (400, 540)])
def test_three_times_the_longest_earlier_wait_at_a_line_is_normal(usual_s, seconds):
    assert stopped(STALL, {2: {"usual_s": usual_s}}).run(590).times(m.OpenIncident) == about(seconds)


def test_the_rhythm_does_not_cover_a_rank_that_has_failed():
    job = stopped(STALL, {2: {"usual_s": 100, "failure": OWN_ERROR}}).run(400)
    assert job.times(m.OpenIncident) == about(60)


def test_a_computing_rank_gets_a_busy_warning_and_the_same_work_gets_no_second_one():
    job = stopped(STALL, {2: {"computing": True, "stack": at(7)}}, is_working=True).run(100)
    [warning] = job.seen(m.Warn)
    assert (warning.kind, job.times(m.Warn), job.verdicts) == ("busy", about(60), [])
    assert [(rank, "computing at train.py:7" in text) for rank, text in warning.by_rank] == [(2, True)]
    job.resume()
    job.run(10).stop(*STALL)
    assert len(job.run(280).seen(m.Warn)) == 1
    assert "busy" in [x.kind for x in job.run(30).seen(m.Warn)[1:]]


def test_a_rank_that_moves_data_is_not_called_busy():
    assert stopped(STALL, is_working=True).run(200).seen(m.Warn) == []


@pytest.mark.parametrize("calls", [STALL, IDLE])
def test_the_hard_limit_ends_any_wait(calls):
    job = stopped(calls, {2: {"usual_s": 100}}, is_working=True, abort=True, hard_limit=100).run(200)
    assert (job.times(m.OpenIncident), job.times(m.Abort)) == (about(100), about(100))
    assert "hard limit of 100 s" in job.seen(m.OpenIncident)[0].verdict.notes[0]


def test_work_after_the_process_group_is_no_wait():
    ranks = {rank: {"phase": Phase.LEFT} for rank in range(3)}
    assert stopped(IDLE, ranks, is_working=True, abort=True, hard_limit=100).run(600).verdicts == []


def test_an_idle_job_gets_a_warning_and_then_an_incident_but_is_not_ended():
    job = stopped(IDLE, **ABORT).run(7200)
    assert ([x.kind for x in job.seen(m.Warn)], job.times(m.Warn)) == (["no_progress"], about(30))
    assert (job.times(m.OpenIncident), job.seen(m.Abort)) == (about(120), [])
    assert "STALLWATCH_HARD_LIMIT" in job.seen(m.OpenIncident)[0].verdict.notes[-1]
    job.resume()
    assert job.run(5).seen(m.NoteRecovery) == [m.NoteRecovery("incident 1", resolves=True)]


@pytest.mark.parametrize(("calls", "reported_s"), [(IDLE, 240), (STALL, 60)])
def test_a_job_that_was_spared_is_ended_at_its_hard_limit(calls, reported_s):
    job = stopped(calls, abort=True, hard_limit=400).run(500)
    assert (job.times(m.OpenIncident), job.times(m.Abort)) == (about(reported_s), about(400))


@pytest.mark.parametrize(("is_fatal", "seconds"), [(True, about(30)), (False, [])])
def test_an_idle_job_is_ended_if_a_rank_holds_an_exception_but_not_while_it_retries(is_fatal, seconds):
    failure = replace(OWN_ERROR, uncaught=False, is_fatal=is_fatal)
    assert stopped(IDLE, {1: {"failure": failure}}, **ABORT).run(600).times(m.Abort) == seconds


def test_an_idle_job_with_unwatched_ranks_gets_no_incident():
    job = stopped(IDLE)
    job.facts["world_size"] = 4
    assert job.run(3600).verdicts == []


def test_a_job_with_a_rank_in_a_debugger_is_ended_only_after_the_debugger_has_gone():
    job = stopped(STALL, {2: {"blocker": Blocker(BlockerKind.DEBUGGER)}}, hard_limit=50, **ABORT).run(300)
    assert (job.seen(m.OpenIncident)[0].verdict.reason, job.seen(m.Abort)) == ("debugger", [])
    job.ranks[2] = {}
    assert job.run(40).seen(m.Abort) == [m.Abort("incident 1")]


@pytest.mark.parametrize(("told", "seconds"), [((2,), about(5)), ((0, 1, 2), [])])
def test_a_signal_to_one_rank_mutes_no_proof(told, seconds):
    job = stopped(MISMATCH, {rank: {"told_to_end": True} for rank in told})
    job.facts = {"told_to_end": True, "ever_told_to_end": True}
    assert job.run(100).times(m.OpenIncident) == seconds


def part_stopped(calls, group, **policy):
    """Rank 0 goes on training. Ranks 1 and 2 stop in these calls, on a group of these ranks."""
    job = stopped((None, *calls), **policy)
    job.moving, job.group = {0}, group
    return job


def test_a_part_that_hangs_is_reported_while_the_rest_goes_on():
    job = part_stopped(("all_reduce", None), [1, 2], **ABORT).run(250)
    assert (job.verdicts, job.times(m.Abort)) == ([("stalled", (2,), None)], about(120))
    assert "rest of the job" in job.seen(m.OpenIncident)[0].verdict.notes[0]


def test_the_incident_of_a_part_stays_open_until_that_part_moves():
    job = part_stopped(("all_reduce", None), [1, 2]).run(400)
    assert (len(job.verdicts), job.seen(m.NoteRecovery)) == (1, [])
    job.resume()
    assert len(job.run(5).seen(m.NoteRecovery)) == 1


def test_ranks_that_wait_for_a_rank_which_is_training_are_no_hang_and_are_rarely_inspected():
    job = part_stopped(("barrier", "barrier"), [0, 1, 2]).run(290)
    assert job.verdicts == []
    assert len([each for each in job.times(m.Inspect) if each > 60]) <= 4
