"""Answers queries about live jobs, whether they came over HTTP or were passed on by an agent."""

import asyncio
import json
import logging
from collections.abc import Callable
from http import HTTPStatus

from stallwatch.coordinator.core import Coordinator, find_job
from stallwatch.coordinator.evidence.dump_fetcher import parse_ranks
from stallwatch.coordinator.jobs.attempt import JobAttempt
from stallwatch.coordinator.monitor.driver import JobMonitor
from stallwatch.coordinator.web.profiles import take_profile
from stallwatch.coordinator.web.stacks import stacks_view
from stallwatch.coordinator.web.views import job_view, job_view_with_ranks
from stallwatch.model.incident import Document
from stallwatch.model.queries import Query, QueryReply, Subject
from stallwatch.model.text import printable
from stallwatch.wire.callers import log_dump

log = logging.getLogger(__name__)


class _Refused(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        self.reply = QueryReply.refusal(status, message)


async def answer(
    coordinator: Coordinator, query: Query, node: str = "", within: Callable[[JobAttempt], bool] | None = None
) -> QueryReply:
    """`node` is that of the agent that has passed the query on. `within` narrows what "sees all" covers."""

    def is_visible(monitor: JobMonitor) -> bool:
        caller, job = query.caller, monitor.job
        return caller.owns(job.owner_uid) or (caller.sees_all and (within is None or within(job)))

    try:
        document = await _document(coordinator, query, node, is_visible)
    except _Refused as refused:
        return refused.reply
    return QueryReply(HTTPStatus.OK, json.dumps(document).encode())


async def _document(
    coordinator: Coordinator, query: Query, node: str, is_visible: Callable[[JobMonitor], bool]
) -> Document:
    now, warnings = coordinator.now(), coordinator.warnings
    monitors = list(filter(is_visible, coordinator.monitors.values()))
    match query.subject:
        case Subject.JOBS:
            return {"jobs": [job_view(x, warnings, now) for x in monitors], "coordinator": coordinator.id}
        case Subject.JOBS_WITH_RANKS:
            jobs = await asyncio.gather(*(job_view_with_ranks(x, warnings, now) for x in monitors))
            return {"jobs": jobs, "coordinator": coordinator.id}
        case Subject.UNKNOWN:
            raise _Refused(HTTPStatus.NOT_IMPLEMENTED, "the coordinator is older than this agent; upgrade it")
    monitor = _one_job(list(filter(is_visible, coordinator.current())), query)
    job = monitor.job
    if query.subject is Subject.STACK:
        try:
            ranks = parse_ranks(query.ranks, job.world_size)
        except ValueError as error:
            raise _Refused(HTTPStatus.BAD_REQUEST, str(error)) from None
        return await stacks_view(job, ranks, now)
    if query.subject is Subject.PROFILE:
        if (profile := await take_profile(coordinator, monitor, query.seconds)) is None:
            why = "no rank sent a profile. They may be frozen (try `stallwatch stack`), or run an older stallwatch."
            raise _Refused(HTTPStatus.CONFLICT, why)
        return profile
    if query.subject is Subject.DUMP:
        log_dump(log, query, f"{printable(job.name)} ({printable(job.id)})", node)
        snapshot = await monitor.snapshot(query.force)
        return {**snapshot.record.to_json(), "problem": snapshot.problem, "folder": snapshot.folder}
    return await job_view_with_ranks(monitor, warnings, now)


def _one_job(visible: list[JobMonitor], query: Query) -> JobMonitor:
    """To a user, the jobs of others do not exist: they are not named, and make no name ambiguous."""
    found = find_job(visible, query.job)
    if not found:
        names = ", ".join(sorted({printable(x.job.name) for x in visible})[:20]) or "none"
        listed = "live jobs" if query.caller.sees_all else "your live jobs"
        raise _Refused(HTTPStatus.NOT_FOUND, f"no live job is called {query.job[:100]!r} ({listed}: {names})")
    if len(found) > 1:
        ids = ", ".join(printable(x.job.id) for x in found)
        raise _Refused(HTTPStatus.CONFLICT, f"several jobs have that name; give an id: {ids}")
    return found[0]
