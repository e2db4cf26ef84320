"""Links the attempts of one job through their incidents, and gives each new verdict its action.

A job's id changes when it is requeued or its pods are replaced, so attempts are matched by their `series`. A chain of
attempts ends with one that has no incident, or with one that stallwatch has stopped.
"""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import datetime, timedelta

from stallwatch.coordinator.jobs.attempt import JobAttempt
from stallwatch.coordinator.recovery.policy import decide
from stallwatch.incidents.record import IncidentRecord, now, time_at
from stallwatch.incidents.repository import IncidentRepository
from stallwatch.model.recovery import ActionKind, Outcome
from stallwatch.settings.recovery import RecoverySettings

_SLACK = timedelta(seconds=2)  # two coordinators do not compute quite the same start for one attempt


class JobHistory:
    """What the stored incidents say about a job's earlier attempts, and about the nodes."""

    def __init__(self, repository: IncidentRepository, settings: RecoverySettings, clock: Callable[[], float]) -> None:
        self.unfit_nodes: Callable[[], Collection[str]] = tuple
        self._repository, self._settings, self._clock = repository, settings, clock
        self.of_other_runs: dict[str, IncidentRecord] = {}  # ended ones, in the folder that `stallwatch run` shares

    def link(self, job: JobAttempt, of_live_jobs: Collection[str]) -> IncidentRecord | None:
        """Finds the incident of the attempt before this one, and records in it when the job was restarted."""
        if job.previous_incident or not job.ranks:
            return self._records.get(job.previous_incident)
        series, started_at = job.series, self._started_at(job)
        ours = [x for x in self._records.values() if x.series == series and not x.resolved_at and self._is_recent(x)]
        earlier = {x.began_at: x for x in ours if x.began_at and x.began_at < started_at}
        previous = earlier[max(earlier)] if earlier else None
        if previous is None or (previous.restarted_at and previous.restarted_at + _SLACK < started_at):
            return None
        ending = previous.ending
        if ending and ending.action is ActionKind.STOP and ending.outcome is not Outcome.FAILED:
            return None
        if previous.id in of_live_jobs and not ending and previous.job_id != job.id:
            return None  # the same command is running twice
        job.previous_incident = previous.id
        if ending:
            job.previous_ended_at = self._clock() - (now() - ending.time).total_seconds()
        if not previous.restarted_at:
            previous = previous.with_changes(restarted_at=started_at)
            self._repository.update(previous)
        return previous

    def completed(self, record: IncidentRecord, job: JobAttempt) -> IncidentRecord:
        """A fresh record with its place among the job's attempts, and with the action that follows from that."""
        previous = self._records.get(job.previous_incident)
        record = record.with_changes(
            series=job.series,
            attempt=(previous.attempt or 1) + 1 if previous else 1,
            previous_incident=previous.id if previous else None,
            attempt_started_at=self._started_at(job),
            collectives=job.collectives_range()[0] if job.ranks else None,
        )
        if record.action is None:
            return record
        # Decisions count, and not only those that were carried out: an outage brings many of them at once.
        others = (x for x in self._records.values() if x.faulty_nodes and x.id != record.id and self._is_recent(x))
        replaced = {node for each in others if not each.resolved_at for node in each.faulty_nodes}
        decision = decide(record, list(self._chain(previous)), replaced, self.unfit_nodes(), self._settings)
        return record.with_changes(**decision._asdict())

    @property
    def _records(self) -> Mapping[str, IncidentRecord]:
        return {**self.of_other_runs, **self._repository.records} if self.of_other_runs else self._repository.records

    def _is_recent(self, record: IncidentRecord) -> bool:
        at = record.ended_at or record.verdict_at
        return at is not None and (now() - at).total_seconds() <= self._settings.window

    def _chain(self, record: IncidentRecord | None) -> Iterator[IncidentRecord]:
        for _ in range(self._settings.max_retries + 1):
            if record is None or not self._is_recent(record):
                return
            yield record
            record = self._records.get(record.previous_incident or "")

    def _started_at(self, job: JobAttempt) -> datetime:
        return time_at(time.time() - (self._clock() - job.first_start))
