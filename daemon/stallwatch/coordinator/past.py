"""All that the state folder says about the past, for the pages and the API.

Other processes, such as `stallwatch run`, may write to the same folder, so it is read again when somebody asks. This
coordinator's own changes show at once, even while the disk hangs.
"""

import asyncio
import contextlib
import json
import logging
import time
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from stallwatch.incidents import files
from stallwatch.incidents.index import Index
from stallwatch.incidents.logs import AttemptRecord, read_log
from stallwatch.incidents.record import IncidentRecord, Part, WarningRecord
from stallwatch.incidents.repository import IncidentRepository
from stallwatch.incidents.rows import Row, in_order, row_of
from stallwatch.incidents.saved import CannotRead
from stallwatch.model.text import printable
from stallwatch.runtime.worker import Worker

log = logging.getLogger(__name__)

WAIT_S = 2.0  # after this long, a request gets what was read before
QUICK_S, MAX_REST_S = 0.1, 5.0  # a folder that is slower than the first to read is read only a tenth of the time
MAX_OWN_ATTEMPTS = 1000


class Stored(NamedTuple):
    """What was last read from the disk, each oldest first."""

    incidents: Sequence[Row] = ()
    snapshots: Sequence[Row] = ()
    attempts: Sequence[AttemptRecord] = ()
    warnings: Sequence[WarningRecord] = ()


class Past:
    """Call `refresh` before reading it. Use it on the event loop, except for `incidents`."""

    def __init__(self, repository: IncidentRepository, disk: Worker) -> None:
        self.stored = Stored()
        self.problem = "the state folder is still being read"  # why `stored` is not whole, if it is not
        self.owns_folder = False  # otherwise a job without incidents must not create it
        self._repository, self._disk, self._root = repository, disk, repository.store.root
        self._indexes = Index(self._root), Index(self._root, files.SNAPSHOTS)
        self._changed: dict[str, Row] = {}
        self._own_attempts: deque[AttemptRecord] = deque(maxlen=MAX_OWN_ATTEMPTS)
        self._reading: asyncio.Task[None] | None = None
        self._rest_until = 0.0
        repository.observers.append(self._on_change)

    @property
    def is_rested(self) -> bool:
        """Whether the next `refresh` reads the disk again."""
        return (self._reading is None or self._reading.done()) and time.monotonic() >= self._rest_until

    async def refresh(self, first_wait_s: float = WAIT_S) -> None:
        """`first_wait_s` applies until the folder has been read once, which is slow if it has no index."""
        if self.is_rested:
            self._reading = asyncio.create_task(self._read())
        wait_s = (first_wait_s if self.problem else WAIT_S) - self._disk.blocked_s
        if self._reading and wait_s > 0:
            await asyncio.wait([self._reading], timeout=wait_s)

    def incidents(self) -> list[Row]:
        """Oldest first, with those that were pruned. It may be called on any thread."""
        changed = self._changed.copy()
        stored = self.stored.incidents
        if self.problem and not stored:  # the latest records are in memory long before an index is built
            stored = list(map(row_of, list(self._repository.records.values())))
        rows = [changed.pop(row.id, row) for row in stored]
        return sorted([*rows, *changed.values()], key=in_order) if changed else rows

    def attempts(self) -> list[AttemptRecord]:
        """Those that have ended, oldest first."""
        distinct = {(x.job_id, x.started_at): x for x in (*self.stored.attempts, *self._own_attempts)}
        return sorted(distinct.values(), key=lambda attempt: attempt.started_at)

    def add_attempt(self, attempt: AttemptRecord) -> None:
        self._own_attempts.append(attempt)
        self._repository.append_attempt(json.dumps(attempt.to_json()).encode() + b"\n", not self.owns_folder)

    def _on_change(self, before: IncidentRecord | None, record: IncidentRecord) -> None:
        self._changed[record.id] = row_of(record)
        if len(self._changed) > 2 * len(self._repository.records):
            self._forget(self._changed.keys() - self._repository.records.keys())

    def _forget(self, names: set[str]) -> None:
        for name in names:
            self._changed.pop(name, None)

    async def _read(self) -> None:
        started_at, forgotten = time.monotonic(), self._changed.keys() - self._repository.records.keys()
        try:
            self.stored, self.problem = await self._disk.run(self._read_folder), ""
            self._forget(forgotten)
        except (CannotRead, OSError) as error:
            if (problem := printable(str(error))) != self.problem:
                log.warning("%s", problem)
            self.problem = problem
        if (took_s := time.monotonic() - started_at) > QUICK_S:
            self._rest_until = time.monotonic() + min(9 * took_s, MAX_REST_S)

    def _read_folder(self) -> Stored:
        incidents, snapshots = (index.refresh().rows for index in self._indexes)
        attempts = _read_if_changed(self._root / files.ATTEMPTS, AttemptRecord)
        return Stored(incidents, snapshots, attempts, _read_if_changed(self._root / files.WARNINGS, WarningRecord))


def _read_if_changed(path: Path, kind: type[Part]) -> Sequence[Any]:
    with contextlib.suppress(OSError):
        info = path.stat()
        return _read_version(path, kind, (info.st_size, info.st_ctime_ns))
    return ()


@lru_cache(maxsize=4)
def _read_version(path: Path, kind: type[Part], stamp: object) -> Sequence[Any]:
    return read_log(path, kind)
