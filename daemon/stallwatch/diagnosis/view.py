"""Evidence, indexed by group and position."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from stallwatch.model.collectives import RECV, SEND, UNKNOWN, Entry, Group, GroupState
from stallwatch.model.evidence import Evidence, RankEvidence
from stallwatch.model.frames import Stack, user_frame
from stallwatch.model.verdict import Side, Verdict
from stallwatch.model.vocabulary import Presence

_NEAREST_WITHIN = 50


@dataclass(slots=True)
class Track:
    """One rank's part in one group."""

    state: GroupState
    collectives: list[Entry] = field(default_factory=list)
    open_transfers: list[Entry] = field(default_factory=list)
    open_collectives: list[Entry] = field(default_factory=list)
    issued: int = UNKNOWN

    @property
    def connecting(self) -> bool:
        return self.state.connecting

    def transfers(self, operation: str, peer: int, tag: int | None = None) -> int:
        """How many the hook has seen it issue, under one tag or under any."""
        counts = (x for x in self.state.transfers if (x.operation, x.peer) == (operation, peer))
        return sum(each.count for each in counts if tag in (None, each.tag))

    def finished_transfers(self, operation: str, peer: int) -> int:
        """Negative where the hook has not counted them."""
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
    """The stack from which a rank did what is at issue."""

    stack: Stack
    approximate: bool = False
    borrowed: bool = False  # from a neighbouring entry, because this one has none of the user's frames


@dataclass(frozen=True)
class Finding:
    """What happened and to whom. `explain` adds the culprits' lines and the reason."""

    verdict: Verdict
    culprits: Mapping[int, Origin]
    others: Mapping[int, Origin] = field(default_factory=dict)  # the ranks to compare them with


class JobView:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.ranks = {rank: each for rank, each in sorted(evidence.ranks.items()) if each.presence is Presence.WATCHED}
        self.tracks: dict[Group, dict[int, Track]] = defaultdict(dict)
        self.tracks_of: dict[int, dict[Group, Track]] = {}
        for rank, each in self.ranks.items():
            self.tracks_of[rank] = tracks = _tracks(each)
            for group, track in tracks.items():
                self.tracks[group][rank] = track
        self.tracks = dict(self.tracks)

    @cached_property
    def newest_generation(self) -> int:
        return max((each.generation for each in self.ranks.values()), default=0)

    def is_known(self, rank: int) -> bool:
        """Whether the evidence shows all that this rank has issued."""
        return rank in self.ranks and self.ranks[rank].current

    def cohorts(self) -> Iterator[tuple[Group, dict[int, Track]]]:
        """Members whose positions can be compared: the same group, in the same round of init_process_group."""
        for group, tracks in self.tracks.items():
            by_generation: dict[int, dict[int, Track]] = defaultdict(dict)
            for rank, track in tracks.items():
                by_generation[self.ranks[rank].generation][rank] = track
            for cohort in by_generation.values():
                yield group, cohort

    def waiting_origin(self, rank: int, group: Group | None, is_transfer: bool) -> Origin:
        """Where a rank issued its oldest open operation of that kind in a group, or else where it is."""
        track = self.tracks_of[rank].get(group) if group else None
        entries = (track.open_transfers if is_transfer else track.open_collectives) if track else []
        return self.origin(rank, entries[0]) if entries else Origin(self.ranks[rank].stack)

    def origin(self, rank: int, entry: Entry) -> Origin:
        """Where an entry was issued. Work issued by the autograd thread has no frames of the user's."""
        if user_frame(entry.frames):
            return Origin(entry.frames)
        each = self.ranks[rank]
        if each.wait and not entry.done and each.groups[entry.group].group.on_host and entry is each.entries[-1]:
            return Origin(each.stack)  # on the host, a rank blocks in the call itself
        if not entry.done and any(frame.function == "_engine_run_backward" for frame in each.stack):
            return Origin(each.stack, approximate=True)  # it is still inside the backward that issued it
        if not any(other.frames for other in each.entries):
            return Origin(each.stack, approximate=bool(each.stack))
        at = next(index for index in range(len(each.entries) - 1, -1, -1) if each.entries[index] is entry)
        for distance in range(1, min(_NEAREST_WITHIN, len(each.entries))):
            for index in (at - distance, at + distance):
                if 0 <= index < len(each.entries) and user_frame(each.entries[index].frames):
                    return Origin(each.entries[index].frames, approximate=True, borrowed=True)
        return Origin(entry.frames) if entry.frames else Origin(each.stack, approximate=bool(each.stack))


def _tracks(rank: RankEvidence) -> dict[Group, Track]:
    tracks = [Track(state, issued=state.issued) for state in rank.groups]
    for entry in rank.entries:
        track = tracks[entry.group]
        if entry.call.operation in (SEND, RECV):
            if not entry.done:
                track.open_transfers.append(entry)
        else:
            track.collectives.append(entry)
            if not entry.done:
                track.open_collectives.append(entry)
    for track in tracks:
        if track.collectives and track.collectives[-1].position:
            track.issued = max(track.issued, track.collectives[-1].position)
    return {state.group: track for state, track in zip(rank.groups, tracks, strict=True)}


def fold_sides(rows: Iterable[tuple[int, str, str, Stack]]) -> tuple[Side, ...]:
    """(rank, action, arguments, stack) rows -> one side for each distinct deed, smallest first."""
    ranks = defaultdict(list)
    for rank, action, arguments, stack in rows:
        ranks[action, arguments, user_frame(stack)].append(rank)
    sides = [Side(tuple(sorted(members)), *deed) for deed, members in ranks.items()]
    return tuple(sorted(sides, key=lambda side: (len(side.ranks), side.ranks)))


def outvoted(camps: Iterable[list[int]], absent: int = 0) -> list[int] | None:
    """The ranks outside the largest camp, or None if that camp might not stay the largest."""
    largest, *rest = sorted(camps, key=len, reverse=True)
    if not rest or len(largest) <= len(rest[0]) + absent:
        return None
    return sorted(rank for camp in rest for rank in camp)
