"""The JSON API, which the commands `status`, `stack`, `profile`, `dump` and `incidents` use."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.evidence.dump_fetcher import DumpFetcher, parse_ranks
from stallwatch.coordinator.web import queries
from stallwatch.coordinator.web.visible import visible_incidents, visible_warnings
from stallwatch.incidents.files import INCIDENTS
from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.queries import Query, QueryReply, Subject
from stallwatch.model.steps import parse_profile_length
from stallwatch.wire.callers import CALLER
from stallwatch.wire.codec import MAX_TEXT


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


def routes(coordinator: Coordinator, fetcher: DumpFetcher) -> list[web.RouteDef]:
    repository = coordinator.incidents.repository

    async def incidents(request: web.Request) -> web.Response:
        records, folder = visible_incidents(coordinator), str(repository.store.root.absolute() / INCIDENTS)
        # Thousands of records take too long for the event loop.
        listed = await asyncio.to_thread(lambda: ", ".join([json.dumps(record.to_json()) for record in records]))
        return web.json_response(text=f'{{"incidents": [{listed}], "folder": {json.dumps(folder)}}}')

    async def fetch(request: web.Request) -> web.Response:
        record = _one_incident(coordinator, request.match_info["incident"])
        try:
            ranks = parse_ranks(request.query.get("ranks", ""), record.world_size)
        except ValueError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        return web.json_response(await fetcher.fetch(record, ranks))

    async def warnings(request: web.Request) -> web.Response:
        return web.json_response({"warnings": [warning.to_json() for warning in visible_warnings(coordinator)]})

    return [
        *job_routes(partial(queries.answer, coordinator)),
        web.get("/api/incidents", incidents),
        web.post("/api/incidents/{incident}/fetch", fetch),
        web.get("/api/warnings", warnings),
    ]


def _one_incident(coordinator: Coordinator, wanted: str) -> IncidentRecord:
    known = visible_incidents(coordinator)
    found = known[-1:] if wanted == "last" else [each for each in known if wanted.lower() in each.id.lower()]
    if len(found) != 1:
        problem = f"{len(found) or 'no'} incidents match {wanted[:100]!r}; `stallwatch incidents` lists them"
        raise (web.HTTPConflict if found else web.HTTPNotFound)(text=problem)
    return found[0]
