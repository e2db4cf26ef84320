"""The pages about all jobs: the front page, the sums, the nodes and the warnings."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from aiohttp import web

from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.web.rendering import render
from stallwatch.coordinator.web.views import job_view
from stallwatch.coordinator.web.visible import (
    filter_in,
    visible_incidents,
    visible_jobs,
    visible_snapshots,
    visible_warnings,
)
from stallwatch.incidents.filters import BadFilter, Filter
from stallwatch.incidents.rows import Row
from stallwatch.incidents.state import IncidentState
from stallwatch.incidents.sums import By, parse_by, summarise, total
from stallwatch.model.incident import Document

DAY_S, DAYS = 86400, 7
WEEK = Filter(since=f"{DAYS}d")
WORST, LATEST = 5, 10  # rows of the short lists
_URGENCY = {"incident": 0, "suspect": 1}
_NODE_ORDERS: dict[str, Callable[[Document], Any]] = {
    "incidents": lambda node: node["against_node"],
    "jobs": lambda node: node["against_node_jobs"],
    "lost": lambda node: node["lost_gpu_s"],
    "latest": lambda node: node["last_seen"],
}


class Pages:
    """The handlers of those pages."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._past = coordinator, coordinator.past

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._front),
            web.get("/summary", self._summary),
            web.get("/nodes", self._nodes),
            web.get("/warnings", self._warnings),
            web.get("/snapshots", self._snapshots),
        ]

    async def _front(self, request: web.Request) -> web.Response:
        coordinator = self._coordinator
        await self._past.refresh()
        rows = await visible_incidents(coordinator, WEEK)
        week = await asyncio.to_thread(_week, rows, time.time())
        jobs = [job_view(monitor, coordinator.warnings, coordinator.now()) for monitor in visible_jobs(coordinator)]
        jobs.sort(key=lambda job: (_URGENCY.get(job["state"], 2), job["name"], job["id"]))
        of_live_jobs = {name for job in jobs for name in job["incidents"]}
        return render(
            request,
            "front",
            jobs,
            broken=[job for job in jobs if job["state"] in _URGENCY or job["incidents"]],
            open_elsewhere=[x for x in rows if x.state == IncidentState.OPEN and x.id not in of_live_jobs][::-1],
            unfit=self._unfit(),
            week=week,
            latest=rows[::-1][:WORST],
            agents=len(coordinator.agents),
            warnings=visible_warnings(coordinator)[::-1][:LATEST],
            problem=self._past.problem,
        )

    async def _summary(self, request: web.Request) -> web.Response:
        try:
            by = parse_by(request.query.get("by"))
        except BadFilter as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        await self._past.refresh()
        rows = await visible_incidents(self._coordinator, filter_in(request))
        sums, whole = await asyncio.to_thread(lambda: (summarise(rows, by), total(rows)))
        return render(request, "summary", sums, by=by.value, choices=list(By), total=whole, problem=self._past.problem)

    async def _nodes(self, request: web.Request) -> web.Response:
        if (order := request.query.get("order", "incidents")) not in _NODE_ORDERS:
            raise web.HTTPBadRequest(text=f"order should be one of {', '.join(_NODE_ORDERS)}")
        await self._past.refresh()
        rows = await visible_incidents(self._coordinator, filter_in(request))
        sums = [each for each in await asyncio.to_thread(summarise, rows, By.NODE) if each["node"]]
        return render(
            request,
            "nodes",
            sorted(sums, key=_NODE_ORDERS[order], reverse=True),
            order=order,
            connected={agent.name for agent in self._coordinator.agents},
            unfit=self._unfit(),
            problem=self._past.problem,
        )

    async def _warnings(self, request: web.Request) -> web.Response:
        await self._past.refresh()
        return render(request, "warnings", visible_warnings(self._coordinator)[::-1], problem=self._past.problem)

    async def _snapshots(self, request: web.Request) -> web.Response:
        await self._past.refresh()
        rows = visible_snapshots(self._coordinator, filter_in(request))
        return render(request, "snapshots", rows[::-1], problem=self._past.problem)

    def _unfit(self) -> dict[str, str]:
        nodes = self._coordinator.nodes
        return {node: nodes.by_node[node].summary for node in sorted(nodes.unfit())}


def _week(rows: Sequence[Row], now_s: float) -> Document:
    """The sums on the front page. An incident counts on the day of its verdict, in UTC."""
    today, by_day = int(now_s // DAY_S), defaultdict(list)
    for row in rows:
        by_day[min(int(row.at // DAY_S), today)].append(row)
    days = [
        {"label": time.strftime("%a %d", time.gmtime(day * DAY_S)), **total(by_day[day])}
        for day in range(today - DAYS, today + 1)
    ]
    against_nodes = [row for row in rows if row.blames_nodes]
    return {
        "total": total(rows),
        "days": days,
        "jobs": summarise(rows, By.JOB)[:WORST],
        "nodes": summarise(against_nodes, By.NODE)[:WORST],
        "bugs": [each for each in summarise(rows, By.BUG) if each["bug"]][:WORST],
    }
