"""Describes live jobs as plain data, for the API, the pages and the metrics.

The functions that visit every rank take a copy of the job's ranks, so that they can run off the event loop.
"""

import asyncio
from collections import defaultdict
from collections.abc import Mapping

from stallwatch.coordinator.jobs.attempt import RankProcess
from stallwatch.coordinator.monitor.driver import JobMonitor
from stallwatch.coordinator.speed.view import steps_view
from stallwatch.coordinator.warnings import WarningLog
from stallwatch.coordinator.web.job_state import shown_state
from stallwatch.model.collectives import Group
from stallwatch.model.frames import Frame
from stallwatch.model.incident import Document
from stallwatch.model.vocabulary import Phase, Presence


def job_view(monitor: JobMonitor, warnings: WarningLog, now: float) -> Document:
    job, incident = monitor.job, monitor.incident
    summary = job.recent_summary(now)
    state = shown_state(monitor.machine.public_state, summary, monitor.policy.threshold_s(summary))
    own_warnings = warnings.of_job(job.id, since=job.first_start)
    return {
        "name": job.name,
        "id": job.id,
        "namespace": job.namespace or None,
        "workload": job.workload.owner if job.workload else None,
        "owner_uid": job.owner_uid,
        **job.owner_fields,
        "state": state.word,
        "state_detail": state.detail or None,
        "world_size": job.world_size,
        "watched_ranks": summary.reachable,
        "unwatched_ranks": job.world_size - len(job.ranks),
        "still_s": round(summary.still_s, 1),
        "timeout_left_s": None if summary.timeout_left_s is None else round(summary.timeout_left_s, 1),
        "steps": steps_view(monitor.detectors.speed),
        "incidents": [record.id for record in monitor.open_incidents],
        "summary": incident.summary if incident else None,
        "explanation": monitor.explanation or None,
        "warnings": [x.to_json() for x in own_warnings if job.owner_uid in (None, x.owner_uid)],
    }


async def job_view_with_ranks(monitor: JobMonitor, warnings: WarningLog, now: float) -> Document:
    view = job_view(monitor, warnings, now)
    return {**view, "ranks": await asyncio.to_thread(_rank_views, dict(monitor.job.ranks), now)}


def frame_view(frame: Frame) -> Document:
    return {"file": frame.file, "line": frame.line, "function": frame.function}


def sequence_lags(ranks: Mapping[int, RankProcess]) -> dict[int, int]:
    """How many collectives each rank is behind, in the group where it is furthest behind.

    A group whose counter also counts sends and receives is left out. So is a rank that is moving, since the ranks do
    not report at the same instant.
    """
    statuses = {rank: process.status for rank, process in ranks.items()}
    counts: dict[Group, dict[int, int]] = defaultdict(dict)
    mixed = set()
    for rank, status in statuses.items():
        for group, counter in zip(status.groups, status.counters, strict=True):
            counts[group][rank] = counter.issued
            if counter.mixed:
                mixed.add(group)
    lags = dict.fromkeys(statuses, 0)
    for group in counts.keys() - mixed:
        furthest = max(counts[group].values())
        for rank, issued in counts[group].items():
            if statuses[rank].still_s > 0:
                lags[rank] = max(lags[rank], furthest - issued)
    return lags


def _rank_views(ranks: Mapping[int, RankProcess], now: float) -> list[Document]:
    lags = sequence_lags(ranks)
    return [
        {
            "rank": rank,
            "node": process.agent.name,
            "pid": process.identity.pid,
            "pod": process.identity.workload.pod if process.identity.workload else None,
            "state": _rank_state(process, now),
            "collectives": process.status.collectives,
            "lag": lags[rank],
            "still_s": round(process.status.still_s, 1),
            "idle_s": round(process.status.idle_s, 1),
            "place": _place_view(process, now),
        }
        for rank, process in sorted(ranks.items())
    ]


def _place_view(process: RankProcess, now: float) -> Document | None:
    if (place := process.status.place) is None:
        return None
    is_current = not process.status.place_is_old and process.presence(now) is Presence.WATCHED
    return {**frame_view(place), "current": is_current}


def _rank_state(process: RankProcess, now: float) -> str:
    status, presence = process.status, process.presence(now)
    states = (
        (status.ended, "ended"),
        (presence is not Presence.WATCHED, presence.value),
        (status.stopped, "stopped"),
        (status.failed, "failed"),
        (status.silent, "silent"),
        (status.paused, "paused"),
        (status.waiting and status.still_s >= 1, "waiting"),
        (status.phase is not Phase.RUNNING, status.phase.value),
        (status.idle_s >= 3, "idle"),
    )
    return next((word for applies, word in states if applies), "running")
