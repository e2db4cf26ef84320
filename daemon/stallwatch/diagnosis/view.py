"""The evidence indexed by group and rank, and the values that the parts of the diagnosis pass to each other."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from stallwatch.model.collectives import RECV, SEND, UNKNOWN, Call, Entry, Group, GroupState
from stallwatch.model.evidence import Evidence, Failure, RankEvidence
from stallwatch.model.frames import Frame, Stack, is_of_python_thread, user_frame
from stallwatch.model.ranks import name_ranks
from stallwatch.model.verdict import Quote, Side, Verdict
from stallwatch.model.vocabulary import Presence, Reason

_NEAREST_WITHIN = 50


@dataclass(slots=True)
class History:
    """What one rank has called in one group, and what of that has not finished."""

    state: GroupState
    collectives: list[Entry] = field(default_factory=list)
    open_transfers: list[Entry] = field(default_factory=list)
    open_collectives: list[Entry] = field(default_factory=list)
    issued: int = UNKNOWN

    @property
    def connecting(self) -> bool:
        return self.state.connecting

    def transfers(self, operation: str, peer: int, tag: int | None = None) -> int:
        """How many sends to a peer, or receives from it, the hook has seen: with one tag, or with any."""
        counts = (x for x in self.state.transfers if (x.operation, x.peer) == (operation, peer))
        return sum(each.count for each in counts if tag in (None, each.tag))

    def finished_transfers(self, operation: str, peer: int) -> int:
        """How many of those have finished. The result is negative if the hook has not counted them."""
        still_open = sum((x.call.operation, x.call.peer) == (operation, peer) for x in self.open_transfers)
        return self.transfers(operation, peer) - still_open

    @property
    def finished(self) -> int:
        """The position up to which everything has finished."""
        if self.open_collectives:
            return self.open_collectives[0].position - 1
        return self.collectives[-1].position if self.collectives else UNKNOWN


@dataclass(frozen=True, slots=True)
class Origin:
    """The stack that a verdict shows for a rank: where it made the call in question, or where it is now."""

    stack: Stack
    approximate: bool = False
    borrowed: bool = False  # from a neighbouring entry, because this one has no frame of the user's code


@dataclass(frozen=True)
class Finding:
    """A verdict that is not complete yet. `explain` adds the culprits' lines and the reason."""

    verdict: Verdict
    culprits: Mapping[int, Origin]
    others: Mapping[int, Origin] = field(default_factory=dict)  # the ranks to compare them with

    @cached_property
    def two_sides(self) -> tuple[Stack, Stack, str, str]:
        """The stacks of the first culprit and of the first rank that differs from it, and the ranks that have each."""
        origins = {rank: x for rank, x in {**self.culprits, **self.others}.items() if not x.borrowed}
        mine = next((origins[rank].stack for rank in self.culprits if rank in origins), ())
        theirs = next((x.stack for x in origins.values() if x.stack != mine), ())
        us, them = (name_ranks([rank for rank, x in origins.items() if x.stack == stack]) for stack in (mine, theirs))
        return mine, theirs, us, them


@dataclass(frozen=True)
class Why:
    """A reason, and what it adds to the verdict."""

    reason: Reason
    summary: str = ""  # is added to the verdict's summary
    advice: str = ""
    quotes: tuple[Quote, ...] = ()
    failure: Failure | None = None
    quotes_the_line: bool = False  # the culprit's own line is quoted too


class JobView:
    """The evidence of the watched ranks, with each rank's history in each group."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, watched = evidence, Presence.WATCHED
        self.ranks = {rank: x for rank in sorted(evidence.ranks) if (x := evidence.ranks[rank]).presence is watched}
        self.histories: dict[Group, dict[int, History]] = {}
        self._origins: dict[object, tuple[Origin, Entry]] = {}
        # Ranks that are alike share their entries and states as objects, and so they can share their histories too.
        alike: dict[int, list[tuple[History, dict[int, tuple[History, dict[int, History]]]]]] = {}
        for rank, each in self.ranks.items():
            by_group = alike.get(id(each.entries))
            if by_group is None or len(by_group) != len(each.groups):
                by_group = alike[id(each.entries)] = [(entries, {}) for entries in _sorted_by_group(each)]
            for state, (entries, by_state) in zip(each.groups, by_group, strict=True):
                if (found := by_state.get(id(state))) is None:
                    found = _in_state(entries, state), self.histories.setdefault(state.group, {})
                    by_state[id(state)] = found
                found[1][rank] = found[0]

    @cached_property
    def histories_of(self) -> dict[int, dict[Group, History]]:
        histories = self.histories
        return {rank: {x.group: histories[x.group][rank] for x in each.groups} for rank, each in self.ranks.items()}

    @cached_property
    def newest_generation(self) -> int:
        return max((each.generation for each in self.ranks.values()), default=0)

    def is_known(self, rank: int) -> bool:
        """Whether the evidence shows every operation that this rank has called."""
        return rank in self.ranks and self.ranks[rank].current

    def cohorts(self) -> Iterator[tuple[Group, dict[int, History]]]:
        """Each group with the members whose positions can be compared.

        Positions start again at every init_process_group, so members that have called it a different number of times
        are in different cohorts.
        """
        if len({each.generation for each in self.ranks.values()}) == 1:
            yield from self.histories.items()
            return
        for group, histories in self.histories.items():
            by_generation: dict[int, dict[int, History]] = defaultdict(dict)
            for rank, history in histories.items():
                by_generation[self.ranks[rank].generation][rank] = history
            for cohort in by_generation.values():
                yield group, cohort

    def waiting_origin(self, rank: int, group: Group | None, is_transfer: bool) -> Origin:
        """Where a rank called its oldest unfinished collective, or transfer, in a group.

        If it has none, where it is.
        """
        history = self.histories_of[rank].get(group) if group else None
        entries = (history.open_transfers if is_transfer else history.open_collectives) if history else []
        return self.origin(rank, entries[0]) if entries else Origin(self.ranks[rank].stack)

    def origin(self, rank: int, entry: Entry) -> Origin:
        """Where an entry's operation was called.

        An operation that autograd's thread called has no frame of the user's code, so the closest substitute is used.
        """
        each = self.ranks[rank]
        key = id(entry), id(each.entries), id(each.stack), not each.wait, each.groups[entry.group].group.backend
        if (known := self._origins.get(key)) is None:
            known = self._origins[key] = self._find_origin(each, entry), entry  # the entry keeps its id taken
        return known[0]

    def origins(self, entries: Mapping[int, Entry]) -> dict[int, Origin]:
        """Where each rank called its entry.

        Of a large job only some ranks send frames. The rest take the origin of those that made the same call and are
        now on the same line, if these agree.
        """
        found = {rank: self.origin(rank, entry) for rank, entry in entries.items()}
        alike: dict[tuple[Call, Frame | None], dict[Frame | None, Stack]] = defaultdict(dict)
        for rank, entry in entries.items():
            if place := user_frame(entry.frames):
                alike[entry.call, user_frame(self.ranks[rank].stack)][place] = entry.frames
        taken: dict[tuple[int, int], Origin] = {}
        for rank, entry in entries.items():
            if (own := found[rank]).approximate and not entry.frames:
                if (key := (id(entry.call), id(own))) not in taken:
                    stacks = alike[entry.call, user_frame(self.ranks[rank].stack)].values()
                    taken[key] = Origin(next(iter(stacks)), approximate=True) if len(stacks) == 1 else own
                found[rank] = taken[key]
        return found

    def _find_origin(self, each: RankEvidence, entry: Entry) -> Origin:
        if user_frame(entry.frames) or is_of_python_thread(entry.frames):
            return Origin(entry.frames)
        if each.wait and not entry.done and each.groups[entry.group].group.on_host and entry is each.entries[-1]:
            return Origin(each.stack)  # a CPU backend blocks in the call itself
        if not entry.done and any(frame.function == "_engine_run_backward" for frame in each.stack):
            return Origin(each.stack, approximate=True)  # it is still inside the backward() that called it
        if not any(other.frames for other in each.entries):
            return Origin(each.stack, approximate=bool(each.stack))
        at = next(index for index in range(len(each.entries) - 1, -1, -1) if each.entries[index] is entry)
        for distance in range(1, min(_NEAREST_WITHIN, len(each.entries))):
            for index in (at - distance, at + distance):
                if 0 <= index < len(each.entries) and user_frame(each.entries[index].frames):
                    return Origin(each.entries[index].frames, approximate=True, borrowed=True)
        return Origin(entry.frames) if entry.frames else Origin(each.stack, approximate=bool(each.stack))


def _sorted_by_group(rank: RankEvidence) -> list[History]:
    histories = [History(state) for state in rank.groups]
    for entry in rank.entries:
        history = histories[entry.group]
        if entry.call.operation in (SEND, RECV):
            if not entry.done:
                history.open_transfers.append(entry)
        else:
            history.collectives.append(entry)
            if not entry.done:
                history.open_collectives.append(entry)
    return histories


def _in_state(entries: History, state: GroupState) -> History:
    last = entries.collectives[-1].position if entries.collectives else 0
    issued = max(state.issued, last) if last else state.issued
    return History(state, entries.collectives, entries.open_transfers, entries.open_collectives, issued)


def fold_sides(rows: Iterable[tuple[int, str, str, Stack]]) -> tuple[Side, ...]:
    """Merges (rank, action, arguments, stack) rows that agree into sides, the smallest side first."""
    ranks: dict[tuple[str, str, Frame | None], list[int]] = defaultdict(list)
    known: dict[tuple[str, str, int], tuple[list[int], Stack]] = {}  # most ranks of a large job have the same stack
    for rank, action, arguments, stack in rows:
        if (side := known.get(key := (action, arguments, id(stack)))) is None:
            side = known[key] = ranks[action, arguments, user_frame(stack)], stack
        side[0].append(rank)
    sides = [Side(tuple(sorted(members)), *key) for key, members in ranks.items()]
    return tuple(sorted(sides, key=lambda side: (len(side.ranks), side.ranks)))


def outvoted(variants: Iterable[list[int]], absent: int = 0) -> list[int] | None:
    """The ranks that are not in the largest of these lists.

    Returns None for a tie, and also if the `absent` ranks, which have not voted yet, could still make it a tie.
    """
    largest, *rest = sorted(variants, key=len, reverse=True)
    if not rest or len(largest) <= len(rest[0]) + absent:
        return None
    return sorted(rank for variant in rest for rank in variant)
