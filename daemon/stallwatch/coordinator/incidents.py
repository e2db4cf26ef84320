"""The life of an incident: opened, saved, perhaps revised, and then resolved or closed.

Each step changes the record and tells the listeners. The verdict is announced before any evidence is saved, so a full
or hung disk costs only the evidence.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import islice
from operator import methodcaller
from typing import Any, NamedTuple, TypeVar

from stallwatch.coordinator.evidence.collector import CollectedDumps
from stallwatch.coordinator.evidence.writer import EvidenceWriter
from stallwatch.coordinator.jobs.attempt import JobAttempt
from stallwatch.coordinator.notify.listener import Notifier
from stallwatch.coordinator.recovery.history import JobHistory
from stallwatch.incidents.files import INCIDENTS, SNAPSHOTS, Store
from stallwatch.incidents.record import (
    ActionRecord,
    CulpritRecord,
    IncidentRecord,
    ProgressMarker,
    Status,
    now,
    time_at,
)
from stallwatch.incidents.repository import IncidentRepository
from stallwatch.incidents.retention import Retention
from stallwatch.incidents.state import SEEN_EVERY_S, last_seen_s
from stallwatch.model.evidence import Evidence
from stallwatch.model.incident import Incident
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, Presence
from stallwatch.runtime.supervisor import Supervisor
from stallwatch.runtime.worker import Worker
from stallwatch.settings.recovery import RecoverySettings

MAX_MARKERS = 8
SAVING_TASK = "evidence_saving"
SLOW_PRUNING_S = 300.0
RECONNECT_S = 15.0  # for the agents and ranks of jobs that are still alive

T = TypeVar("T")


class Snapshot(NamedTuple):
    """Evidence that was saved without an incident. `problem` says why its folder is incomplete, if it is."""

    record: IncidentRecord
    folder: str
    problem: str


class IncidentManager:
    """Opens, revises and ends the incidents of all jobs, and saves their evidence."""

    def __init__(
        self,
        store: Store,
        notifier: Notifier,
        supervisor: Supervisor,
        clock: Callable[[], float],
        recovery: RecoverySettings,
    ) -> None:
        self.repository = IncidentRepository(store, supervisor.add_worker(Worker("disk_records")))
        self.writer = EvidenceWriter(self.repository, supervisor.add_worker(Worker("disk_evidence", threads=4)))
        pruning = supervisor.add_worker(Worker("disk_pruning", hung_after_s=SLOW_PRUNING_S))
        self.retention = Retention(self.repository, pruning, lambda: self._of_live_jobs | self._saving.keys())
        self.history = JobHistory(self.repository, recovery, clock)
        self.counts: Counter[Cause] = Counter()
        self.action_counts: Counter[tuple[str, str]] = Counter()  # by action and outcome
        self.last_ends: dict[str, float] = {}  # by job id: a Unix time before which its attempts are dealt with
        self._notifier, self._supervisor, self._clock = notifier, supervisor, clock
        self._of_live_jobs: set[str] = set()
        self._left_open: list[str] = []
        self._saving: dict[str, asyncio.Task[Any]] = {}
        supervisor.add_task(SAVING_TASK)

    async def load(self) -> None:
        for record in await self.repository.load():
            if record.ended_at and record.job_id and not record.ended_at_estimated:
                self.last_ends[record.job_id] = record.ended_at.timestamp()
            elif record.status is Status.OPEN and isinstance(record.cause, Cause):
                self._left_open.append(record.id)

    async def load_shared(self) -> None:
        """As `load`, for `stallwatch run`. It takes over only the incidents of runs that were killed."""
        ended, abandoned = await self.repository.load_shared()
        self.history.of_other_runs = {record.id: record for record in ended}
        self._left_open += [record.id for record in abandoned]

    def adopt(self, job: JobAttempt, job_age_s: float) -> tuple[tuple[IncidentRecord, float], ...]:
        """The incidents that were left open for this attempt, each with the seconds since its latest verdict."""
        adopted = []
        for record in filter(None, map(self.repository.records.get, list(self._left_open))):
            if record.job_id != job.id or not record.verdict_at:
                continue
            age_s = time.time() - record.verdict_at.timestamp()
            if _is_about(record, job, job_is_older=age_s < job_age_s):
                self._left_open.remove(record.id)
                self._of_live_jobs.add(record.id)
                self.repository.set_claimed(record.id, True)
                if record.ended_at_estimated:  # its nodes were only late to reconnect
                    self.repository.update(record := record.with_changes(ended_at=None, ended_at_estimated=False))
                adopted.append((record, age_s))
                self._notifier.notify(methodcaller("on_adopted", record))
        return tuple(adopted)

    async def close_abandoned(self, may_reconnect: bool) -> list[str]:
        """Gives an end to the incidents that no live job has claimed, and returns their ids."""
        started_at = now()
        await asyncio.sleep(RECONNECT_S * may_reconnect)
        for record in filter(None, map(self.repository.records.get, self._left_open)):
            self._close_unseen(record, started_at)
        return list(self._left_open)

    def link(self, job: JobAttempt) -> None:
        """Connects an attempt to the incident of the one before it."""
        previous = self.history.link(job, self._of_live_jobs)
        if previous and previous.restarted_at and previous.id not in self._of_live_jobs:
            self._close_unseen(previous, previous.restarted_at)

    async def open(self, job: JobAttempt, verdict: Verdict, began_at: float) -> IncidentRecord:
        """`began_at` is on the coordinator's clock."""
        detected_at, clock_now = time.time(), self._clock()
        incident = replace(
            _incident("", job, verdict, detected_at),
            began_at=detected_at - (clock_now - began_at),
            timeout_left_s=job.recent_summary(clock_now).timeout_left_s,
        )
        record = _record(incident, job).with_changes(progress_markers=_markers(job, verdict, clock_now))
        record = record.with_changes(id=await self.repository.reserve(INCIDENTS))
        self.link(job)
        record = self.history.completed(record, job)
        self._of_live_jobs.add(record.id)
        self.counts[verdict.cause] += 1
        self.repository.create(record)
        return await self._announce(record)

    async def revise(self, name: str, job: JobAttempt, verdict: Verdict) -> IncidentRecord:
        record = self.repository.records[name].with_verdict_of(_record(_incident(name, job, verdict, time.time()), job))
        record = self.history.completed(
            record.with_changes(progress_markers=_markers(job, verdict, self._clock())), job
        )
        self.repository.update(record)
        return await self._announce(record)

    async def save(
        self, name: str, verdict: Verdict | None, evidence: Evidence, dumps: CollectedDumps, deadline_s: float
    ) -> None:
        """Saves an incident's evidence, after any earlier one. After the deadline, that goes on in the background."""
        earlier, announced = self._saving.get(name), self.repository.records[name]

        async def save() -> None:
            if earlier:
                await asyncio.wait([earlier])
            changes, problem = await self.writer.write(INCIDENTS, announced, verdict, evidence, dumps)
            record = self.repository.records[name].with_changes(**changes)
            record = record.with_changes(unfinished=False) if record.unfinished else record
            self.repository.complete(record)
            problem = await self.repository.written(name) or problem
            folder = str(self.repository.store.folder(INCIDENTS, name))
            self._notifier.notify(lambda listener: listener.on_saved(record, folder, problem))

        await asyncio.wait([self._in_background(name, save())], timeout=deadline_s)

    async def note_action(self, name: str, action: ActionRecord) -> None:
        """Records an action, or a new outcome of one, and waits briefly until that is on the disk."""
        if record := self.repository.records.get(name):
            actions = {(each.action, each.time): each for each in record.actions}
            before, actions[action.action, action.time] = actions.get((action.action, action.time)), action
            self.action_counts[action.action, action.outcome] += before is None or before.outcome != action.outcome
            changed = record.with_changes(actions=tuple(actions.values()))
            self.repository.update(changed)
            await self.repository.written(name)
            self._notifier.notify(lambda listener: listener.on_action(changed, action))

    def add_notes(self, name: str, notes: list[str]) -> None:
        record = self.repository.records[name]
        self.repository.update(record.with_changes(notes=tuple(dict.fromkeys((*record.notes, *notes)))))

    def note_recovery(self, name: str, resolves: bool, moving_s: float = 0.0) -> None:
        record = self.repository.records[name].with_changes(resumed_at=time_at(time.time() - moving_s))
        if not resolves:
            self.repository.update(record.with_changes(moved_on_at=now()))
            return
        resolved = record.with_changes(status=Status.RESOLVED, resolved_at=now())
        self._of_live_jobs.discard(name)
        self.repository.update(resolved)
        self._notifier.notify(lambda listener: listener.on_resolved(resolved))

    def note_still_hanging(self, name: str) -> None:
        """So that a reader can tell a job that hangs from one whose coordinator was killed."""
        record = self.repository.records[name]
        if time.time() - last_seen_s(record) >= SEEN_EVERY_S:
            self.repository.update(record.with_changes(last_seen_at=now()))

    def note_resumed(self, name: str, at: float, replaces: bool) -> bool:
        """The attempt after this incident trains since `at`, on the coordinator's clock. False if that is not noted."""
        record = self.repository.records.get(name)
        if record is None or (record.resumed_at and not replaces):
            return False
        self.repository.update(record.with_changes(resumed_at=time_at(time.time() - (self._clock() - at))))
        return True

    def close(self, name: str, job: JobAttempt) -> None:
        """The incident's job has ended."""
        self._of_live_jobs.discard(name)
        record, last_end = self.repository.records[name], job.last_end or job.last_heard
        ended_at = now() if last_end is None else time_at(time.time() - (self._clock() - last_end))
        if len(job.ranks) < job.world_size and record.began_at:
            # A node that returns with ranks that have ended must not get them a second incident.
            self.last_ends[job.id] = max(self.last_ends.get(job.id, 0.0), record.began_at.timestamp())
        # A job that crashes is diagnosed after its end, and readers expect the times in order.
        self.repository.update(record.with_changes(ended_at=max(ended_at, record.detected_at or ended_at)))

    async def begin_snapshot(self, job: JobAttempt, verdict: Verdict | None) -> IncidentRecord:
        incident = _incident(await self.repository.reserve(SNAPSHOTS), job, verdict, time.time())
        return _record(incident, job).with_changes(status=Status.SNAPSHOT)

    async def save_snapshot(
        self,
        record: IncidentRecord,
        verdict: Verdict | None,
        evidence: Evidence,
        dumps: CollectedDumps | None,
        deadline_s: float | None,
    ) -> Snapshot:
        """After the deadline, saving goes on in the background."""
        store = self.repository.store
        folder = str(store.folder(SNAPSHOTS, record.id).absolute())

        async def save() -> Snapshot:
            changes, problem = await self.writer.write(SNAPSHOTS, record, verdict, evidence, dumps or CollectedDumps())
            whole = record.with_changes(**changes)
            failure = await self.writer.attempt(partial(store.write_record, SNAPSHOTS, whole))
            return Snapshot(whole, folder, problem or failure)

        saving = self._in_background(record.id, save())
        await asyncio.wait([saving], timeout=deadline_s)
        return saving.result() if saving.done() else Snapshot(record, folder, "it is still being written")

    async def flush(self, deadline_s: float) -> None:
        """Waits for the evidence that is being saved, and then for the records."""
        if self._saving:
            await asyncio.wait(list(self._saving.values()), timeout=deadline_s)
        await self.repository.flush()

    def stop(self) -> None:
        self.repository.release_claims()
        for task in self._saving.values():
            task.cancel()

    def _close_unseen(self, record: IncidentRecord, latest: datetime) -> None:
        """Nobody saw the job end. It did so by `latest`, and by the time that we or PyTorch's timeout ended it."""
        if record.ended_at or not record.detected_at:
            return
        if record.ending:
            latest = min(latest, record.ending.time)
        elif record.timeout_left_s is not None and not record.moved_on_at:
            left_s = min(record.timeout_left_s, (latest - record.detected_at).total_seconds())
            latest = time_at(record.detected_at.timestamp() + left_s)
        ended_at = max(latest, record.last_seen_at or record.detected_at)
        self.repository.update(record.with_changes(ended_at=ended_at, ended_at_estimated=True))

    async def _announce(self, record: IncidentRecord) -> IncidentRecord:
        # On the disk first, if it is quick: a coordinator that is killed now must not announce the incident twice.
        await self.repository.written(record.id)
        self._notifier.notify(lambda listener: listener.on_incident(record))
        return record

    def _in_background(self, name: str, save: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        def on_done(task: asyncio.Task[T]) -> None:
            if self._saving.get(name) is task:
                del self._saving[name]
            if not task.cancelled() and (error := task.exception()):
                self._supervisor.note_failure(SAVING_TASK, error)
            self.retention.prune_soon()

        task = self._saving[name] = asyncio.create_task(save)
        task.add_done_callback(on_done)
        return task


def _incident(name: str, job: JobAttempt, verdict: Verdict | None, at: float) -> Incident:
    return Incident(name, job.name, job.world_size, verdict, job.id, job.namespace, began_at=at, detected_at=at)


def _record(incident: Incident, job: JobAttempt) -> IncidentRecord:
    """With the Kubernetes names of the job and its culprits, which the diagnosis does not know."""

    def with_pod(culprit: CulpritRecord) -> CulpritRecord:
        workload = job.ranks[culprit.rank].identity.workload if culprit.rank in job.ranks else None
        return culprit.with_changes(pod=workload.pod, pod_uid=workload.pod_uid) if workload else culprit

    record = IncidentRecord.of(incident)
    record = record.with_changes(culprits=tuple(map(with_pod, record.culprits)), owner_uid=job.owner_uid)
    record = record.with_changes(**job.owner_fields)
    return record.with_changes(workload=job.workload.owner or None) if job.workload else record


def _markers(job: JobAttempt, verdict: Verdict, now: float) -> tuple[ProgressMarker, ...]:
    """The progress of a few ranks, by which this coordinator or a later one can tell that the job has moved."""
    sides = (rank for side in verdict.sides for rank in side.ranks[:2])
    candidates = dict.fromkeys([*verdict.culprit_ranks[: MAX_MARKERS // 2], *sides, *job.ranks])
    # The counter of an unreachable rank is out of date, and would seem to move when its node returns.
    watched = (rank for rank in candidates if rank in job.ranks and job.ranks[rank].presence(now) is Presence.WATCHED)
    statuses = {rank: job.ranks[rank].status for rank in islice(watched, MAX_MARKERS)}
    return tuple(ProgressMarker(rank=rank, progress=x.progress, process=x.process) for rank, x in statuses.items())


def _is_about(record: IncidentRecord, job: JobAttempt, job_is_older: bool) -> bool:
    """Whether an incident of this job is one of this attempt.

    Age decides only if the record names none of its ranks' processes. Agents also report attempts that are over, and
    after a crash the next attempt may have started before the verdict.
    """
    markers = [each for each in record.progress_markers if each.process and each.rank in job.ranks]
    return any(job.ranks[x.rank].basics.process == x.process for x in markers) if markers else job_is_older
