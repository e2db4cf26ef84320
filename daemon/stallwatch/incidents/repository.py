"""The incident records of a running coordinator, and the only code that writes them to the state folder.

Records live in memory, and the disk follows. A change never waits for the disk, so a full or hung disk can lose files
but cannot delay a verdict by more than `BRIEF_S`.

A new incident is written to `pending.json`. Once its evidence is saved, it moves to `incident.json`. A script that sees
that file therefore finds the dumps beside it.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from stallwatch.incidents import files
from stallwatch.incidents.claims import Claims
from stallwatch.incidents.files import Store
from stallwatch.incidents.record import IncidentRecord, Status
from stallwatch.incidents.saved import CannotRead, read_incident
from stallwatch.model.text import printable
from stallwatch.runtime.worker import Worker, WorkerBusy

log = logging.getLogger(__name__)

BRIEF_S = 1.0  # the longest that a slow disk may delay an announcement or an action
MAX_RECORDS = 5000  # in memory
MAX_HISTORY = 100  # records that `stallwatch run` reads, to find the earlier attempts of its job
MAX_RETRIES_AT_ONCE = 64  # so that they leave room in the disk's queue for new records
_RESTARTED = "stallwatch was restarted while it was saving the evidence."

T = TypeVar("T")
Observer = Callable[[IncidentRecord | None, IncidentRecord], None]  # called with a record before and after a change


def read_records(store: Store, file: str = files.DOCUMENT, latest: int = 0) -> list[IncidentRecord]:
    """The record in this file of each incident's folder. One that cannot be read is logged and skipped. It blocks."""
    records = []
    for folder in sorted(store.folders(files.INCIDENTS))[-latest:]:
        try:
            if os.path.exists(folder / file):
                record = read_incident(folder, folder / file).record
                if record.id != folder.name:
                    raise CannotRead(f"{folder / file} has the id of another folder, {record.id[:60]!r}")
                records.append(record)
        except CannotRead as error:
            log.warning("skipping an incident: %s", printable(str(error)))
    return records


class IncidentRepository:
    """Creates, changes and forgets incident records. Use it on the event loop only."""

    def __init__(self, store: Store, disk: Worker) -> None:
        self.store = store
        self.records: dict[str, IncidentRecord] = {}  # oldest first
        self.pending: set[str] = set()  # incidents whose evidence is not saved yet
        self.observers: list[Observer] = []
        self.write_failures = 0
        self._disk, self._claims = disk, Claims(store)
        self._writes: dict[str, Future[str]] = {}  # the latest for each record
        self._reserved: set[str] = set()

    async def load(self) -> list[IncidentRecord]:
        """Reads what earlier coordinators have left, and completes the records that they had only announced."""

        def read() -> tuple[list[IncidentRecord], list[IncidentRecord]]:
            self.store.remove_drafts(files.COORDINATOR_KINDS)
            return read_records(self.store), read_records(self.store, files.PENDING)

        complete, announced = await self._disk.run(read)
        found = {record.id: record for record in complete}
        for record in announced:
            if record.id not in found:
                dumps = len(await self._disk.run(partial(self.store.dump_sizes, record.id)))
                found[record.id] = record.with_changes(dumps=dumps, notes=(*record.notes, _RESTARTED), unfinished=True)
        loaded = {name: record for name, record in sorted(found.items())[-MAX_RECORDS:] if name not in self.records}
        self.records = {**loaded, **self.records}
        for record in announced:
            self._write_soon(record.id)
        await self.flush()
        return list(loaded.values())

    async def load_shared(self) -> tuple[list[IncidentRecord], list[IncidentRecord]]:
        """Reads the latest records of a folder that other processes may be using.

        Returns those whose job has ended, and those whose process was killed first. Only the latter become ours.
        """

        def read() -> tuple[list[IncidentRecord], list[IncidentRecord]]:
            found = read_records(self.store, latest=MAX_HISTORY)
            # A record without a series is from a release that takes no claims.
            unended = (x for x in found if x.series and x.status is Status.OPEN and not x.ended_at)
            return [x for x in found if x.ended_at], [x for x in unended if self._claims.take(x.id)]

        ended, abandoned = await self._disk.run(read)
        self.records = {**{record.id: record for record in abandoned}, **self.records}
        return ended, abandoned

    def set_claimed(self, name: str, is_claimed: bool) -> None:
        """Shows other processes whether we look after the incident. It takes effect after the writes before it."""
        with contextlib.suppress(WorkerBusy):
            self._disk.submit(partial(self._claims.take if is_claimed else self._claims.release, name))

    def release_claims(self) -> None:
        with contextlib.suppress(WorkerBusy):
            self._disk.submit(self._claims.release_all)

    async def reserve(self, kind: str) -> str:
        """A new id. Its folder is created at once, so that no other process that shares the disk can take it too."""
        on_disk: list[str] = []
        with contextlib.suppress(WorkerBusy):
            on_disk = await self._briefly(self._disk.submit(self.store.ids)) or []
        while True:
            name = files.new_id(files.time_for_next_id(time.time(), [*on_disk, *self.records, *self._reserved]))
            if name in self.records or name in self._reserved:
                continue
            self._reserved.add(name)
            try:
                await self._briefly(self._disk.submit(partial(self.store.create_folder, kind, name)))
            except FileExistsError:
                continue
            except OSError as error:
                self.note_write_failure(error)
            finally:
                self._reserved.discard(name)
            return name

    def create(self, record: IncidentRecord) -> None:
        self.pending.add(record.id)
        self.set_claimed(record.id, True)
        self.update(record)

    def update(self, record: IncidentRecord) -> None:
        """Replaces the record that has the same id. Read it and replace it without an `await` in between."""
        before, self.records[record.id] = self.records.get(record.id), record
        self._write_soon(record.id)
        if record.ended_at or record.resolved_at:
            self.set_claimed(record.id, False)
        for observer in self.observers:
            observer(before, record)

    def complete(self, record: IncidentRecord) -> None:
        """As `update`, once the incident's evidence is saved."""
        self.pending.discard(record.id)
        self.update(record)

    def forget(self, names: list[str]) -> None:
        """Drops records from memory. Their folders are not touched."""
        for name in names:
            self.records.pop(name, None)
            if write := self._writes.pop(name, None):
                write.cancel()

    async def written(self, name: str) -> str:
        """Waits briefly until a record is on the disk. Returns what went wrong, if that is known."""
        write = self._writes.get(name)
        return (write and await self._briefly(write)) or ""

    def retry_failed_writes(self) -> None:
        """Writes again the records that the disk has refused. They take turns if there are many."""
        retries = 0
        for name, write in list(self._writes.items()):
            if write.done() and retries < MAX_RETRIES_AT_ONCE and self._writes.pop(name).result():
                retries += 1
                self._write_soon(name, is_retry=True)

    def append_warning(self, line: bytes) -> None:
        self._submit(partial(self.store.append_warning, line))

    async def flush(self) -> None:
        """Waits briefly for all writes that are queued, and gives those that have failed another try."""
        self.retry_failed_writes()
        with contextlib.suppress(WorkerBusy):
            await self._briefly(self._disk.submit(lambda: ""))

    def note_write_failure(self, error: Exception, is_retry: bool = False) -> str:
        """Returns the failure's cause in words. Unless it is a retry's, counts it, and logs ever fewer of them."""
        self.write_failures += not is_retry
        if isinstance(error, WorkerBusy):
            problem = "the disk does not answer"
        else:
            problem = printable(getattr(error, "strerror", None) or repr(error), 200)
        if not is_retry and self.write_failures.bit_count() == 1:
            log.warning("cannot write to %s: %s", self.store.root, problem)
        return problem

    def _write_soon(self, name: str, is_retry: bool = False) -> None:
        """Only the latest version of a record waits for the disk, so a hung disk costs no memory."""
        if record := self.records.get(name):
            if earlier := self._writes.get(name):
                earlier.cancel()
            write = self.store.write_pending if name in self.pending else self.store.write_incident
            self._writes[name] = self._submit(partial(write, record), is_retry)

    def _submit(self, write: Callable[[], None], is_retry: bool = False) -> "Future[str]":
        def attempt() -> str:
            try:
                write()
            except Exception as error:
                return self.note_write_failure(error, is_retry)
            return ""

        try:
            return self._disk.submit(attempt)
        except WorkerBusy as error:
            refused: Future[str] = Future()
            refused.set_result(self.note_write_failure(error, is_retry))
            return refused

    async def _briefly(self, write: "Future[T]") -> T | None:
        """The write's result, or None if it takes too long. The write goes on in any case."""
        if not write.done() and self._disk.blocked_s < BRIEF_S:
            done = asyncio.wrap_future(write)
            done.add_done_callback(lambda done: done.cancelled() or done.exception())  # so that asyncio logs none
            await asyncio.wait([done], timeout=BRIEF_S)
        return write.result() if write.done() and not write.cancelled() else None
