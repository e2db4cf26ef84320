"""Sorts the ranks' entries by group, and the groups by how much they matter to the reader."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import multimode

from stallwatch.model.collectives import NEEDS_EVERYONE, RECV, SEND, UNKNOWN, Entry, Group, GroupState
from stallwatch.model.evidence import Evidence
from stallwatch.model.frames import user_frame
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause

DONE, OUTSTANDING, UNRECORDED, NOT_ISSUED = "done", "outstanding", "unrecorded", "not-issued"
DROPPED, CONNECTING, NOT_KNOWN = "dropped", "connecting", "unknown"
FAILED, PRESUMED_LATE = "failed", "presumed-late"

_TRANSFERS = (SEND, RECV)


@dataclass(slots=True)
class Record:
    """What one rank has recorded in one group."""

    state: GroupState
    current: bool
    generation: int
    last: int  # position of the last collective that it called, or UNKNOWN
    collectives: list[Entry] = field(default_factory=list)
    transfers: list[Entry] = field(default_factory=list)  # unfinished ones, with whatever else has no position
    outstanding: int = 0  # the first position that has not finished, or 0
    failed_from: float = math.inf  # the first position that has ended in an error

    def state_of(self, entry: Entry) -> str:
        if not entry.done:
            return OUTSTANDING
        return FAILED if entry.position >= self.failed_from else DONE

    def state_without_entry(self, position: int) -> str:
        """The state of a position that has no entry. It is NOT_ISSUED only if the record is known to be complete."""
        if self.state.connecting and position == max(self.last, 1):
            return CONNECTING
        if self.current and self.collectives and position < self.collectives[0].position:
            return DROPPED  # it has finished, because an up-to-date record holds everything unfinished
        if position <= self.last:
            return UNRECORDED
        return NOT_ISSUED if self.current and self.last != UNKNOWN else NOT_KNOWN


@dataclass(slots=True)
class Activity:
    """What the members of one group have recorded, by rank."""

    group: Group
    records: dict[int, Record] = field(default_factory=dict)

    def comparable(self) -> dict[int, Record]:
        """The records whose positions can be compared.

        Positions start again at each init_process_group, so these are the ranks that have called it equally often.
        """
        generation = max(multimode(record.generation for record in self.records.values()))
        return {rank: record for rank, record in self.records.items() if record.generation == generation}

    @property
    def used(self) -> bool:
        return any(record.last > 0 or record.transfers or record.state.connecting for record in self.records.values())

    @property
    def unfinished(self) -> bool:
        return any(
            record.outstanding or record.transfers or record.state.connecting for record in self.records.values()
        )


def group_activity(evidence: Evidence, culprits: Collection[int], at_fault: Group | None) -> list[Activity]:
    """The groups in use: the verdict's first, then those with unfinished work, with culprits, or out of step."""
    activities: dict[Group, Activity] = {}
    by_identity: dict[int, Activity] = {}  # hashing a group walks its members, and ranks often share the object
    for rank in evidence.ranks.values():
        records = [Record(state, rank.current, rank.generation, state.issued) for state in rank.groups]
        _sort_entries(rank.entries, records)
        for record in records:
            group = record.state.group
            if id(group) not in by_identity:
                by_identity[id(group)] = activities.setdefault(group, Activity(group))
            by_identity[id(group)].records[rank.rank] = record

    for activity in activities.values():
        _mark_failures(activity, evidence)

    def interest(activity: Activity) -> tuple[bool, ...]:
        blamed = any(rank in culprits for rank in activity.records)
        in_step = len({record.outstanding for record in activity.records.values()}) == 1
        return activity.group != at_fault, not activity.unfinished, not blamed, in_step

    return sorted((one for one in activities.values() if one.used or one.group == at_fault), key=interest)


def presumed_late(verdict: Verdict | None, group: Group, position: int) -> frozenset[int]:
    """The ranks that by the verdict have not called this collective, which their own records may not show."""
    if verdict is None or verdict.undecided or verdict.cause is not Cause.STALLED:
        return frozenset()
    return frozenset(verdict.culprit_ranks if (verdict.group, verdict.position) == (group, position) else ())


def _mark_failures(activity: Activity, evidence: Evidence) -> None:
    """Gloo records an operation that has failed as finished. Two things give it away."""
    if not activity.group.on_host:
        return
    records = activity.comparable()
    gone = (x.last for rank, x in records.items() if evidence.ranks[rank].exit and x.current and x.last != UNKNOWN)
    last_of_gone = min(gone, default=math.inf)
    for number, record in records.items():
        rank = evidence.ranks[number]
        # It needs every member, and one has ended without calling it.
        failed = [x for x in record.collectives if x.position > last_of_gone and x.call.operation in NEEDS_EVERYONE]
        # It is the rank's last operation, and its line has raised the backend's error.
        if rank.failure and rank.failure.from_peer and (place := user_frame(rank.failure.frames)):
            failed += [x for x in record.collectives[-1:] if x is rank.entries[-1] and user_frame(x.frames) == place]
        record.failed_from = min((entry.position for entry in failed), default=math.inf)


def _sort_entries(entries: tuple[Entry, ...], records: list[Record]) -> None:
    """Puts each entry into its group's record. This loop sees every entry of the job, so it must stay cheap."""
    known = range(len(records))
    for entry in entries:
        if entry.group not in known:
            continue
        record, position = records[entry.group], entry.position
        if position > 0 and entry.call.operation not in _TRANSFERS:
            record.collectives.append(entry)
            if position > record.last:
                record.last = position
            if not entry.done and not 0 < record.outstanding < position:
                record.outstanding = position
        elif not entry.done:
            record.transfers.append(entry)
