"""Counts, stores and announces the warnings of all jobs and nodes."""

import json
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from stallwatch.coordinator.notify.listener import Notifier
from stallwatch.incidents.record import WarningRecord, now
from stallwatch.incidents.repository import IncidentRepository
from stallwatch.model.incident import JobWarning
from stallwatch.model.vocabulary import WarningKind

WARNINGS_PER_MINUTE = 120  # for one job; further ones are only counted, except the first of a kind
MAX_RECENT = 500
MAX_OF_ONE_KIND = 3  # that are kept with their job
MAX_JOBS = 4096


class WarningLog:
    """The latest warnings in memory, and all of them in `warnings.jsonl`."""

    def __init__(self, repository: IncidentRepository, notifier: Notifier, clock: Callable[[], float]) -> None:
        self.recent: deque[WarningRecord] = deque(maxlen=MAX_RECENT)
        self.counts: Counter[WarningKind] = Counter()
        self._repository, self._notifier, self._clock = repository, notifier, clock
        self._by_job: dict[str, dict[WarningKind, deque[tuple[float, WarningRecord]]]] = {}  # the latest job is last
        self._minute = 0
        self._in_this_minute: Counter[str] = Counter()

    async def load(self) -> None:
        """Takes over the warnings from before a restart. They are neither counted nor announced again."""
        stored = await self._repository.read_warnings()
        self.recent = deque([*(each for each in stored if each not in self.recent), *self.recent], MAX_RECENT)
        watched = set(self._by_job)
        for record in stored:
            if (job_id := record.job_id or "") not in watched:
                self._keep_with_job(job_id, record, (now() - record.time).total_seconds())

    def add(self, warning: JobWarning, node: str | None = None, evidence: str | None = None) -> None:
        self.counts[warning.kind] += 1
        if (minute := int(self._clock() // 60)) != self._minute:
            self._minute, self._in_this_minute = minute, Counter()
        self._in_this_minute[warning.job_id] += 1
        is_new_kind = warning.kind not in self._by_job.get(warning.job_id, ())
        if self._in_this_minute[warning.job_id] > WARNINGS_PER_MINUTE and not is_new_kind:
            return
        optional: dict[str, Any] = {"node": node, "evidence": evidence, "owner_uid": warning.owner_uid}
        record = WarningRecord(
            time=now(),
            kind=warning.kind,
            job=warning.job or None,
            job_id=warning.job_id or None,
            rank=warning.rank if warning.rank >= 0 else None,
            message=warning.message,
            **{key: value for key, value in optional.items() if value is not None},
        )
        self.recent.append(record)
        self._keep_with_job(warning.job_id, record)
        self._repository.append_warning(json.dumps(record.to_json()).encode() + b"\n")
        self._notifier.notify(lambda listener: listener.on_warning(record))

    def of_job(self, job_id: str, since: float) -> list[WarningRecord]:
        """A job's latest warnings of each kind, oldest first. Those of other jobs or kinds do not push them out."""
        kept = (each for of_kind in self._by_job.get(job_id, {}).values() for each in of_kind)
        return [record for at, record in sorted(kept, key=lambda each: each[0]) if at >= since]

    def _keep_with_job(self, job_id: str, record: WarningRecord, age_s: float = 0.0) -> None:
        kinds = self._by_job[job_id] = self._by_job.pop(job_id, {})
        kinds.setdefault(record.kind, deque(maxlen=MAX_OF_ONE_KIND)).append((self._clock() - age_s, record))
        if len(self._by_job) > MAX_JOBS:
            del self._by_job[next(iter(self._by_job))]
