"""The monitor's state machine, on a fake clock."""

import random

import pytest

from stallwatch.coordinator.monitor import messages as m
from stallwatch.coordinator.monitor.states import PUBLIC_WORDS, State
from stallwatch.incidents.record import ActionRecord, now
from stallwatch.model.recovery import ActionKind, Outcome
from stallwatch.model.text import duration
from tests.coordinator.fake_job import WORLD, FakeJob

STALL = ("all_reduce", "all_reduce", None)
MISMATCH = ("all_reduce", "all_reduce", "barrier")
STALLED = ("stalled", (2,), None)
NOT_PROVEN = (
    "Not aborted: this verdict is not proven, and stall_after is not set. "
    "To abort on a stall too, set it, for example with STALLWATCH_STALL_AFTER=5m."
)


def stopped(calls, seconds, **policy):
    job = FakeJob(**policy).run(20)
    job.stop(*calls)
    return job.run(seconds)


def test_a_healthy_job_is_only_sampled():
    job = FakeJob().run(3600)
    assert job.states == [State.WAITING_FOR_NODES, State.PROGRESSING]
    assert {type(effect) for _, effect in job.effects} == {m.AdoptIncidents, m.Greet, m.RunDetectors, m.Sample}
    assert job.times(m.Sample)[:3] == [10, 65, 120]


def test_a_proof_opens_an_incident_at_the_first_report_that_shows_a_wait():
    job = stopped(MISMATCH, 300)
    assert (job.verdicts, job.times(m.OpenIncident)) == ([("mismatch", (2,), None)], [0.5])
    assert job.states[2:] == [State.SUSPECT, State.CONFIRMING, State.INCIDENT]
    assert (len(job.seen(m.Inspect)), job.seen(m.Abort)) == (1, [])


@pytest.mark.parametrize(("stall_after", "joined", "seconds"), [(None, True, 60), (25, True, 25), (25, False, 125)])
def test_a_stall_is_reported_at_its_threshold(stall_after, joined, seconds):
    job = FakeJob(stall_after=stall_after)
    job.facts["joined"] = joined
    job.run(20).stop(*STALL)
    job.run(seconds - 1)
    assert f"the threshold is {duration(seconds)}" in job.explanation
    assert job.run(100).verdicts == [STALLED]
    assert job.times(m.OpenIncident) == [pytest.approx(seconds, abs=0.31)]
    assert len(job.seen(m.Inspect)) <= 7 + seconds / 10


def test_a_late_rank_that_works_gets_a_warning_at_half_of_the_timeout_and_an_incident_near_its_end():
    job = FakeJob().run(20)
    job.is_late_rank_working = True
    job.stop(*STALL)
    job.run(590)
    assert ([x.kind for x in job.seen(m.Warn)], job.times(m.Warn)) == (["near_timeout"], [pytest.approx(300, abs=1)])
    assert job.times(m.OpenIncident) == [pytest.approx(540, abs=1)]
    assert "may only be slow" in job.seen(m.OpenIncident)[0].verdict.notes[0]


def test_a_near_timeout_warning_is_tried_again_if_its_evidence_shows_nothing():
    job = FakeJob().run(20)
    job.is_late_rank_working = True
    job.stop(*STALL)
    job.before[m.InspectForWarning] = lambda: setattr(job, "is_unreadable", True)
    job.run(301)
    assert (len(job.seen(m.InspectForWarning)), job.seen(m.Warn)) == (1, [])
    job.is_unreadable = False
    assert job.run(200).times(m.Warn) == [pytest.approx(360, abs=1)]


def test_the_tries_at_a_near_timeout_warning_end_at_the_timeout():
    job = FakeJob().run(20)
    job.is_unreadable = True
    job.stop(*STALL)
    assert len(job.run(7200).seen(m.InspectForWarning)) == 5


def test_a_job_that_does_nothing_gets_one_warning_for_each_pause():
    job = stopped([None] * 3, 50)
    assert "no rank is waiting" in job.explanation
    job.run(150)
    job.resume()
    job.run(5).stop(None, None, None)
    assert ([x.kind for x in job.run(200).seen(m.Warn)], job.verdicts) == (["no_progress"] * 2, [])


def test_waits_that_are_usual_in_a_job_are_no_longer_inspected():
    job, inspections = FakeJob().run(20), []
    for _ in range(5):
        job.effects = []
        job.stop(*STALL)
        job.run(8).resume()
        inspections.append(bool(job.run(30).seen(m.Inspect)))
    assert inspections == [True, True, True, False, False]
    assert "usual in this job" in job.explanation


def test_a_verdict_that_the_detailed_inspection_does_not_confirm_is_dropped():
    job = FakeJob(abort=True).run(20)
    job.stop(*MISMATCH)
    job.before[m.Confirm] = job.resume
    assert (job.run(10).verdicts, job.states[-2:]) == ([], [State.CONFIRMING, State.PROGRESSING])


def test_a_recovery_resolves_a_stall_only_once_it_has_lasted():
    job = stopped(STALL, 70)
    job.resume()
    assert not job.run(0.5).seen(m.NoteRecovery)
    assert job.run(1).seen(m.NoteRecovery) == [m.NoteRecovery("incident 1", resolves=True)]
    assert (job.machine.state, job.machine.unresolved) == (State.PROGRESSING, [])


def test_a_mismatch_stays_open_when_the_job_goes_on_and_is_not_reported_twice():
    job = stopped(MISMATCH, 5)
    job.resume()
    job.disputed = ((WORLD, 1),)
    assert job.run(300).seen(m.NoteRecovery) == [m.NoteRecovery("incident 1", resolves=False)]
    assert (len(job.machine.unresolved), len(job.seen(m.Inspect))) == (1, 1)
    job.stop(*MISMATCH)
    assert len(job.run(30).verdicts) == 1
    assert "already has an incident" in job.explanation


def test_a_sample_that_disagrees_is_followed_up_but_only_for_a_mismatch():
    job = FakeJob()
    job.disputed = ((WORLD, 17),)
    (inspection,) = job.run(20).seen(m.Inspect)
    assert (inspection.only_mismatch, inspection.request.focus_position, job.verdicts) == (True, 17, [])


@pytest.mark.parametrize(
    ("policy", "calls", "explanation"),
    [
        ({"abort": True}, MISMATCH, None),
        ({"abort": True, "stall_after": 30}, STALL, None),
        ({"abort": True}, STALL, NOT_PROVEN),
    ],
)
def test_an_abort_comes_after_the_dumps_and_needs_a_proof_or_the_users_threshold(policy, calls, explanation):
    job = stopped(calls, 200, **policy)
    last = m.Explain(explanation) if explanation else m.Abort("incident 1")
    assert [type(effect) for _, effect in job.effects[-3:-1]] == [m.OpenIncident, m.SaveEvidence]
    assert job.effects[-1][1] == last


@pytest.mark.parametrize(("abort", "notes"), [(True, (NOT_PROVEN,)), (False, ())])
def test_a_verdict_says_why_a_wanted_abort_is_held_back(abort, notes):
    [opened] = stopped(STALL, 100, abort=abort).seen(m.OpenIncident)
    assert tuple(note for note in opened.verdict.notes if "abort" in note) == notes


def test_a_wait_near_the_timeout_is_reported_but_not_aborted_inside_the_users_stall_after():
    job = stopped(STALL, 899, abort=True, stall_after=900)
    assert (job.times(m.OpenIncident), job.seen(m.Abort)) == ([pytest.approx(540, abs=1)], [])
    assert "lower STALLWATCH_STALL_AFTER" in job.seen(m.OpenIncident)[0].verdict.notes[-1]
    assert job.run(60).times(m.Abort) == [pytest.approx(900, abs=2)]


def test_a_rank_that_works_until_the_timeout_is_never_aborted():
    job = FakeJob(abort=True, stall_after=30).run(20)
    job.is_late_rank_working = True
    job.stop(*STALL)
    assert (len(job.run(900).verdicts), job.seen(m.Abort)) == (1, [])


@pytest.mark.parametrize(
    ("policy", "facts", "words"),
    [
        ({}, {}, "3 ranks. A proven hang, or a stall of 60 s, is reported here, and the job is left running."),
        ({"abort": True}, {}, "ends the job. After a stall of 60 s it is only reported."),
        ({"abort": True, "stall_after": 300}, {}, "or a stall of 5 min, is reported here and ends the job."),
        ({}, {"ranks": 2}, "only 2 of its 3 ranks (the others need STALLWATCH=1"),
    ],
)
def test_a_job_is_told_once_how_it_is_watched(policy, facts, words):
    job = FakeJob(**policy)
    job.facts |= facts
    [greeting] = job.run(600).seen(m.Greet)
    assert words in greeting.text


def test_a_stall_that_ends_while_its_dumps_are_collected_is_not_aborted():
    job = FakeJob(abort=True, stall_after=30).run(20)
    job.stop(*STALL)
    job.before[m.SaveEvidence] = lambda: (job.resume(), setattr(job, "now", job.now + 2))
    assert (job.run(100).seen(m.Abort), job.explanation) == ([], "Not aborted: the job is moving again.")


def test_an_open_stall_is_not_inspected_while_nothing_changes():
    job = stopped(STALL, 70)
    inspections = len(job.seen(m.Inspect))
    assert len(job.run(400).seen(m.Inspect)) == inspections


def test_a_late_rank_that_arrives_with_the_wrong_collective_revises_the_incident_and_is_aborted():
    job = stopped(STALL, 100, abort=True)
    job.calls[2] = "barrier"
    assert job.run(2).verdicts == [STALLED, ("mismatch", (2,), "incident 1")]
    assert (job.seen(m.Abort), len(job.seen(m.SaveEvidence))) == ([m.Abort("incident 1")], 2)
    assert [each.record.cause for each in job.machine.unresolved] == ["mismatch"]


@pytest.mark.parametrize("peers_end_at_once", [False, True])
def test_a_late_rank_that_dies_revises_the_incident(peers_end_at_once):
    job = stopped(STALL, 100)
    job.kill(2)
    for peer in (0, 1) if peers_end_at_once else ():
        job.fail_because_of_a_peer(peer)
    assert job.run(2).verdicts == [STALLED, ("exited", (2,), "incident 1")]


def kill_a_waiting_rank(job):
    job.kill(0)


def cancel_the_job(job):
    job.facts["ever_told_to_end"] = True
    job.run(1).kill(2)


def time_out_and_kill_the_frozen_culprit(job):
    job.run(500).fail_because_of_a_peer(0)
    job.kill(2)


def terminate_the_culprit(job):
    job.kill(2, told_to_end=True)


@pytest.mark.parametrize(
    "ending", [kill_a_waiting_rank, cancel_the_job, time_out_and_kill_the_frozen_culprit, terminate_the_culprit]
)
def test_the_way_that_a_hung_job_is_ended_does_not_change_its_verdict(ending):
    job = stopped(STALL, 100)
    ending(job)
    assert job.run(300).verdicts == [STALLED]


def test_our_own_abort_does_not_change_the_verdict():
    job = stopped(STALL, 100, abort=True, stall_after=30)
    job.kill(2)
    assert (job.run(60).verdicts, len(job.seen(m.Abort))) == ([STALLED], 1)


def test_a_suspended_job_is_left_alone():
    job = FakeJob().run(20)
    job.stop(*STALL)
    job.facts["suspended"] = True
    assert (job.run(3600).seen(m.Inspect), job.machine.public_state) == ([], "suspended")


@pytest.mark.parametrize(("superseded", "seconds"), [(False, 600), (True, 0)])
def test_an_unreachable_job_is_forgotten(superseded, seconds):
    job = FakeJob().run(20)
    job.facts = {"reachable": 0, "superseded": superseded}
    cut_off_at = job.now
    assert job.run(3600).now - cut_off_at == pytest.approx(seconds, abs=1)
    assert (job.machine.state, State.UNREACHABLE in job.states) == (State.ENDED, not superseded)


def test_a_job_that_dies_between_two_reports_is_still_diagnosed():
    job = FakeJob().run(20)
    job.stop(*STALL)
    job.kill(2)
    job.fail_because_of_a_peer(0)
    job.fail_because_of_a_peer(1)
    assert (job.run(5).verdicts, job.machine.state) == ([("exited", (2,), None)], State.ENDED)


def test_after_a_restart_an_older_job_waits_for_its_other_nodes():
    job = FakeJob(now=1000, started_at=999)
    job.facts["ranks"] = 2
    assert job.run(10).times(m.AdoptIncidents) == [5]


def successor_of(job, changes, **policy):
    """A new coordinator for the same ranks, which finds the incident as `changes` leave it."""
    successor = FakeJob([(job.records["incident 1"].with_changes(**changes), 5.0)], job.now + 5, **policy)
    successor.calls, successor.stopped_at, successor.step = job.calls, job.stopped_at, job.step
    return successor


def aborted(outcome):
    return {"actions": (ActionRecord(action=ActionKind.ABORT, time=now(), outcome=outcome),)}


@pytest.mark.parametrize(
    ("changes", "abort", "effects"),
    [
        pytest.param({}, False, [], id="nothing is left to do"),
        pytest.param({"unfinished": True}, False, [m.Recheck, m.SaveEvidence], id="killed before the dumps"),
        pytest.param({}, True, [m.Recheck, m.Abort], id="killed between the dumps and the abort"),
        pytest.param(aborted(Outcome.STARTED), True, [m.Abort], id="killed during the abort"),
        pytest.param(aborted(Outcome.DONE), True, [m.Abort], id="killed before the ranks were gone"),
    ],
)
def test_a_new_coordinator_completes_what_the_last_one_left(changes, abort, effects):
    job = successor_of(stopped(MISMATCH, 5), changes, abort=abort).run(60)
    assert [type(x) for _, x in job.effects if not isinstance(x, m.Greet)] == [m.AdoptIncidents, *effects]


@pytest.mark.parametrize("changes", [{"unfinished": True}, {}, aborted(Outcome.STARTED)])
def test_a_new_coordinator_neither_reads_nor_aborts_a_stall_that_has_ended(changes):
    job = successor_of(stopped(STALL, 70), changes, abort=True, stall_after=30)
    job.resume()
    assert (job.run(5).seen(m.Recheck | m.Abort), len(job.seen(m.NoteRecovery))) == ([], 1)


def test_the_api_shows_only_its_five_words():
    assert PUBLIC_WORDS.keys() == set(State)
    assert set(PUBLIC_WORDS.values()) == {"starting", "progressing", "suspect", "suspended", "incident"}
    assert [stopped(STALL, seconds).machine.public_state for seconds in (1, 3)] == ["progressing", "suspect"]


@pytest.mark.parametrize("seed", range(20))
def test_among_random_pauses_exactly_the_long_idle_ones_are_incidents(seed):
    chance, job, expected = random.Random(seed), FakeJob(abort=True).run(20), []
    for _ in range(12):
        late, seconds = chance.randrange(3), chance.choice([1, 5, 20, 55, 65, 200])
        job.is_late_rank_working = chance.random() < 0.3
        job.stop(*("all_reduce" if rank != late else None for rank in range(3)))
        job.run(seconds).resume()
        job.run(chance.choice([2, 30]))
        expected += [("stalled", (late,), None)] * (seconds > 60 and not job.is_late_rank_working)
    assert (job.verdicts, len(job.seen(m.NoteRecovery)), job.seen(m.Abort)) == (expected, len(expected), [])


@pytest.mark.parametrize("reading_s", [0.018, 0.045, 0.5])
def test_samples_hold_the_gil_for_under_a_twentieth_of_a_percent_of_the_time(reading_s):
    job = FakeJob()
    job.reading_s = reading_s
    times = job.run(8000).times(m.Sample)
    assert reading_s / (times[-1] - times[-2]) < 0.0002
    assert times[1] == 65 or reading_s > 0.05
