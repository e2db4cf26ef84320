"""The page of one job: what it is doing now, if it runs, and its attempts, incidents and warnings.

A job's id changes from one launch to the next, so the page gathers everything under the job's name.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from aiohttp import web

from stallwatch.coordinator.core import Coordinator, find_job
from stallwatch.coordinator.monitor.driver import JobMonitor
from stallwatch.coordinator.web import visible
from stallwatch.coordinator.web.rendering import ROWS, render
from stallwatch.coordinator.web.views import job_view_with_ranks
from stallwatch.incidents.filters import Filter
from stallwatch.incidents.logs import AttemptRecord
from stallwatch.incidents.rows import Row, without_slurm_id
from stallwatch.incidents.sums import total
from stallwatch.model.incident import Document

LATEST = 20  # rows of each list
END_SLACK_S = 1.0  # the start of a fault and the end of its job are each known only roughly
_ORDINARY = ("waiting", "running")


class _Key(NamedTuple):
    """What all attempts of one job share."""

    name: str
    namespace: str


class JobPage:
    """The handler of that page."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/jobs/{job}", self._job)]

    async def _job(self, request: web.Request) -> web.Response:
        coordinator, wanted = self._coordinator, request.match_info["job"]
        await coordinator.past.refresh()
        rows = await visible.visible_incidents(coordinator, Filter(job=wanted))
        monitors, ended = visible.visible_jobs(coordinator), visible.visible_attempts(coordinator)
        snapshots = visible.visible_snapshots(coordinator, Filter())
        warnings = visible.visible_warnings(coordinator)
        # From the best source to the worst: what runs now, what has ended, and what earlier releases have stored.
        keys = [
            *(_key_of_live(x) for x in reversed(monitors) if wanted in (x.job.id, x.job.name, _key_of_live(x).name)),
            *(_key_of(x) for x in reversed(ended) if wanted in (x.job_id, x.job, _key_of(x).name)),
            *(_Key(x.name, x.namespace) for x in (*rows[-1:], *snapshots) if x in rows[-1:] or x.job_id == wanted),
            *(_Key(x.job, "") for x in warnings if x.job and x.job_id == wanted),
        ]
        if not keys:
            return render(request, "gone", status=404, what="No job with this name or id is running or has run.")
        key = keys[0]
        live = [each for each in monitors if _key_of_live(each) == key]
        shown = next(reversed(find_job(live, wanted) or live), None)
        running = [each.attempt_record() for each in live]
        attempts = [*(each for each in ended if _key_of(each) == key), *running][::-1]
        now = await self._now(shown) if shown else {"rows": ()}
        rows = _of_job(await visible.visible_incidents(coordinator, Filter(job=key.name.strip())), key)
        ids = {wanted} | {each.job_id for each in attempts} | {row.job_id for row in rows}
        return render(
            request,
            "job",
            job_name=key.name,
            namespace=key.namespace,
            attempt=running[live.index(shown)] if shown else next(iter(attempts), None),
            attempts=[(each, _incidents_in(each, rows)) for each in attempts[:LATEST]],
            incidents=rows[::-1][:LATEST],
            total=total(rows),
            snapshots=_of_job(snapshots, key)[::-1][:LATEST],
            warnings=[each for each in warnings if each.job_id in ids][::-1][:LATEST],
            problem=coordinator.past.problem,
            **now,
        )

    async def _now(self, monitor: JobMonitor) -> Document:
        culprits = set(monitor.incident.culprit_ranks if monitor.incident else ())
        job = await job_view_with_ranks(monitor, self._coordinator.warnings, self._coordinator.now())
        ranks, states = job["ranks"], defaultdict(list)
        for rank in ranks:
            states[rank["state"]].append(rank["rank"])
        if job["unwatched_ranks"]:
            states["unwatched"] += set(range(job["world_size"])) - {rank["rank"] for rank in ranks}
        if len(ranks) > ROWS:
            ranks.sort(key=lambda x: (x["rank"] not in culprits, x["state"] in _ORDINARY, len(states[x["state"]])))
        return {"rows": ranks, "job": job, "states": states, "culprits": culprits}


def _key_of(attempt: AttemptRecord) -> _Key:
    return _Key(without_slurm_id(attempt.job, attempt.slurm_job), attempt.namespace or "")


def _key_of_live(monitor: JobMonitor) -> _Key:
    return _Key(without_slurm_id(monitor.job.name, monitor.job.owner.slurm_job), monitor.job.namespace)


def _of_job(rows: Sequence[Row], key: _Key) -> list[Row]:
    return [row for row in rows if (row.name, row.namespace) == key]


def _incidents_in(attempt: AttemptRecord, rows: Sequence[Row]) -> list[Row]:
    """Restarts may share a job id, so the time at which the fault began decides."""
    start_s = attempt.started_at.timestamp()
    end_s = attempt.ended_at.timestamp() + END_SLACK_S if attempt.ended_at else float("inf")
    return [row for row in rows if row.job_id == attempt.job_id and start_s <= row.at - row.to_verdict_s <= end_s]
