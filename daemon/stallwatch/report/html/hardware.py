"""The report's hardware section: faults of GPUs and links, and plots of GPU readings before the incident."""

from collections.abc import Collection, Iterator
from math import isfinite
from typing import NamedTuple

from stallwatch.model.evidence import Evidence
from stallwatch.model.hardware import Fault, Hardware, Series
from stallwatch.model.text import duration
from stallwatch.model.vocabulary import Reason
from stallwatch.report.html.folding import Ranks, Some, fold
from stallwatch.report.html.words import clip, names

MAX_FAULTS, MAX_GPUS, PEER_GPUS, MAX_SERIES, MAX_MARKS = 20, 8, 2, 8, 8
WIDTH, HEIGHT, BUCKETS = 200, 56, 100

Reading = tuple[float, float]  # age and value


class Finding(NamedTuple):
    """One row of the table of hardware problems."""

    ranks: Ranks
    hosts: str
    text: str
    action: str


class Plot(NamedTuple):
    """One quantity of one GPU over time, as SVG coordinates."""

    name: str
    latest: str
    scale: str
    span: str
    points: str
    faults: list[int]  # x of each
    width: int = WIDTH
    height: int = HEIGHT


class Gpu(NamedTuple):
    """One rank's GPU and its plots."""

    ranks: Ranks
    host: str
    hardware: Hardware
    plots: list[Plot]


def fault_text(fault: Fault) -> str:
    return f"its {'node' if fault.node_wide or fault.reason is Reason.NETWORK else 'GPU'} {clip(fault.what, 300)}"


def findings(evidence: Evidence, culprits: Collection[int]) -> Some[Finding]:
    found = ((rank.rank, one) for rank in evidence.ranks.values() if rank.hardware for one in _problems(rank.hardware))
    rows = fold(found, culprits, MAX_FAULTS)
    shown = [
        Finding(ranks, names(evidence.ranks[rank].host for rank in ranks.numbers), *problem)
        for ranks, problem in rows.shown
    ]
    return Some(shown, rows.hidden)


def _problems(hardware: Hardware) -> Iterator[tuple[str, str]]:
    for fault in hardware.faults:
        yield fault_text(fault), fault.action
    if hardware.slowdown:
        yield f"its GPU is throttled: {clip(hardware.slowdown)}", ""


def gpus(evidence: Evidence, culprits: Collection[int]) -> Some[Gpu]:
    """The GPUs of culprits and those with problems, then a few others on the same scales for comparison."""
    known = {rank.rank: rank.hardware for rank in evidence.ranks.values() if rank.hardware and rank.hardware.history}
    notable = {rank for rank, hardware in known.items() if rank in culprits or hardware.faults or hardware.slowdown}
    chosen = sorted(notable, key=lambda rank: (rank not in culprits, not known[rank].faults, rank))
    chosen = chosen[: MAX_GPUS - PEER_GPUS] + sorted(known.keys() - notable)[:PEER_GPUS]
    histories = {rank: [(one, _readings(one)) for one in known[rank].history[:MAX_SERIES]] for rank in chosen}
    pooled: dict[tuple[str, str], list[Reading]] = {}
    for history in histories.values():
        for series, readings in history:
            pooled.setdefault((series.name, series.unit), []).extend(readings)
    shown = []
    for rank, history in histories.items():
        plots = [
            _plot(series, readings, pooled[series.name, series.unit], known[rank].faults)
            for series, readings in history
            if readings
        ]
        shown.append(Gpu(Ranks((rank,), rank in culprits), evidence.ranks[rank].host, known[rank], plots))
    return Some(shown, len(known) - len(shown))


def _readings(series: Series) -> list[Reading]:
    pairs = zip(series.ages_s, series.values, strict=False)
    return sorted(((max(0.0, age), value) for age, value in pairs if isfinite(age) and isfinite(value)), reverse=True)


def _plot(series: Series, readings: list[Reading], pooled: list[Reading], faults: tuple[Fault, ...]) -> Plot:
    span = max(1.0, max(age for age, _ in pooled))
    low, high = min(0.0, min(value for _, value in pooled)), max(value for _, value in pooled)
    # Keep each bucket's extremes: the spike is what the reader is looking for.
    buckets: dict[int, list[Reading]] = {}
    for reading in readings:
        buckets.setdefault(int(reading[0] / span * BUCKETS), []).append(reading)
    kept = {pick(bucket, key=lambda one: one[1]) for bucket in buckets.values() for pick in (min, max)}
    points = [
        f"{WIDTH * (1 - age / span):.1f},{HEIGHT * (1 - (value - low) / (high - low or 1)):.1f}"
        for age, value in sorted({readings[0], *kept, readings[-1]}, reverse=True)
    ]
    marks = sorted({round(WIDTH * (1 - fault.age_s / span)) for fault in faults if 0 <= fault.age_s <= span})
    unit = clip(series.unit, 12)
    return Plot(
        clip(series.name, 40),
        f"{_number(readings[-1][1])} {unit}",
        f"{_number(low)} to {_number(high)} {unit}",
        duration(span),
        " ".join([points[0], *points]),  # a lone reading still draws a dot
        marks[:MAX_MARKS],
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"
