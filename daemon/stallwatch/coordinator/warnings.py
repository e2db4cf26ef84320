"""Counts, stores and announces the warnings of all jobs and nodes."""

import json
from collections import Counter, deque
from collections.abc import Callable

from stallwatch.coordinator.notify.listener import Notifier
from stallwatch.incidents.record import WarningRecord, now
from stallwatch.incidents.repository import IncidentRepository
from stallwatch.model.incident import JobWarning
from stallwatch.model.vocabulary import WarningKind

WARNINGS_PER_MINUTE = 120  # for one job; further ones are only counted
MAX_RECENT = 500


class WarningLog:
    """The latest warnings in memory, and all of them in `warnings.jsonl`."""

    def __init__(self, repository: IncidentRepository, notifier: Notifier, clock: Callable[[], float]) -> None:
        self.recent: deque[WarningRecord] = deque(maxlen=MAX_RECENT)
        self.counts: Counter[WarningKind] = Counter()
        self._repository, self._notifier, self._clock = repository, notifier, clock
        self._minute = 0
        self._in_this_minute: Counter[str] = Counter()

    def add(self, warning: JobWarning, node: str | None = None, evidence: str | None = None) -> None:
        self.counts[warning.kind] += 1
        if (minute := int(self._clock() // 60)) != self._minute:
            self._minute, self._in_this_minute = minute, Counter()
        self._in_this_minute[warning.job_id] += 1
        if self._in_this_minute[warning.job_id] > WARNINGS_PER_MINUTE:
            return
        record = WarningRecord(
            time=now(),
            kind=warning.kind,
            job=warning.job or None,
            job_id=warning.job_id or None,
            rank=warning.rank if warning.rank >= 0 else None,
            message=warning.message,
            **{key: value for key, value in {"node": node, "evidence": evidence}.items() if value is not None},
        )
        self.recent.append(record)
        self._repository.append_warning(json.dumps(record.to_json()).encode() + b"\n")
        self._notifier.notify(lambda listener: listener.on_warning(record))
