"""Tables -> the model's groups and entries."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple

from stallwatch.model.collectives import UNKNOWN, Call, Entry, Group, Shape
from stallwatch.model.frames import Frame, Stack
from stallwatch.recorder.dialects.rows import DONE, LANE, STARTED, STATE
from stallwatch.recorder.table import Table


class RecordedLane(NamedTuple):
    name: str
    description: str
    backend: str
    id: int
    timeout_s: float
    mixed: bool


@dataclass(frozen=True)
class Recording:
    entries: tuple[Entry, ...]
    lanes: Mapping[RecordedLane, int]  # to the index of the group


def lanes_of(table: Table) -> list[RecordedLane]:
    return [RecordedLane(*lane) for lane in table["lanes"]]


def newest_if_open(table: Table) -> RecordedLane | None:
    """The lane of the table's last entry, unless that has finished."""
    if not table["rows"][LANE]:
        return None
    lane, state = (array("q", table["rows"][column][-8:])[0] for column in (LANE, STATE))
    return None if state == DONE else lanes_of(table)[lane]


def build_recording(
    tables: Iterable[Table], groups: Sequence[Group], index_of: Callable[[RecordedLane], int | None]
) -> Recording:
    """`index_of` places a lane among `groups`, or gives None for one whose entries are to be left out."""
    parts, placed = [], {}
    for table in tables:
        indexes = [index_of(lane) for lane in lanes_of(table)]
        placed.update({lane: index for lane, index in zip(lanes_of(table), indexes, strict=True) if index is not None})
        if entries := _entries(table, groups, indexes):
            parts.append(entries)
    if len(parts) == 1:
        return Recording(parts[0], placed)
    return Recording(tuple(sorted((entry for part in parts for entry in part), key=lambda x: x.created_ns)), placed)


def _entries(table: Table, groups: Sequence[Group], indexes: Sequence[int | None]) -> tuple[Entry, ...]:
    lane, position, call, state, created_ns, stack = (array("q", column) for column in table["rows"])
    stacks = [_stack(frames) for frames in table["stacks"]]
    calls = {}
    for lane_number, call_number in set(zip(lane, call, strict=True)):
        *rest, peer = table["calls"][call_number]
        index = indexes[lane_number]
        if peer != UNKNOWN and index is not None:
            peer = None if groups[index].foreign else groups[index].members.global_rank(peer)
        calls[lane_number, call_number] = _call(*rest, UNKNOWN if peer is None else peer)
    group = [indexes[number] for number in lane]
    rows = zip(
        group,
        map(_position, position),
        map(calls.__getitem__, zip(lane, call, strict=True)),
        map(DONE.__eq__, state),
        created_ns,
        map(stacks.__getitem__, stack),
        map(STARTED.__eq__, state),
        strict=True,
    )
    return tuple(map(partial(tuple.__new__, Entry), compress(rows, [index is not None for index in group])))


# Ranks repeat each other, so they share these values.
@lru_cache(maxsize=1 << 14)
def _position(position: int) -> int:
    return position


@lru_cache(maxsize=1 << 12)
def _stack(frames: tuple[Any, ...]) -> Stack:
    return tuple(Frame(*frame) for frame in frames)


@lru_cache(maxsize=1 << 14)
def _call(operation: str, inputs: tuple[Any, ...], outputs: tuple[Any, ...], dtype: str, peer: int) -> Call:
    return Call(operation, tuple(map(Shape, inputs)), tuple(map(Shape, outputs)), dtype, peer)
