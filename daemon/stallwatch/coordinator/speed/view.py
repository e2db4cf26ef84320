"""Describes a job's speed, and one profile of it, as plain data for the API and the report."""

import heapq
from collections.abc import Iterator, Mapping

from stallwatch.coordinator.speed import explain
from stallwatch.coordinator.speed.detector import SpeedDetector
from stallwatch.coordinator.speed.lags import Lag, Lags
from stallwatch.coordinator.speed.past import MIN_LOSS
from stallwatch.coordinator.speed.profiles import Item, JobProfile, shares
from stallwatch.model.cluster import RankStatus
from stallwatch.model.incident import Document, timestamp
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import sentence
from stallwatch.model.vocabulary import TimeUse

MAX_SLOW_RANKS, MAX_EXPLAINED, MAX_ROWS = 64, 4, 16
MIN_ROW = 0.01  # share of time


def steps_view(speed: SpeedDetector) -> Document | None:
    """None until the job has moved, and for a job whose hooks are too old to tell."""
    rate = speed.rate
    if not rate.each_s():
        return None
    return {
        "source": "optimizer" if rate.has_optimizer else "collectives",
        "count": rate.steps,
        "step_s": rate.step_s() or None,
        "usual_step_s": speed.past.usual_s * rate.per_step or None,
        "collectives_per_s": None if rate.has_optimizer else 1 / rate.each_s(),
        "lost": {use.value: round(share, 3) for use, share in speed.costs.items()},
        "earlier_runs": [
            {
                "started_at": timestamp(run.started_at.timestamp()),
                "world_size": run.world_size,
                "step_s": run.step_s,
                "same_setup": run.is_like(speed.world_size, rate.setup),
            }
            for run in speed.earlier_runs
        ],
    }


def profile_view(profile: JobProfile, statuses: Mapping[int, RankStatus], world_size: int) -> Document:
    """Sets the slow ranks beside the others. One profile is short, so it says what it saw and confirms nothing."""
    lags = Lags(profile, statuses)
    found = {rank: lag for rank in profile.ranks if (lag := lags.of(rank)) and lag.cost >= lag.needed}
    slow = {rank: found[rank] for rank in heapq.nlargest(MAX_SLOW_RANKS, found, key=lambda rank: found[rank].cost)}
    others = [rank for rank in profile.ranks if rank not in found]
    of_slow, of_others = shares([profile], slow), shares([profile], others)
    most: dict[Item, tuple[float, int]] = {}
    for rank in profile.ranks:
        for item, share in shares([profile], [rank]).items():
            most[item] = max(most.get(item, (0.0, 0)), (share, -rank))

    def size(item: Item) -> float:
        return max(of_slow.get(item, 0.0), of_others.get(item, 0.0))

    rows = [
        {
            "what": str(item),
            "use": item.use.value,
            "file": item.place and item.place.file,
            "line": item.place and item.place.line,
            "slow_share": round(of_slow.get(item, 0.0), 3) if slow else None,
            "other_share": round(of_others.get(item, 0.0), 3),
            "most_share": round(most[item][0], 3),
            "most_on_rank": -most[item][1],
        }
        for item in heapq.nlargest(MAX_ROWS, most, key=size)
        if size(item) >= MIN_ROW
    ]
    return {
        "seconds": round(profile.seconds, 2),
        "step_s": profile.step_s or None,
        "slow_ranks": sorted(slow),
        "other_ranks": others,
        "missing_ranks": [rank for rank in range(world_size) if rank not in profile.ranks],
        "findings": list(_findings(profile, slow)),
        "rows": rows,
    }


def _findings(profile: JobProfile, slow: Mapping[int, Lag]) -> Iterator[str]:
    for rank, lag in list(slow.items())[:MAX_EXPLAINED]:
        why = explain.difference(rank, [lag], [profile]).text
        yield f"Rank {rank} kept the others waiting for {lag.cost:.0%} of the time. {why}"
    if not slow:
        yield "No rank was clearly slower than the others."
    for item, turns in profile.turns.items():
        if turns.moves and turns.cost >= MIN_LOSS and turns.slowest.total() > 2:
            yield sentence(
                f"{item} fell on {name_ranks(turns.slowest)} in turn, and took {turns.cost:.0%} of the time."
            )
    if not slow and profile.waiting >= explain.EXPLAINS and (hint := explain.how_to_time_gpus(profile)):
        yield hint
    if any(each.cpu_wait_s >= MIN_ROW * each.seconds for each in profile.ranks.values()):
        yield f"Time lost to {Item(TimeUse.THROTTLING)} or {Item(TimeUse.CPU_WAIT)} is also part of the other rows."
