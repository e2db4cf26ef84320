"""What the caller of the present HTTP request may see. Handlers read the coordinator's lists only through this."""

import asyncio
import time
from collections.abc import Iterable
from functools import partial

from aiohttp import web

from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.monitor.driver import JobMonitor
from stallwatch.incidents import files
from stallwatch.incidents.filters import BadFilter, Filter
from stallwatch.incidents.logs import AttemptRecord
from stallwatch.incidents.record import IncidentRecord, WarningRecord
from stallwatch.incidents.rows import Row
from stallwatch.incidents.saved import CannotRead, read_incident, record_file
from stallwatch.runtime.worker import Worker, WorkerBusy
from stallwatch.wire.callers import CALLER

READ_S = 5.0
DISK_HANGS = "the disk with the state folder does not answer"


def visible_jobs(coordinator: Coordinator) -> list[JobMonitor]:
    """The latest attempt of each job."""
    caller = CALLER.get()
    return [monitor for monitor in coordinator.current() if caller.may_see(monitor.job.owner_uid)]


async def visible_incidents(coordinator: Coordinator, wanted: Filter) -> list[Row]:
    """Oldest first, with those that were pruned. Refresh `coordinator.past` first."""
    return await asyncio.to_thread(lambda: _selected(coordinator.past.incidents(), wanted))


def visible_snapshots(coordinator: Coordinator, wanted: Filter) -> list[Row]:
    """Oldest first."""
    return _selected(coordinator.past.stored.snapshots, wanted)


def visible_attempts(coordinator: Coordinator) -> list[AttemptRecord]:
    """Those that have ended, oldest first."""
    caller = CALLER.get()
    return [attempt for attempt in coordinator.past.attempts() if caller.may_see(attempt.owner_uid)]


def visible_warnings(coordinator: Coordinator) -> list[WarningRecord]:
    """This coordinator's latest, and those that other processes have stored. Oldest first."""
    caller, every = CALLER.get(), (*coordinator.past.stored.warnings, *coordinator.warnings.recent)
    distinct = {(x.time, x.job_id, x.node, x.rank, x.message): x for x in every if caller.may_see(x.owner_uid)}
    return sorted(distinct.values(), key=lambda warning: warning.time)


async def visible_record(coordinator: Coordinator, disk: Worker, kind: str, name: str) -> IncidentRecord | None:
    """The incident or the snapshot with this id, if it is kept."""
    repository = coordinator.incidents.repository
    record = repository.records.get(name) if kind == files.INCIDENTS else None
    if record is None and files.ID.fullmatch(name):
        try:
            record = await disk.run(partial(stored_record, repository.store, kind, name), READ_S)
        except WorkerBusy:
            raise web.HTTPServiceUnavailable(text=DISK_HANGS) from None
    return record if record and CALLER.get().may_see(record.owner_uid) else None


def stored_record(store: files.Store, kind: str, name: str) -> IncidentRecord | None:
    """Whoever may see it. It blocks."""
    folder = store.folder(kind, name)
    try:
        record = read_incident(folder, file).record if (file := record_file(folder)) else None
    except CannotRead:
        return None
    return record if record and record.id == name else None


def filter_in(request: web.Request) -> Filter:
    try:
        return Filter.parse(request.query)
    except BadFilter as error:
        raise web.HTTPBadRequest(text=str(error)) from None


def _selected(rows: Iterable[Row], wanted: Filter) -> list[Row]:
    caller = CALLER.get()
    return wanted.apply(rows if caller.sees_all else (x for x in rows if caller.owns(x.owner_uid)), time.time())
