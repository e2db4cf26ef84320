"""The rows that a dialect works on, and the rules that several dialects share."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from stallwatch.model.collectives import RECV, SEND

Raw = dict[str, Any]
Row = list[Any]
"""One entry, indexed by the constants below. Setting its ENTRY to None drops it. It is a list for speed."""
GROUP, POSITION, CALL, STATE, CREATED_NS, STACK, DURATION_NS, ENTRY = range(8)
OPEN, DONE, STARTED = range(3)


@dataclass
class GroupRows:
    """The rows of one backend of one process group."""

    index: int
    name: str
    description: str
    backend: str
    id: int
    timeout_s: float = 0.0
    mixed: bool = False  # the backend's counter has counted sends or receives too
    rows: list[Row] = field(default_factory=list)


class DumpFacts(NamedTuple):
    """What a dialect needs to know of the whole dump."""

    calls: list[tuple[Any, ...]]  # operation first, the peer within the group last
    status: dict[int, tuple[int, int]]  # each group's last enqueued and completed numbers
    version: tuple[int, ...]
    newest: Raw
    only_active: bool  # it has no retired entry, as when the finished ones were left out

    def operation(self, row: Row) -> str:
        return str(self.calls[row[CALL]][0])

    def is_transfer(self, row: Row) -> bool:
        return self.calls[row[CALL]][0] in (SEND, RECV)


def finish_overtaken(group: GroupRows, facts: DumpFacts) -> None:
    """Marks as finished whatever comes before a finished operation on the same stream, since a stream runs in order."""
    finished: dict[tuple[Any, ...], bool] = defaultdict(bool)
    for row in reversed(group.rows):
        if row[ENTRY] is not None:
            operation, *_, peer = facts.calls[row[CALL]]
            stream = (operation, peer) if operation in (SEND, RECV) else ()
            if finished[stream] or row[STATE] == DONE:
                row[STATE], finished[stream] = DONE, True


def forget_shared_positions(group: GroupRows, facts: DumpFacts) -> None:
    """Sets the positions to 0 if they have gaps, so that they are not compared.

    The missing numbers went to the group's other backend, whose calls may come in another order on each rank.
    """
    collectives = [row for row in group.rows if not facts.is_transfer(row)]
    if not facts.only_active and any(b[POSITION] > a[POSITION] + 1 for a, b in pairwise(collectives)):
        for row in collectives:
            row[POSITION] = 0
