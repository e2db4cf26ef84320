"""The web pages. They run no script, and their links are relative, so they work behind a proxy's prefix."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import Any

from aiohttp import web
from jinja2 import Environment, PackageLoader

from stallwatch.coordinator.core import Coordinator, find_job
from stallwatch.coordinator.recovery.node_health import blamed_nodes
from stallwatch.coordinator.web.views import job_view, job_view_with_ranks
from stallwatch.coordinator.web.visible import may_see_incident, visible_incidents, visible_jobs, visible_warnings
from stallwatch.incidents.files import ID, INCIDENTS, REPORT
from stallwatch.model.incident import timestamp
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import duration, printable, step_time
from stallwatch.runtime.worker import Worker, WorkerBusy
from stallwatch.wire.callers import CALLER

ROWS = 200
READ_S = 5.0
_ORDINARY = ("waiting", "running")
_URGENCY = {"incident": 0, "suspect": 1}


class Pages:
    """The handlers of the pages: jobs, one job, incidents, one incident, its report, and nodes."""

    def __init__(self, coordinator: Coordinator, disk: Worker) -> None:
        self._coordinator, self._repository, self._disk = coordinator, coordinator.incidents.repository, disk

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._jobs),
            web.get("/jobs/{job}", self._job),
            web.get("/incidents", self._incident_list),
            web.get("/incidents/{incident}", self._incident),
            web.get("/incidents/{incident}/report", self._report),
            web.get("/nodes", self._nodes),
        ]

    async def _jobs(self, request: web.Request) -> web.Response:
        coordinator, now = self._coordinator, self._coordinator.now()
        jobs = [job_view(monitor, coordinator.warnings, now) for monitor in visible_jobs(coordinator)]
        jobs.sort(key=lambda job: (_URGENCY.get(job["state"], 2), job["name"], job["id"]))
        warnings = visible_warnings(coordinator)[::-1][:10]
        return _render(request, "jobs", jobs, agents=len(coordinator.agents), warnings=warnings)

    async def _job(self, request: web.Request) -> web.Response:
        coordinator, wanted = self._coordinator, request.match_info["job"]
        found = find_job(visible_jobs(coordinator), wanted)
        past = [each for each in reversed(visible_incidents(coordinator)) if each.job_id == wanted][:20]
        if len(found) != 1:
            return _render(request, "gone", status=404, what="No live job has this id.", incidents=past)
        incident = found[0].incident
        job = await job_view_with_ranks(found[0], coordinator.warnings, coordinator.now())
        states: dict[str, list[int]] = defaultdict(list)
        for rank in job["ranks"]:
            states[rank["state"]].append(rank["rank"])
        if job["unwatched_ranks"]:
            states["unwatched"] += set(range(job["world_size"])) - {rank["rank"] for rank in job["ranks"]}
        culprits = set(incident.culprit_ranks if incident else ())
        ranks = job["ranks"]
        if len(ranks) > ROWS:
            ranks.sort(key=lambda x: (x["rank"] not in culprits, x["state"] in _ORDINARY, len(states[x["state"]])))
        warnings = job["warnings"][::-1]
        return _render(
            request, "job", ranks, job=job, states=states, culprits=culprits, incidents=past, warnings=warnings
        )

    async def _incident_list(self, request: web.Request) -> web.Response:
        return _render(request, "incidents", visible_incidents(self._coordinator)[::-1])

    async def _incident(self, request: web.Request) -> web.Response:
        name = request.match_info["incident"]
        if (record := self._repository.records.get(name)) is None or not may_see_incident(self._coordinator, name):
            return _render(
                request, "gone", status=404, what="There is no such incident, or it was deleted to make room."
            )
        folder = self._repository.store.folder(INCIDENTS, name).absolute()
        try:
            has_report = await self._disk.run((folder / REPORT).is_file, READ_S)
        except OSError:
            has_report = False
        return _render(request, "incident", incident=record, folder=str(folder), has_report=has_report)

    async def _report(self, request: web.Request) -> web.Response:
        name = request.match_info["incident"]
        try:
            if ID.fullmatch(name) and may_see_incident(self._coordinator, name):
                page = await self._disk.run(
                    (self._repository.store.folder(INCIDENTS, name) / REPORT).read_bytes, READ_S
                )
                return web.Response(body=page, content_type="text/html", charset="utf-8")
        except WorkerBusy:
            raise web.HTTPServiceUnavailable(text="the disk with the state folder does not answer") from None
        except OSError:
            pass
        return _render(request, "gone", status=404, what="This incident has no report.")

    async def _nodes(self, request: web.Request) -> web.Response:
        connected = {agent.name for agent in self._coordinator.agents}
        nodes = self._coordinator.nodes
        unfit = {node: nodes.by_node[node].summary for node in sorted(nodes.unfit())}
        blamed = await asyncio.to_thread(blamed_nodes, visible_incidents(self._coordinator))
        return _render(request, "nodes", blamed, connected=connected, unfit=unfit)


def _render(
    request: web.Request, name: str, rows: Sequence[Any] = (), status: int = 200, **values: Any
) -> web.Response:
    pages, asked = max(1, -(-len(rows) // ROWS)), request.query.get("page", "")[:9]
    page = min(max(int(asked), 1), pages) if asked.isdecimal() else 1
    text = (
        _environment()
        .get_template(f"{name}.html.j2")
        .render(
            root="../" * (request.rel_url.raw_path.count("/") - 1) or "./",
            rows=rows[(page - 1) * ROWS : page * ROWS],
            caller=CALLER.get(),
            page=page,
            pages=pages,
            is_live=request.query.get("live") != "0",
            **values,
        )
    )
    return web.Response(text=text, status=status, content_type="text/html")


def _as_text(value: object) -> object:
    if value is None:
        return ""
    if isinstance(value, datetime):
        return timestamp(value.timestamp())
    return value if hasattr(value, "__html__") else printable(str(value))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("stallwatch.coordinator.web"),
        autoescape=True,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(duration=duration, step_time=step_time, number="{:,}".format, name_ranks=name_ranks)
    return environment
