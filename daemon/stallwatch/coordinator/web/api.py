"""The JSON API, which the commands `status`, `stack`, `profile`, `dump`, `incidents` and `summary` use."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.evidence.dump_fetcher import DumpFetcher, parse_ranks
from stallwatch.coordinator.warnings import MAX_RECENT
from stallwatch.coordinator.web import queries
from stallwatch.coordinator.web.visible import (
    filter_in,
    stored_record,
    visible_incidents,
    visible_record,
    visible_snapshots,
    visible_warnings,
)
from stallwatch.incidents.files import INCIDENTS, SNAPSHOTS
from stallwatch.incidents.filters import BadFilter, Filter
from stallwatch.incidents.record import IncidentRecord, Status
from stallwatch.incidents.repository import MAX_RECORDS
from stallwatch.incidents.rows import Row
from stallwatch.incidents.saved import matching
from stallwatch.incidents.sums import parse_by, summarise
from stallwatch.model.queries import Query, QueryReply, Subject
from stallwatch.model.steps import parse_profile_length
from stallwatch.runtime.worker import Worker, WorkerBusy
from stallwatch.wire.callers import CALLER
from stallwatch.wire.codec import MAX_TEXT

FIRST_READ_S = 15.0  # less than a command waits for its answer


def job_routes(answer: Callable[[Query], Awaitable[QueryReply]]) -> list[web.RouteDef]:
    """The routes about live jobs. An agent serves them too, and has its coordinator answer."""

    async def serve(subject: Subject, request: web.Request) -> web.Response:
        job, ranks = request.match_info.get("job", ""), request.query.get("ranks", "")
        if len(ranks) > MAX_TEXT:
            raise web.HTTPBadRequest(text=f"the list of ranks is longer than {MAX_TEXT:,} characters")
        try:
            seconds = parse_profile_length(request.query["seconds"]) if "seconds" in request.query else 0.0
        except ValueError as error:
            raise web.HTTPBadRequest(text=f"seconds: {error}") from None
        reply = await answer(
            Query(subject, CALLER.get(), job, ranks, request.query.get("force") == "1", seconds=seconds)
        )
        kind = "application/json" if reply.status == 200 else "text/plain"
        return web.Response(status=reply.status, body=reply.body, content_type=kind, charset="utf-8")

    async def jobs(request: web.Request) -> web.Response:
        return await serve(Subject.JOBS if request.query.get("ranks") == "0" else Subject.JOBS_WITH_RANKS, request)

    return [
        web.get("/api/jobs", jobs),
        web.get("/api/jobs/{job}", partial(serve, Subject.JOB)),
        # A POST, because it makes the ranks do something, which a web page must not be able to ask for.
        web.post("/api/jobs/{job}/stack", partial(serve, Subject.STACK)),
        web.post("/api/jobs/{job}/profile", partial(serve, Subject.PROFILE)),
        web.post("/api/jobs/{job}/dump", partial(serve, Subject.DUMP)),
    ]


def routes(coordinator: Coordinator, fetcher: DumpFetcher, disk: Worker) -> list[web.RouteDef]:
    repository, past = coordinator.incidents.repository, coordinator.past
    folder = str(repository.store.root.absolute() / INCIDENTS)

    async def kept_incidents(wanted: Filter) -> list[Row]:
        await past.refresh(FIRST_READ_S)
        return [row for row in await visible_incidents(coordinator, wanted) if not row.is_pruned]

    async def incidents(request: web.Request) -> web.Response:
        rows, limit = await kept_incidents(filter_in(request)), request.query.get("limit", str(MAX_RECORDS))
        if not (len(limit) < 10 and limit.isdecimal() and 0 < int(limit) <= MAX_RECORDS):
            raise web.HTTPBadRequest(text=f"limit should be a number from 1 to {MAX_RECORDS}")
        records = {row.id: repository.records.get(row.id) for row in rows[-int(limit) :]}

        def read_the_rest() -> dict[str, IncidentRecord | None]:
            return {name: x or stored_record(repository.store, INCIDENTS, name) for name, x in records.items()}

        if not all(records.values()):
            with contextlib.suppress(WorkerBusy):
                records = await disk.run(read_the_rest, FIRST_READ_S)
        # Thousands of records take too long for the event loop.
        listed = await asyncio.to_thread(lambda: ", ".join([json.dumps(x.to_json()) for x in records.values() if x]))
        return web.json_response(
            text=f'{{"incidents": [{listed}], "total": {len(rows)}, "folder": {json.dumps(folder)}}}'
        )

    async def one_incident(request: web.Request) -> web.Response:
        record = await find(request.match_info["incident"], or_snapshot=True)
        kind = SNAPSHOTS if record.status is Status.SNAPSHOT else INCIDENTS
        reply = {"incidents": [record.to_json()], "folder": str(repository.store.root.absolute() / kind)}
        return web.json_response(reply)

    async def summary(request: web.Request) -> web.Response:
        try:
            wanted, by = filter_in(request), parse_by(request.query.get("by"))
        except BadFilter as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        await past.refresh(FIRST_READ_S)
        if past.problem:
            raise web.HTTPServiceUnavailable(text=past.problem)
        rows = await visible_incidents(coordinator, wanted)
        text = await asyncio.to_thread(lambda: json.dumps({"summary": summarise(rows, by), "folder": folder}))
        return web.json_response(text=text)

    async def fetch(request: web.Request) -> web.Response:
        record = await find(request.match_info["incident"])
        try:
            ranks = parse_ranks(request.query.get("ranks", ""), record.world_size)
        except ValueError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        return web.json_response(await fetcher.fetch(record, ranks))

    async def warnings(request: web.Request) -> web.Response:
        await past.refresh()
        job = request.query.get("job")
        latest = [each for each in visible_warnings(coordinator) if not job or job in (each.job, each.job_id)]
        return web.json_response({"warnings": [warning.to_json() for warning in latest[-MAX_RECENT:]]})

    async def find(wanted: str, or_snapshot: bool = False) -> IncidentRecord:
        kind, found = INCIDENTS, matching(await kept_incidents(Filter()), wanted)
        if or_snapshot and not found and wanted != "last":
            kind, found = SNAPSHOTS, matching(visible_snapshots(coordinator, Filter()), wanted)
        if len(found) == 1 and (record := await visible_record(coordinator, disk, kind, found[0].id)):
            return record
        many = len(found) > 1
        problem = f"{len(found) if many else 'no'} incidents match {wanted[:100]!r}; `stallwatch incidents` lists them"
        raise (web.HTTPConflict if many else web.HTTPNotFound)(text=problem)

    return [
        *job_routes(partial(queries.answer, coordinator)),
        web.get("/api/incidents", incidents),
        web.get("/api/incidents/{incident}", one_incident),
        web.post("/api/incidents/{incident}/fetch", fetch),
        web.get("/api/summary", summary),
        web.get("/api/warnings", warnings),
    ]
