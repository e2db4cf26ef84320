"""Live jobs as plain data, for the API and the metrics."""

from collections import defaultdict

from stallwatch.coordinator.jobs.registry import JobAttempt, RankProcess
from stallwatch.coordinator.monitor.driver import JobMonitor
from stallwatch.model.collectives import Group
from stallwatch.model.incident import Document
from stallwatch.model.vocabulary import Phase, Presence


def sequence_lags(job: JobAttempt) -> dict[int, int]:
    """How many collectives each rank is behind, in the group where it is furthest behind.

    Groups whose counters mix in send and recv are left out. Reports are not simultaneous, so only ranks that stand
    still can be said to lag.
    """
    counts: dict[Group, dict[int, int]] = defaultdict(dict)
    mixed = set()
    for rank, seat in job.seats.items():
        for group, counter in zip(seat.status.groups, seat.status.counters, strict=True):
            counts[group][rank] = counter.issued
            if counter.mixed:
                mixed.add(group)
    lags = dict.fromkeys(job.seats, 0)
    for group in counts.keys() - mixed:
        furthest = max(counts[group].values())
        for rank, issued in counts[group].items():
            if job.seats[rank].status.still_s > 0:
                lags[rank] = max(lags[rank], furthest - issued)
    return lags


def rank_state(seat: RankProcess, now: float) -> str:
    status, presence = seat.status, seat.presence(now)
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


def job_view(watch: JobMonitor, now: float, with_ranks: bool) -> Document:
    job = watch.job
    pulse = job.pulse(now)
    view: Document = {
        "name": job.name,
        "id": job.id,
        "namespace": job.namespace or None,
        "workload": job.workload.owner if job.workload else None,
        "state": watch.state,
        "world_size": job.world_size,
        "watched_ranks": pulse.reachable,
        "unwatched_ranks": job.world_size - len(job.seats),
        "still_s": round(pulse.still_s, 1),
        "timeout_left_s": None if pulse.timeout_left_s is None else round(pulse.timeout_left_s, 1),
        "incidents": [incident.document["id"] for incident in watch.open_incidents],
        "summary": watch.hang.document["summary"] if watch.hang else None,
    }
    if with_ranks:
        lags = sequence_lags(job)
        view["ranks"] = [
            {
                "rank": rank,
                "node": seat.node.name,
                "pid": seat.identity.pid,
                "pod": seat.identity.workload.pod if seat.identity.workload else None,
                "state": rank_state(seat, now),
                "collectives": seat.status.collectives,
                "lag": lags[rank],
                "still_s": round(seat.status.still_s, 1),
                "idle_s": round(seat.status.idle_s, 1),
            }
            for rank, seat in sorted(job.seats.items())
        ]
    return view
