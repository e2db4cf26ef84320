"""The tool `compare_ranks`: what each rank of a process group called, at and around one collective."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import NamedTuple

from stallwatch.mcp.cases import Case
from stallwatch.mcp.folders import Refused
from stallwatch.model.collectives import Call, Entry
from stallwatch.model.frames import Frame, user_frame
from stallwatch.model.incident import Document
from stallwatch.model.ranks import rank_ranges
from stallwatch.report.html.activity import (
    DROPPED,
    NOT_ISSUED,
    NOT_KNOWN,
    UNRECORDED,
    Activity,
    Record,
    group_activity,
    presumed_late,
)
from stallwatch.report.html.folding import Ranks, fold
from stallwatch.report.html.words import call_name

MAX_RANGES = 100

_ABSENCES = {DROPPED: "issued, entry not kept", UNRECORDED: "issued, entry not kept", NOT_ISSUED: "not issued"}


class _Step(NamedTuple):
    """What one rank did at one collective. Ranks with equal steps share a row."""

    state: str
    call: Call | None = None
    place: Frame | None = None


def compare(
    case: Case, group: str | None, position: int | None, around: int
) -> tuple[Document, dict[str, list[Document]]]:
    """The reply's single values and its lists. By default it is about the group and the collective at fault."""
    verdict = case.analysis.incident.verdict
    activities = group_activity(case.analysis.evidence, case.culprits, verdict.group if verdict else None)
    if not activities:
        raise Refused("no rank has recorded a collective, a send or a receive; get_stacks shows where the ranks are")
    activity = _chosen(activities, group)
    records = activity.comparable()
    last = max(1, *(record.last for record in records.values()))
    at_fault = verdict.position if verdict and verdict.group == activity.group else 0
    unfinished = min((record.outstanding for record in records.values() if record.outstanding), default=last)
    focus = position or at_fault or unfinished
    positions = range(max(1, focus - around), min(focus + around, max(focus, last)) + 1)
    transfers = [(rank, _step(record, entry)) for rank, record in records.items() for entry in record.transfers]
    head = {
        "group": activity.group.label,
        "backend": activity.group.backend,
        "members": rank_ranges(activity.group.members, MAX_RANGES),
        "collective": focus,
        "groups": list(_names(activities)),
    }
    if stale := [rank for rank, record in records.items() if not record.current]:
        head["maybe_out_of_date"] = rank_ranges(stale, MAX_RANGES)
    return head, {
        "collectives": list(_collectives(case, activity, records, positions)),
        "unfinished_transfers": [_row(case, *row) for row in fold(transfers, case.culprits, len(transfers)).shown],
    }


def _names(activities: list[Activity]) -> dict[str, Activity]:
    """A unique name for each group. Groups with different backends or members can have the same label."""
    names: dict[str, Activity] = {}
    for activity in activities:
        group = activity.group
        longer = f"{group.label} on {group.backend}, ranks {rank_ranges(group.members, 3)}"
        names[longer if group.label in names else group.label] = activity
    return names


def _chosen(activities: list[Activity], wanted: str | None) -> Activity:
    if not wanted:
        return activities[0]
    names = _names(activities)
    alike = (each for each in activities if wanted in (each.group.name, each.group.description))
    if found := names.get(wanted) or next(alike, None):
        return found
    raise Refused(
        f"no process group in use is called {wanted[:100]!r}; there are {len(names):,}: {'; '.join(list(names)[:20])}"
    )


def _collectives(case: Case, activity: Activity, records: dict[int, Record], positions: range) -> Iterator[Document]:
    issued: dict[tuple[int, int], list[Entry]] = {}  # operations that were batched together share one number
    for rank, record in records.items():
        for entry in record.collectives:
            if entry.position in positions:
                issued.setdefault((rank, entry.position), []).append(entry)
    for position in positions:
        late = presumed_late(case.analysis.incident.verdict, activity.group, position)
        steps = [
            (rank, step)
            for rank in {*activity.group.members, *records}
            for step in [_step(records[rank], entry) for entry in issued.get((rank, position), ())]
            or [_absence(records.get(rank), position, rank in late)]
        ]
        for ranks, step in fold(steps, case.culprits, len(steps)).shown:
            yield {"collective": position, **_row(case, ranks, step)}


def _step(record: Record, entry: Entry) -> _Step:
    return _Step(record.state_of(entry), entry.call, user_frame(entry.frames))


def _absence(record: Record | None, position: int, is_late: bool) -> _Step:
    state = record.state_without_entry(position) if record else NOT_KNOWN
    if is_late and state == NOT_KNOWN:
        return _Step("presumably not issued")
    return _Step(_ABSENCES.get(state, state))


def _row(case: Case, ranks: Ranks, step: _Step) -> Document:
    row: Document = {
        "ranks": rank_ranges(ranks.numbers, MAX_RANGES),
        "role": case.role(ranks.blamed),
        "state": step.state,
    }
    if step.call:
        row.update(operation=call_name(step.call), arguments=step.call.arguments)
    return row | (asdict(step.place) if step.place else {})
