"""Turns the tables that the worker made into the model's entries."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress, repeat
from typing import Any, NamedTuple

from stallwatch.model.collectives import UNKNOWN, Call, Entry, Group, Shape
from stallwatch.model.frames import Frame, Stack
from stallwatch.recorder.dialects.rows import CREATED_NS, DONE, DURATION_NS, GROUP, POSITION, STARTED, STATE
from stallwatch.recorder.table import Table


class RecordedLane(NamedTuple):
    """One backend of one process group, as a dump names it."""

    name: str
    description: str
    backend: str
    id: int  # local to the rank and the backend
    timeout_s: float
    mixed: bool  # the backend's counter has counted sends or receives too


@dataclass(frozen=True)
class Recording:
    """One rank's entries from all its backends, in the order in which they were called."""

    entries: tuple[Entry, ...]
    lanes: Mapping[RecordedLane, int]  # to the index of the group


def groups_in(table: Table) -> list[RecordedLane]:
    return [RecordedLane(*recorded) for recorded in table["groups"]]


def newest_if_open(table: Table) -> RecordedLane | None:
    """The group of the table's last entry, or None if that entry has finished."""
    if not table["rows"][GROUP]:
        return None
    group, state = (array("q", table["rows"][column][-8:])[0] for column in (GROUP, STATE))
    return None if state == DONE else groups_in(table)[group]


def build_recording(
    tables: Iterable[Table], groups: Sequence[Group], index_of: Callable[[RecordedLane], int | None]
) -> Recording:
    """Merges a rank's tables.

    `index_of` gives a recorded group's index in `groups`, or None if its entries are to be left out.
    """
    parts, placed = [], {}
    for table in tables:
        indexes = [index_of(recorded) for recorded in groups_in(table)]
        placed.update(
            {recorded: index for recorded, index in zip(groups_in(table), indexes, strict=True) if index is not None}
        )
        if entries := _entries(table, groups, indexes):
            parts.append(entries)
    if len(parts) == 1:
        return Recording(parts[0], placed)
    return Recording(tuple(sorted((entry for part in parts for entry in part), key=lambda x: x.created_ns)), placed)


class UntimedEntries:
    """Makes entries without their times, which a diagnosis does not read.

    Ranks that made the same calls from the same lines then get one object, so the work on it is done once.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], tuple[Entry, ...]] = {}

    def of(
        self, table: Table, groups: Sequence[Group], index_of: Callable[[RecordedLane], int | None]
    ) -> tuple[Entry, ...]:
        indexes, rows = tuple(map(index_of, groups_in(table))), list(table["rows"])
        rows[CREATED_NS] = rows[DURATION_NS] = b""
        has_peers = any(call[-1] != UNKNOWN for call in table["calls"])  # whose global ranks depend on the groups
        key = (*rows, tuple(table["calls"]), tuple(table["stacks"]), indexes, tuple(groups) if has_peers else ())
        if (entries := self._known.get(key)) is None:
            entries = self._known[key] = _entries({**table, "rows": rows}, groups, indexes)
        return entries


def _entries(table: Table, groups: Sequence[Group], indexes: Sequence[int | None]) -> tuple[Entry, ...]:
    group_numbers, _, call, state, created_ns, stack, duration_ns = (array("q", x) for x in table["rows"])
    stacks = [_stack(frames) for frames in table["stacks"]]
    calls: list[dict[int, Call]] = [{} for _ in indexes]
    pairs = zip(group_numbers, call, strict=True) if len(indexes) > 1 else zip(repeat(0), set(call))
    for group_number, call_number in set(pairs):
        *rest, peer = table["calls"][call_number]
        index = indexes[group_number]
        if peer != UNKNOWN and index is not None:
            peer = None if groups[index].foreign else groups[index].members.global_rank(peer)
        calls[group_number][call_number] = _call(*rest, UNKNOWN if peer is None else peer)
    group = [indexes[number] for number in group_numbers]
    rows = zip(
        group,
        _positions(table["rows"][POSITION]),
        [calls[group_number][call_number] for group_number, call_number in zip(group_numbers, call, strict=True)],
        [each == DONE for each in state],
        created_ns or repeat(0),
        [stacks[number] for number in stack],
        [each == STARTED for each in state],
        duration_ns or repeat(0),
        strict=False,
    )
    kept = compress(rows, [index is not None for index in group]) if None in indexes else rows
    return tuple(map(tuple.__new__, repeat(Entry), kept))


# Ranks mostly have the same values. These caches make them share one object, which saves memory.
@lru_cache(maxsize=8)
def _positions(column: bytes) -> list[int]:
    return list(map(_position, array("q", column)))


@lru_cache(maxsize=1 << 14)
def _position(position: int) -> int:
    return position


@lru_cache(maxsize=1 << 12)
def _stack(frames: tuple[Any, ...]) -> Stack:
    return tuple(Frame(*frame) for frame in frames)


@lru_cache(maxsize=1 << 14)
def _call(operation: str, inputs: tuple[Any, ...], outputs: tuple[Any, ...], dtype: str, peer: int) -> Call:
    return Call(operation, tuple(map(Shape, inputs)), tuple(map(Shape, outputs)), dtype, peer)
