"""A dump that was read from a file, and what its contents say about the rank and the run that wrote it."""

from array import array
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import islice

from stallwatch.model.collectives import DEFAULT_GROUP, RECV, SEND
from stallwatch.model.ranks import Members
from stallwatch.recorder.dialects.rows import CREATED_NS, DONE
from stallwatch.recorder.recording import groups_in
from stallwatch.recorder.table import Table

_LONGEST_DEFAULT_TIMEOUT_S = 1800.0


@dataclass
class Span:
    """The time and the collectives that one or more dumps cover."""

    first_s: float
    last_s: float
    timeout_s: float
    first_position: dict[str, int] = field(default_factory=dict)  # by the group's name
    last_finished: dict[str, int] = field(default_factory=dict)


@dataclass(eq=False)
class SavedDump:
    """One file. `name` is its path below what the user gave."""

    name: str
    table: Table
    modified_s: float = 0.0

    @cached_property
    def groups(self) -> list[Members]:
        """The members of the groups that its rank belongs to, the smallest group first. Gloo lists none."""
        listed = {
            name: Members(tuple(range(*run) for run in runs))
            for name, (_, runs) in self.table["configs"].items()
            if runs
        }
        groups = sorted(listed.values(), key=len)
        if groups and not any(all(rank in group for group in groups) for rank in groups[0]):
            # No rank is in all of them, so this writer lists the groups of other ranks too.
            return sorted((listed[x.name] for x in groups_in(self.table) if x.name in listed), key=len)
        return groups

    @cached_property
    def world_size(self) -> int:
        """The size of the default group, or 0 if the dump does not list its members."""
        for name, (description, runs) in self.table["configs"].items():
            if description == DEFAULT_GROUP or (name == "0" and not description):
                return sum(len(range(*run)) for run in runs)
        return 0

    def may_be(self, rank: int) -> bool:
        return rank >= 0 and all(rank in group for group in self.groups)

    @cached_property
    def only_rank(self) -> int | None:
        """The rank, if only one is in all of the dump's groups."""
        possible = list(islice(filter(self.may_be, self.groups[0]), 2)) if self.groups else []
        return possible[0] if len(possible) == 1 else None

    @cached_property
    def span(self) -> Span | None:
        """None if no entry has a time."""
        if not (times := self.table["times"]):
            return None
        recorded = groups_in(self.table)
        timeout_s = max(group.timeout_s for group in recorded) or _LONGEST_DEFAULT_TIMEOUT_S
        names = tuple(group.name for group in recorded)
        is_collective = tuple(call[0] not in (SEND, RECV) for call in self.table["calls"])
        first, finished = _positions(names, is_collective, *self.table["rows"][:CREATED_NS])
        return Span(times[0] / 1e9, times[1] / 1e9, timeout_s, dict(first), dict(finished))


@lru_cache(maxsize=64)  # most ranks have the same columns as some other
def _positions(
    names: tuple[str, ...], is_collective: tuple[bool, ...], *columns: bytes
) -> tuple[dict[str, int], dict[str, int]]:
    """Each group's first position, and the last that has finished."""
    first: dict[str, int] = {}
    finished: dict[str, int] = {}
    for group, position, call, state in zip(*(array("q", column) for column in columns), strict=True):
        if position and is_collective[call]:
            first.setdefault(names[group], position)
            if state == DONE:
                finished[names[group]] = position
    return first, finished
