"""The rows that a dialect works on, and the rules that several dialects share."""

from collections import defaultdict
from dataclasses import dataclass, field
from operator import sub
from typing import Any

from stallwatch.recorder.columns import Entries

GROUP, POSITION, CALL, STATE, CREATED_NS, STACK, DURATION_NS = range(7)  # the columns of a table
OPEN, DONE, STARTED = range(3)


@dataclass
class GroupRows:
    """One backend of one process group, and the numbers of its rows."""

    index: int
    name: str
    description: str
    backend: str
    id: int
    timeout_s: float = 0.0
    mixed: bool = False  # the backend's counter has counted sends or receives too
    rows: list[int] = field(default_factory=list)
    transfers: set[int] = field(default_factory=set)  # the rows that are sends or receives

    @property
    def collectives(self) -> list[int]:
        return [row for row in self.rows if row not in self.transfers] if self.transfers else self.rows


@dataclass
class Rows:
    """A row for each entry of a dump, kept as columns, and what a dialect needs to know of the whole dump."""

    entries: Entries
    calls: list[tuple[Any, ...]]  # operation first, the peer within the group last
    status: dict[int, tuple[int, int]]  # each group's last enqueued and completed numbers
    version: tuple[int, ...]
    only_active: bool  # it has no retired entry, as when the finished ones were left out
    call: list[int]  # indexes into `calls`
    position: list[int]
    state: list[int]  # at first DONE where the entry is retired, and otherwise OPEN
    stack: list[int]
    dropped: set[int] = field(default_factory=set)  # the rows that are not operations

    @property
    def newest(self) -> int:
        return len(self.call) - 1


def finish_overtaken(group: GroupRows, rows: Rows) -> None:
    """Marks as finished whatever comes before a finished operation on the same stream, since a stream runs in order."""
    state = rows.state
    oldest_open = next((row for row in group.rows if state[row] != DONE), None)
    if oldest_open is None:
        return
    finished: dict[tuple[Any, ...], bool] = defaultdict(bool)
    for row in reversed(group.rows):
        if row < oldest_open:
            break
        if row not in rows.dropped:
            call = rows.calls[rows.call[row]]
            stream = (call[0], call[-1]) if row in group.transfers else ()
            if finished[stream] or state[row] == DONE:
                state[row], finished[stream] = DONE, True


def forget_shared_positions(group: GroupRows, rows: Rows) -> None:
    """Sets the positions to 0 if they have gaps, so that they are not compared.

    The missing numbers went to the group's other backend, whose calls may come in another order on each rank.
    """
    position, collectives = rows.position, group.collectives
    positions = [position[row] for row in collectives]
    if not rows.only_active and max(map(sub, positions[1:], positions), default=0) > 1:
        for row in collectives:
            position[row] = 0
