"""Runs the state machine of one job: gives it events, and carries out its effects. It decides nothing itself."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

from stallwatch.coordinator.detectors.core import Detectors, DetectorServices
from stallwatch.coordinator.evidence import ras
from stallwatch.coordinator.evidence.collector import EvidenceCollector
from stallwatch.coordinator.incidents import IncidentManager, Snapshot
from stallwatch.coordinator.jobs.attempt import JobAttempt
from stallwatch.coordinator.jobs.progress import StepTimes, TrainingStart
from stallwatch.coordinator.jobs.registry import Registry
from stallwatch.coordinator.monitor import messages as m
from stallwatch.coordinator.monitor.inspections import Inspections
from stallwatch.coordinator.monitor.machine import JobMachine
from stallwatch.coordinator.monitor.policy import Policy
from stallwatch.coordinator.monitor.states import State
from stallwatch.coordinator.notify.job_log import JobLog
from stallwatch.coordinator.past import Past
from stallwatch.coordinator.recovery.executor import Executor
from stallwatch.coordinator.warnings import WarningLog
from stallwatch.incidents.logs import AttemptRecord
from stallwatch.incidents.record import IncidentRecord, time_at
from stallwatch.model.folding import LARGE_JOB
from stallwatch.model.incident import JobWarning
from stallwatch.model.text import printable
from stallwatch.model.vocabulary import WarningKind
from stallwatch.runtime.supervisor import Supervisor
from stallwatch.runtime.worker import Worker

log = logging.getLogger(__name__)

TASK_NAME = "job_monitor"
AFTER_FAILURE_S = 10.0
SAVING_S = 5.0  # the longest that a slow disk may delay a warning or an abort
RANKS_SUMMED_PER_S = 40_000  # a large job is always reporting, so its monitor rests in proportion; a fold counts as one


@dataclass(frozen=True)
class Services:
    """The parts of the coordinator that all job monitors share."""

    clock: Callable[[], float]
    started_at: float
    registry: Registry
    incidents: IncidentManager
    warnings: WarningLog
    job_log: JobLog
    recovery: Executor
    supervisor: Supervisor
    diagnosis: Worker
    detectors: DetectorServices
    past: Past


class JobMonitor:
    """Watches one attempt of a job until it is over."""

    def __init__(self, job: JobAttempt, policy: Policy, services: Services) -> None:
        self.job = job
        self.detectors = Detectors(job, services.detectors, reads_entries=policy.sample_every > 0)
        self.explanation = ""  # why there is no incident, or no abort, in the job's present state
        self._default_policy = policy
        self.policy = policy.for_job(job.stall_after, job.on_incident, job.hard_limit)
        self._services, self._clock, self._incidents = services, services.clock, services.incidents
        self.machine = JobMachine(self.policy, self._clock(), services.started_at)
        self._collector = EvidenceCollector(job, services.registry, self._clock)
        self._ras_notes: dict[str, list[str]] = {}  # by incident
        self._inspections = Inspections(job, self._collector, services.diagnosis, self._clock)
        self._training, self._step_times = TrainingStart(), StepTimes()
        self._noted_start: float | None = None

    @property
    def incident(self) -> IncidentRecord | None:
        """The incident that the job hangs in."""
        tracked = self.machine.incident
        return self._incidents.repository.records[tracked.record.id] if tracked else None

    @property
    def open_incidents(self) -> list[IncidentRecord]:
        return [self._incidents.repository.records[each.record.id] for each in self.machine.unresolved]

    def attempt_record(self, has_ended: bool = False) -> AttemptRecord:
        job, now = self.job, self._clock()
        offset_s = time.time() - now
        return AttemptRecord(
            job=job.name,
            job_id=job.id,
            namespace=job.namespace or None,
            workload=job.workload.owner if job.workload else None,
            owner_uid=job.owner_uid,
            **job.owner_fields,
            world_size=job.world_size,
            started_at=time_at(max(0.0, offset_s + min(job.first_start, now))),
            ended_at=time_at(max(0.0, offset_s + min(job.last_heard or now, now))) if has_ended else None,
            failed=any(process.basics.failed for process in job.ranks.values()),
            steps=self.detectors.speed.rate.steps or self._step_times.steps,
            step_times=tuple(self._step_times.points),
        )

    async def run(self) -> None:
        while self.machine.state is not State.ENDED:
            self.job.changed.clear()
            try:
                await self._tick()
                self._keep_history()
            except Exception as error:
                self._services.supervisor.note_failure(TASK_NAME, error, f" on job {printable(self.job.name)}")
                if not self.job.has_live_ranks():
                    break
                await asyncio.sleep(AFTER_FAILURE_S)
            await self._wait_for_next_tick()
        for record in self.open_incidents:
            self._incidents.close(record.id, self.job)
        self._note_training_start(self._training.best_guess)
        if self.job.ranks:
            self._services.past.add_attempt(self.attempt_record(has_ended=True))
        await self.detectors.finish()

    async def snapshot(self, force: bool) -> Snapshot:
        """Saves evidence because a user has asked for it."""
        diagnosis = await self._inspections.for_snapshot(force)
        return await self._save_snapshot(diagnosis, with_dumps=True, force=force, deadline_s=None)

    async def _tick(self) -> None:
        # A rank that has just been added may bring settings of its own.
        self.policy = self._default_policy.for_job(self.job.stall_after, self.job.on_incident, self.job.hard_limit)
        self.machine.set_policy(self.policy)
        event: m.Event | None = m.Tick()
        while event is not None:
            before, now = self.machine.state, self._clock()
            effects, event = self.machine.handle(event, now, self.job.summary(now)), None
            if (state := self.machine.state) is not before:
                self.explanation = ""
                self._debug(f"{before.name} -> {state.name}. {state.value}")
            for effect in effects:
                event = await self._carry_out(effect)

    def _keep_history(self) -> None:
        job, now, rate = self.job, self._clock(), self.detectors.speed.rate
        self._step_times.observe(now - job.first_start, rate.steps, rate.step_s())
        # A coordinator that came later than the job cannot tell when it began to train.
        if not self._training.is_final and job.first_start >= self._services.started_at:
            self._training.observe(now, (process.status for process in islice(job.ranks.values(), LARGE_JOB)))
        self._note_training_start(self._training.at)
        if (incident := self.incident) and job.recent_summary(now).reachable:
            self._incidents.note_still_hanging(incident.id)

    def _note_training_start(self, at: float | None) -> None:
        name, noted = self.job.previous_incident, self._noted_start
        if name and at is not None and at != noted and self._incidents.note_resumed(name, at, noted is not None):
            self._noted_start = at

    async def _wait_for_next_tick(self) -> None:
        await asyncio.sleep((len(self.job.singles) + len(self.job.folds)) / RANKS_SUMMED_PER_S)
        # Not wait_for, which can swallow a cancellation before Python 3.12.
        timer = asyncio.get_running_loop().call_later(self.machine.next_tick_at - self._clock(), self.job.changed.set)
        await self.job.changed.wait()
        timer.cancel()

    async def _carry_out(self, effect: m.Effect) -> m.Event | None:
        job, incidents = self.job, self._incidents
        match effect:
            case m.AdoptIncidents():
                return m.Adopted(incidents.adopt(job, effect.job_age_s))
            case m.Inspect():
                return await self._inspections.inspect(effect)
            case m.Sample():
                return await self._inspections.sample()
            case m.Confirm():
                return await self._inspections.confirm(effect)
            case m.Recheck():
                return await self._inspections.recheck(effect)
            case m.InspectForWarning():
                return await self._inspections.for_warning(effect)
            case m.OpenIncident():
                if effect.revises:
                    record = await incidents.revise(effect.revises, job, effect.verdict)
                else:
                    record = await incidents.open(job, effect.verdict, effect.began_at)
                return m.Opened(record, m.Diagnosis(effect.verdict, effect.evidence))
            case m.SaveEvidence():
                verdict, evidence = effect.diagnosis.verdict, effect.diagnosis.evidence
                wanted = self.policy.wanted_dumps(job.world_size, verdict)
                is_moving = bool(verdict and verdict.partial)
                dumps = await self._collector.dumps(effect.incident, wanted, force=not is_moving)
                # The query may harm the job, so it comes after the dumps, and never while some ranks still train.
                notes = [] if is_moving else await self._add_ras(effect.incident)
                noted = verdict and replace(verdict, notes=(*verdict.notes, *notes))
                await incidents.save(effect.incident, noted, evidence, dumps, SAVING_S)
                return m.DumpsCollected(verdict)
            case m.Abort():
                await self._services.recovery.end_job(job, effect.incident, self.policy)
            case m.NoteRecovery():
                incidents.note_recovery(effect.incident, effect.resolves, effect.moving_s)
            case m.Warn():
                await self._warn(effect)
            case m.Greet() if job.ranks:
                incidents.link(job)
                incidents.writer.prepare()
                self._services.job_log.greet(job, f"stallwatch: watching job {printable(job.name)}, {effect.text}")
            case m.RunDetectors():
                self.detectors.check(self._clock())
            case m.Explain() if effect.text != self.explanation:
                self.explanation = effect.text
                self._debug(effect.text)
        return None

    async def _add_ras(self, incident: str) -> list[str]:
        """Returns the notes. NCCL is asked only for an incident's first verdict."""
        if incident not in self._ras_notes and (found := await ras.ask_ras(self.job, self._clock())):
            self._ras_notes[incident] = found.notes
            self._services.job_log.tell(self.job.id, "\n".join(f"stallwatch: {note}" for note in found.notes))
            if found.data:
                await self._incidents.writer.write_file(incident, ras.FILE, found.data, SAVING_S)
        if notes := self._ras_notes.get(incident, []):
            self._incidents.add_notes(incident, notes)
        return notes

    async def _warn(self, effect: m.Warn) -> None:
        is_urgent, verdict = effect.kind is WarningKind.NEAR_TIMEOUT, effect.diagnosis.verdict
        snapshot = await self._save_snapshot(effect.diagnosis, is_urgent, force=is_urgent, deadline_s=SAVING_S)
        rank = verdict.culprit_ranks[0] if verdict and len(verdict.culprits) == 1 else -1
        for number, message in effect.by_rank or ((rank, effect.message),):
            text = f"{message} Evidence: {snapshot.folder}"
            warning = JobWarning(effect.kind, text, self.job.name, self.job.id, number, self.job.owner_uid)
            self._services.warnings.add(warning, evidence=snapshot.folder)

    async def _save_snapshot(
        self, diagnosis: m.Diagnosis, with_dumps: bool, force: bool, deadline_s: float | None
    ) -> Snapshot:
        record = await self._incidents.begin_snapshot(self.job, diagnosis.verdict)
        wanted = self.policy.wanted_dumps(self.job.world_size, diagnosis.verdict)
        dumps = await self._collector.dumps(record.id, wanted, force) if with_dumps else None
        return await self._incidents.save_snapshot(record, diagnosis.verdict, diagnosis.evidence, dumps, deadline_s)

    def _debug(self, text: str) -> None:
        if log.isEnabledFor(logging.DEBUG):
            log.debug("job %s: %s", printable(self.job.name), printable(text))
