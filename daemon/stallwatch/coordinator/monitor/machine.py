"""The state machine of one job. It makes every decision about the job, and does no I/O.

The driver gives it an event, the time, and a summary of the job. It returns effects, which the driver carries out in
order. The last effect may be a question, and its answer is then the next event. Otherwise the next event is a `Tick`.
As the machine reads no clock and waits for nothing, a test can take it through hours of a job in a millisecond.

A hang goes through these steps:

    PROGRESSING --a rank waits--> SUSPECT --a verdict is due--> CONFIRMING --it holds--> INCIDENT
         ^                         |   ^                            |                     |    ^
         |                         |   +---- it does not hold ------+                     |    | a new verdict
         +-----the job moves-------+------------------------------------------------------+----+ revises it

    state         effect          answer            what the machine then decides
    SUSPECT       Inspect         Inspected         whether the verdict is due (timing.py)
    CONFIRMING    Confirm         Confirmed         whether it is still due, on the detailed evidence
    CONFIRMING    OpenIncident    Opened            that the job is in INCIDENT
    INCIDENT      SaveEvidence    DumpsCollected    whether to abort the job

On a tick, `_next_state` chooses the state and `_on_tick` says what is done in it. Only CONFIRMING, INCIDENT and the
way out of WAITING_FOR_NODES are reached through an answer.
"""

import math

from stallwatch.coordinator.jobs.summary import JobSummary
from stallwatch.coordinator.monitor import messages as m
from stallwatch.coordinator.monitor.policy import Policy
from stallwatch.coordinator.monitor.schedule import Schedule
from stallwatch.coordinator.monitor.states import PUBLIC_WORDS, State
from stallwatch.coordinator.monitor.timing import (
    OTHER_NODES_S,
    Due,
    fault_age_s,
    recovers_after_end,
    when_abort_is_due,
    when_due,
    with_notes,
)
from stallwatch.coordinator.monitor.tracked_incident import TrackedIncident, changes_in
from stallwatch.coordinator.monitor.warnings import WaitWarnings
from stallwatch.diagnosis.digests import BLOCK
from stallwatch.model.cluster import CollectEvidence
from stallwatch.model.collectives import Group
from stallwatch.model.recovery import Outcome
from stallwatch.model.text import duration
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause

TICK_S = 1.0
FORGET_UNREACHABLE_S = 600.0
SHOW_SUSPECT_AFTER_S = 2.0  # shorter waits are inspected too, but are too common to show
_NOT_DUE = Due(math.inf, "")


class JobMachine:
    """Decides when to inspect one attempt of a job, and when a verdict opens, revises or resolves an incident."""

    def __init__(self, policy: Policy, now: float, coordinator_started_at: float = -math.inf) -> None:
        self.state = State.WAITING_FOR_NODES
        self.incident: TrackedIncident | None = None  # the one that the job hangs in
        self.unresolved: list[TrackedIncident] = []  # that one, and mismatches after which the job went on
        self._policy, self._coordinator_started_at = policy, coordinator_started_at
        self._now, self._job = now, JobSummary()
        self._schedule = Schedule(policy, now)
        self._warnings = WaitWarnings()
        self._reported: set[Group] = set()  # groups whose mismatch has an incident
        self._disputed: list[tuple[Group, int]] = []  # found by the last sample, and not yet inspected
        self._inspected_changes: tuple[int, ...] = ()
        self._reachable_at = now
        self._has_checked_end = self._has_greeted = False

    def set_policy(self, policy: Policy) -> None:
        self._policy = self._schedule.policy = policy

    def handle(self, event: m.Event, now: float, job: JobSummary) -> list[m.Effect]:
        self._now, self._job = now, job
        match event:
            case m.Tick():
                return self._on_tick()
            case m.Adopted():
                return self._on_adopted(event)
            case m.Inspected():
                return self._on_inspected(event)
            case m.Sampled():
                return self._on_sampled(event)
            case m.Confirmed():
                return self._on_confirmed(event)
            case m.Opened():
                return self._on_opened(event)
            case m.Rechecked():
                return self._on_rechecked(event)
            case m.DumpsCollected():
                return self._on_dumps_collected(event)
            case m.InspectedForWarning():
                warning = self._warnings.compose(event.kind, event.diagnosis, job)
                return [warning or m.Explain("The job has waited for long, but the evidence shows no fault.")]

    @property
    def next_tick_at(self) -> float:
        """When the machine needs a tick, if no agent reports before then."""
        if self._has_checked_end or self.state is State.ENDED:
            return self._now
        inspect_at = self._schedule.inspect_at
        return min(self._now + TICK_S, inspect_at if inspect_at > self._now else math.inf)

    @property
    def public_state(self) -> str:
        """The state in the API's words."""
        job = self._job
        if self.incident:
            return PUBLIC_WORDS[State.INCIDENT]
        if self.state is State.SUSPECT and not job.joined:
            return PUBLIC_WORDS[State.STARTING]
        if self.state is State.SUSPECT and job.still_s < SHOW_SUSPECT_AFTER_S and not job.failed:
            return PUBLIC_WORDS[State.PROGRESSING]
        return PUBLIC_WORDS[self.state]

    @property
    def may_need_evidence(self) -> bool:
        """Whether the job's agents may still be asked for entries or dumps, or be told the action."""
        return self._policy.recover or not (self.incident and self.incident.has_dumps and self.incident.is_final)

    def _next_state(self) -> State:
        """The first rule that applies wins."""
        now, job = self._now, self._job
        if not job.live:
            return State.ENDED if self._has_checked_end else State.ENDING
        if not job.reachable and (job.superseded or now - self._reachable_at > FORGET_UNREACHABLE_S):
            return State.ENDED
        if self.incident:
            return State.INCIDENT
        if not job.reachable:
            return State.UNREACHABLE
        if job.suspended:
            return State.SUSPENDED
        if self._schedule.is_suspect(now, job):
            return State.SUSPECT
        return State.PROGRESSING if job.joined else State.STARTING

    def _on_tick(self) -> list[m.Effect]:
        if self.state is State.WAITING_FOR_NODES:
            return [] if self._expects_more_nodes() else [m.AdoptIncidents(self._job.age_s)]
        effects = [*self._greet(), *self._observe()]
        self.state = self._next_state()
        self._has_checked_end = self.state is State.ENDING
        match self.state:
            case State.STARTING | State.PROGRESSING:
                return [*effects, m.RunDetectors(), *self._explain_pause(), *self._sample_or_warn()]
            case State.SUSPECT if self._now >= self._schedule.inspect_at:
                return [*effects, m.RunDetectors(), self._inspect()]
            case State.SUSPECT:
                return [*effects, m.RunDetectors(), *self._sample_or_warn()]
            case State.INCIDENT:
                return [*effects, *self._during_incident()]
            case State.ENDING:
                return [*effects, *self._check_end()]
            case State.ENDED:
                return [*effects, *self._recover_after_crash()]
            case _:
                return effects

    def _greet(self) -> list[m.Effect]:
        job = self._job
        is_whole = job.ranks == job.world_size or job.unchanged_ranks_s >= OTHER_NODES_S
        if self._has_greeted or not (job.live and job.joined and is_whole):
            return []
        self._has_greeted = True
        return [m.Greet(self._policy.describe(job))]

    def _expects_more_nodes(self) -> bool:
        """After a restart of the coordinator, a job's nodes reconnect one by one. A part of the job would mislead."""
        job = self._job
        is_older = self._now - job.age_s < self._coordinator_started_at
        return is_older and job.ranks < job.world_size and job.unchanged_ranks_s < OTHER_NODES_S

    def _on_adopted(self, event: m.Adopted) -> list[m.Effect]:
        self.unresolved = [TrackedIncident(record, self._now - age_s) for record, age_s in event.incidents]
        self.incident = next((each for each in reversed(self.unresolved) if not each.record.moved_on_at), None)
        if incident := self.incident:
            may_abort = self._policy.aborts(incident.record.proven) or (self._policy.abort and self._policy.hard_limit)
            owes_abort = bool(may_abort) and incident.abort_outcome is None
            incident.needs_recheck = incident.record.unfinished or owes_abort
            incident.has_dumps = not incident.record.unfinished
            incident.is_final = incident.is_being_ended = incident.abort_outcome is not None
        self.state = State.STARTING
        effects = self._on_tick()
        # An abort is done once SIGTERM is sent. An agent that was restarted since has forgotten the SIGKILL.
        if incident and incident.abort_outcome not in (None, Outcome.FAILED):
            # Some ranks may be dead already, so a new diagnosis could not confirm the old one.
            may_have_recovered = not incident.record.proven and incident.has_moved(self._job)
            effects = effects if may_have_recovered else [m.Abort(incident.record.id), *effects]
        return effects

    def _observe(self) -> list[m.Effect]:
        """Brings the timers up to date, and lets go of an incident whose job has recovered."""
        now, job, incident = self._now, self._job, self.incident
        if self._schedule.observe(now, job):
            self._warnings.note_wait_ended(job)
        if job.reachable:
            self._reachable_at = now
        if incident is None:
            return []
        incident.observe(now, job)
        if not incident.has_recovered(now, job):
            return []
        self.incident = None
        if resolves := incident.record.cause is not Cause.MISMATCH:
            self.unresolved.remove(incident)
        return [m.NoteRecovery(incident.record.id, resolves)]

    def _explain_pause(self) -> list[m.Effect]:
        job = self._job
        if job.still_s < SHOW_SUSPECT_AFTER_S:
            return []
        if not job.waiting:
            return [m.Explain("The job calls no collectives now, but no rank is waiting for another.")]
        delay = duration(self._schedule.delay_s(self._now, job))
        return [m.Explain(f"Waits like this one are usual in this job, so it is inspected only after {delay}.")]

    def _sample_or_warn(self) -> list[m.Effect]:
        if self._now >= self._schedule.sample_at and self._policy.sample_every and not self._job.all_told_to_end:
            self._schedule.plan_next_sample(self._now)
            return [m.Sample()]
        return self._follow_up()

    def _follow_up(self) -> list[m.Effect]:
        """What is left to do after an inspection or a sample that opened no incident."""
        if self.incident:
            return []
        self._disputed = [each for each in self._disputed if each[0] not in self._reported]
        if self._disputed:
            group, position = self._disputed.pop(0)
            request = CollectEvidence((), max_entries=BLOCK, focus_group=group.name, focus_position=position)
            return [m.Inspect(self._now, request, frozenset(self._reported), self._schedule.previous, None, True)]
        threshold_s = self._policy.threshold_s(self._job)
        previous = self._schedule.previous
        kind = self._warnings.due(self._job, threshold_s, previous.evidence if previous else None)
        return [m.InspectForWarning(kind)] if kind and self._job.live else []

    def _during_incident(self) -> list[m.Effect]:
        incident, job = self.incident, self._job
        if incident is None or not job.reachable or job.suspended:
            return []
        carries_on = incident.record.cause is Cause.EXITED and job.still_s < TICK_S
        if incident.held_back_until is not None and self._now >= incident.held_back_until and not carries_on:
            incident.held_back_until, incident.needs_recheck = None, True
        # A recheck can harm a moving job, and could mistake any short wait for the stall.
        if incident.needs_recheck and (incident.record.proven or not incident.wait_has_ended(self._now, job)):
            incident.needs_recheck = False
            return [m.Recheck(incident.record.proven, self._schedule.scope(job))]
        is_due = self._now >= self._schedule.inspect_at and self._schedule.is_suspect(self._now, job)
        return [self._inspect()] if incident.wants_inspection and is_due else []

    def _check_end(self) -> list[m.Effect]:
        """A job can die, or finish with corrupt results, before anything shows in its heartbeats."""
        if self._job.failed and (self.incident is None or self.incident.wants_inspection):
            return [self._inspect()]
        return [m.Sample()] if self._job.ranks and self.incident is None and self._policy.sample_every else []

    def _recover_after_crash(self) -> list[m.Effect]:
        """A job that has died by itself needs no signal, but its launcher and its scheduler still need the action."""
        incident = self.incident
        if (
            incident is None
            or incident.is_being_ended
            or not recovers_after_end(incident.record, self._job, self._policy)
        ):
            return []
        return self._end_job(incident)

    def _inspect(self) -> m.Inspect:
        self._inspected_changes = changes_in(self._job)
        schedule, reported = self._schedule, frozenset(self._reported)
        scope = schedule.scope(self._job)
        return m.Inspect(self._now, reported=reported, previous=schedule.previous, stall=schedule.stall, scope=scope)

    def _on_sampled(self, event: m.Sampled) -> list[m.Effect]:
        self._schedule.plan_next_sample(self._now, event.reading_s)
        self._disputed = list(event.disputed)
        return self._follow_up()

    def _on_inspected(self, event: m.Inspected) -> list[m.Effect]:
        self._schedule.remember(event, self._job)
        verdict, evidence = event.diagnosis.verdict, event.diagnosis.evidence
        is_sought = verdict and (verdict.cause is Cause.MISMATCH or not event.inspection.only_mismatch)
        due = self._when_due(event.diagnosis) if is_sought else _NOT_DUE
        if verdict is None or due.seconds > 0:
            return self._hold_back(event.inspection, verdict if is_sought else None, due)
        if self.incident is None:
            self.state = State.CONFIRMING
        return [m.Confirm(event.inspection, verdict, evidence, self._now - fault_age_s(verdict, evidence, self._job))]

    def _on_confirmed(self, event: m.Confirmed) -> list[m.Effect]:
        verdict, evidence = event.diagnosis.verdict, event.diagnosis.evidence
        inspection, due = event.confirmation.inspection, self._when_due(event.diagnosis)
        if verdict is None or due.seconds > 0:
            self.state = self._next_state()
            # The two inspections disagree, so the next one comes soon.
            return self._hold_back(inspection, verdict, due, retry_s=0.0)
        self._schedule.plan_next_inspection(self._now, inspection.started_at, 0.0)
        verdict = with_notes(verdict, evidence, self._job, self._policy)
        revises = self.incident.record.id if self.incident else None
        return [m.OpenIncident(verdict, evidence, event.confirmation.began_at, revises)]

    def _when_due(self, diagnosis: m.Diagnosis) -> Due:
        verdict, evidence = diagnosis.verdict, diagnosis.evidence
        if verdict is None:
            return _NOT_DUE
        if any(each.covers(verdict) for each in self.unresolved if each is not self.incident):
            self._reported.update([verdict.group] if verdict.group else ())
            return Due(math.inf, "this mismatch already has an incident")
        if self.incident and not self.incident.is_replaced_by(verdict, evidence, self._job):
            return Due(math.inf, "it does not replace the verdict of the open incident")
        return when_due(verdict, evidence, self._job, self._policy)

    def _hold_back(
        self, inspection: m.Inspect, verdict: Verdict | None, due: Due, retry_s: float = math.inf
    ) -> list[m.Effect]:
        self._schedule.plan_next_inspection(self._now, inspection.started_at, min(due.seconds, retry_s))
        if self.incident and math.isinf(due.seconds):
            self.incident.inspections_left -= 1
        text = f"{verdict.summary} Not reported: {due.why}." if verdict else "An inspection found no fault."
        return [m.Explain(text), *self._follow_up()]

    def _on_opened(self, event: m.Opened) -> list[m.Effect]:
        if self.incident:
            self.unresolved.remove(self.incident)
        self.incident = TrackedIncident(event.record, self._now, self._inspected_changes)
        self.unresolved.append(self.incident)
        self.state, self._disputed = State.INCIDENT, []
        self._note_when_to_abort(event.diagnosis)
        if (verdict := event.diagnosis.verdict) and verdict.cause is Cause.MISMATCH and verdict.group:
            self._reported.add(verdict.group)
        return [m.SaveEvidence(event.record.id, event.diagnosis)]

    def _note_when_to_abort(self, diagnosis: m.Diagnosis) -> None:
        if self.incident and diagnosis.verdict and self._policy.abort:
            action = self.incident.record.action
            seconds, why = when_abort_is_due(diagnosis.verdict, diagnosis.evidence, self._job, self._policy, action)
            self.incident.held_back_until = self._now + seconds + TICK_S if seconds > 0 else None
            self.incident.held_back_because = why

    def _on_rechecked(self, event: m.Rechecked) -> list[m.Effect]:
        self._note_when_to_abort(event.diagnosis)
        if self.incident and self.incident.record.unfinished:
            return [m.SaveEvidence(self.incident.record.id, event.diagnosis)]
        return self._abort_if_wanted(event.diagnosis.verdict)

    def _on_dumps_collected(self, event: m.DumpsCollected) -> list[m.Effect]:
        if self.incident:
            self.incident.has_dumps = True
        return self._abort_if_wanted(event.verdict)

    def _abort_if_wanted(self, verdict: Verdict | None) -> list[m.Effect]:
        """`verdict` is from the latest reading of the job."""
        incident = self.incident
        if incident is None or not self._policy.abort or not self._job.live or incident.abort_outcome:
            return []
        if verdict is None or verdict.cause is not incident.record.cause:
            return [m.Explain("Not aborted: a new inspection does not show the incident's fault.")]
        if incident.held_back_until is not None:
            return [m.Explain(incident.held_back_because)]
        # Collecting the dumps takes time, in which a rank that was only slow may have arrived.
        if not verdict.proven and incident.is_recovering(self._now, self._job):
            return [m.Explain("Not aborted: the job is moving again.")]
        return self._end_job(incident)

    def _end_job(self, incident: TrackedIncident) -> list[m.Effect]:
        incident.is_final = incident.is_being_ended = True
        return [m.Abort(incident.record.id)]
