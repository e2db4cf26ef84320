"""The JSON routes behind `status`, `dump` and `incidents`."""

from aiohttp import web

from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.evidence.dump_fetcher import DumpFetcher, parse_ranks
from stallwatch.coordinator.monitor.driver import JobMonitor
from stallwatch.coordinator.web.views import job_view
from stallwatch.incidents.files import INCIDENTS
from stallwatch.model.incident import Document


def one_job(coordinator: Coordinator, wanted: str) -> JobMonitor:
    found = coordinator.find(wanted)
    if not found:
        names = ", ".join(sorted({job.name for job in coordinator.watches})[:20]) or "none"
        raise web.HTTPNotFound(text=f"no live job is called {wanted[:100]!r} (live jobs: {names})")
    if len(found) > 1:
        raise web.HTTPConflict(text=f"several jobs have that name; give an id: {', '.join(x.job.id for x in found)}")
    return found[0]


def one_incident(coordinator: Coordinator, wanted: str) -> Document:
    known = list(coordinator.incidents.documents.values())
    found = known[-1:] if wanted == "last" else [each for each in known if wanted.lower() in each["id"].lower()]
    if len(found) != 1:
        problem = f"{len(found) or 'no'} incidents match {wanted[:100]!r}; `stallwatch incidents` lists them"
        raise (web.HTTPConflict if found else web.HTTPNotFound)(text=problem)
    return found[0]


def routes(coordinator: Coordinator, fetcher: DumpFetcher) -> list[web.RouteDef]:
    async def jobs(request: web.Request) -> web.Response:
        now, with_ranks = coordinator.now(), request.query.get("ranks") != "0"
        return web.json_response({"jobs": [job_view(x, now, with_ranks) for x in coordinator.watches.values()]})

    async def job(request: web.Request) -> web.Response:
        return web.json_response(job_view(one_job(coordinator, request.match_info["job"]), coordinator.now(), True))

    async def dump(request: web.Request) -> web.Response:
        watch = one_job(coordinator, request.match_info["job"])
        folder, document = await watch.snapshot(force=request.query.get("force") == "1")
        return web.json_response({**document, "folder": folder})

    async def incidents(request: web.Request) -> web.Response:
        folder = str(coordinator.incidents.store.root.absolute() / INCIDENTS)
        return web.json_response({"incidents": list(coordinator.incidents.documents.values()), "folder": folder})

    async def fetch(request: web.Request) -> web.Response:
        document = one_incident(coordinator, request.match_info["incident"])
        try:
            ranks = parse_ranks(request.query.get("ranks", ""), document["world_size"])
        except ValueError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        return web.json_response(await fetcher.fetch(document, ranks))

    async def warnings(request: web.Request) -> web.Response:
        return web.json_response({"warnings": list(coordinator.incidents.recent_warnings)})

    return [
        web.get("/api/jobs", jobs),
        web.get("/api/jobs/{job}", job),
        web.post("/api/jobs/{job}/dump", dump),
        web.get("/api/incidents", incidents),
        web.post("/api/incidents/{incident}/fetch", fetch),
        web.get("/api/warnings", warnings),
    ]
