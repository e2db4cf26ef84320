"""The JSON API, which the commands `status`, `dump` and `incidents` use."""

import asyncio
import json

from aiohttp import web

from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.evidence.dump_fetcher import DumpFetcher, parse_ranks
from stallwatch.coordinator.monitor.driver import JobMonitor
from stallwatch.coordinator.web.views import job_view, job_view_with_ranks
from stallwatch.incidents.files import INCIDENTS
from stallwatch.incidents.record import IncidentRecord


def routes(coordinator: Coordinator, fetcher: DumpFetcher) -> list[web.RouteDef]:
    repository = coordinator.incidents.repository

    async def jobs(request: web.Request) -> web.Response:
        now, monitors = coordinator.now(), list(coordinator.monitors.values())
        if request.query.get("ranks") == "0":
            return web.json_response({"jobs": [job_view(monitor, now) for monitor in monitors]})
        return web.json_response({"jobs": await asyncio.gather(*(job_view_with_ranks(x, now) for x in monitors))})

    async def job(request: web.Request) -> web.Response:
        monitor = _one_job(coordinator, request.match_info["job"])
        return web.json_response(await job_view_with_ranks(monitor, coordinator.now()))

    async def dump(request: web.Request) -> web.Response:
        snapshot = await _one_job(coordinator, request.match_info["job"]).snapshot(request.query.get("force") == "1")
        return web.json_response({**snapshot.record.to_json(), "problem": snapshot.problem, "folder": snapshot.folder})

    async def incidents(request: web.Request) -> web.Response:
        records, folder = list(repository.records.values()), str(repository.store.root.absolute() / INCIDENTS)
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
        return web.json_response({"warnings": [warning.to_json() for warning in coordinator.warnings.recent]})

    return [
        web.get("/api/jobs", jobs),
        web.get("/api/jobs/{job}", job),
        web.post("/api/jobs/{job}/dump", dump),
        web.get("/api/incidents", incidents),
        web.post("/api/incidents/{incident}/fetch", fetch),
        web.get("/api/warnings", warnings),
    ]


def _one_job(coordinator: Coordinator, wanted: str) -> JobMonitor:
    found = coordinator.find(wanted)
    if not found:
        names = ", ".join(sorted({job.name for job in coordinator.monitors})[:20]) or "none"
        raise web.HTTPNotFound(text=f"no live job is called {wanted[:100]!r} (live jobs: {names})")
    if len(found) > 1:
        raise web.HTTPConflict(text=f"several jobs have that name; give an id: {', '.join(x.job.id for x in found)}")
    return found[0]


def _one_incident(coordinator: Coordinator, wanted: str) -> IncidentRecord:
    known = list(coordinator.incidents.repository.records.values())
    found = known[-1:] if wanted == "last" else [each for each in known if wanted.lower() in each.id.lower()]
    if len(found) != 1:
        problem = f"{len(found) or 'no'} incidents match {wanted[:100]!r}; `stallwatch incidents` lists them"
        raise (web.HTTPConflict if found else web.HTTPNotFound)(text=problem)
    return found[0]
