"""The report's timeline.

It has three parts, because their clocks cannot be compared: the coordinator's times, the ages of events in the
evidence, and the ranks' own times of their calls.
"""

from collections.abc import Collection, Iterator
from statistics import median_low
from typing import NamedTuple

from stallwatch.model.collectives import Entry
from stallwatch.model.evidence import Evidence, RankEvidence
from stallwatch.model.incident import Incident
from stallwatch.model.text import duration
from stallwatch.report.html.folding import Ranks, Some, fold
from stallwatch.report.html.hardware import fault_text
from stallwatch.report.html.states import ending
from stallwatch.report.html.words import brief_duration, clip, clock, duration_range, entry_name

MAX_EVENTS, MAX_CHART_ROWS, MAX_TICKS, LEAD_IN_TICKS = 20, 16, 200, 12
CHART_WIDTH = 560
NS = 1e9


class Moment(NamedTuple):
    """A point in the life of the incident, on the coordinator's clock."""

    time: str
    text: str


class Event(NamedTuple):
    """Something that happened to some ranks before the evidence was collected."""

    age_s: float
    age: str
    ranks: Ranks
    text: str


class ChartRow(NamedTuple):
    """One row of the chart: when some ranks, which stopped at the same operation, made their last calls."""

    ranks: Ranks
    done: list[int]  # the x position of each finished call
    outstanding: list[int]  # the same, for unfinished calls
    last: str  # the name of the last operation


class Chart(NamedTuple):
    """The chart of the last operations, with its time axis."""

    rows: Some[ChartRow]
    axis: list[tuple[int, str]]
    end: str
    width: int = CHART_WIDTH


def moments(incident: Incident) -> list[Moment]:
    began, detected, left = incident.began_at, incident.detected_at, incident.timeout_left_s
    found = []
    if began is not None:
        found.append(Moment(clock(began), "The problem began"))
    if detected is not None:
        delay = f", {brief_duration(detected - began)} later" if began is not None and detected - began > 0.05 else ""
        found.append(Moment(clock(detected), f"{'Diagnosed' if incident.verdict else 'Inspected'}{delay}"))
        if left is not None and left > 0:
            found.append(Moment(clock(detected + left), f"PyTorch's timeout is due, {duration(left)} after that"))
    return [moment for moment in found if moment.time]


def events(evidence: Evidence, culprits: Collection[int]) -> Some[Event]:
    ages = {rank.rank: dict(_events_of(rank)) for rank in evidence.ranks.values()}
    rows = fold(((rank, text) for rank, texts in ages.items() for text in texts), culprits, MAX_EVENTS)
    shown = []
    for ranks, text in rows.shown:
        seconds = [ages[rank][text] for rank in ranks.numbers]
        shown.append(Event(max(seconds), duration_range(seconds) or duration(0), ranks, text))
    return Some(sorted(shown, key=lambda event: -event.age_s), rows.hidden)


def _events_of(rank: RankEvidence) -> Iterator[tuple[str, float]]:
    if rank.still_s > 0:
        yield "last made progress", rank.still_s
    if rank.exit:
        yield ending(rank.exit), rank.exit.age_s
    for loader in {one.site: one for one in rank.loaders if one.exhausted}.values():
        yield f"loader at {clip(loader.site)} ran out of data after batch {loader.batches:,}", loader.age_s
    for fault in rank.hardware.faults if rank.hardware else ():
        yield fault_text(fault), fault.age_s


def chart(evidence: Evidence, culprits: Collection[int]) -> Chart | None:
    """The chart of when the last operations were called.

    Ranks that stopped at the same operation share a row, which shows the times of the median rank.
    """
    timed = {rank.rank: rank for rank in evidence.ranks.values() if rank.entries and rank.entries[-1].created_ns > 0}
    # Most ranks of a large job send no times. They still belong in the row of those that do.
    names = set(map(_last_operation, timed.values()))
    lasts = ((rank.rank, _last_operation(rank)) for rank in evidence.ranks.values() if rank.entries)
    rows = fold((each for each in lasts if each[1] in names), culprits, MAX_CHART_ROWS)
    if not rows:
        return None
    recent = []
    for ranks, _ in rows.shown:
        _, middle = median_low((timed[rank].entries[-1].created_ns, rank) for rank in ranks.numbers if rank in timed)
        recent.append([entry for entry in timed[middle].entries[-MAX_TICKS:] if entry.created_ns > 0])
    end = max(entry.created_ns for entries in recent for entry in entries)
    span = max(1_000_000, end - min(entries[-LEAD_IN_TICKS:][0].created_ns for entries in recent))

    def ticks(entries: list[Entry], done: bool) -> list[int]:
        ages = (end - entry.created_ns for entry in entries if entry.done == done)
        return sorted({CHART_WIDTH - CHART_WIDTH * age // span for age in ages if age <= span})

    shown = [
        ChartRow(ranks, ticks(entries, True), ticks(entries, False), last)
        for (ranks, last), entries in zip(rows.shown, recent, strict=True)
    ]
    axis = [(CHART_WIDTH * part // 4, f"-{brief_duration(span * (4 - part) / 4 / NS)}") for part in range(4)]
    return Chart(Some(shown, rows.hidden), [*axis, (CHART_WIDTH, "0")], clock(end / NS))


def _last_operation(rank: RankEvidence) -> str:
    return entry_name(rank.entries[-1], 32)
