"""Members of a group that issued different things at the same position."""

import signal
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from stallwatch.diagnosis.activity import raised
from stallwatch.diagnosis.branches import source_line
from stallwatch.diagnosis.view import Finding, JobView, Origin, Track, fold_sides, outvoted
from stallwatch.diagnosis.wording import UNDECIDED, operation_in_sentence, operation_in_table
from stallwatch.model.collectives import COALESCED, UNKNOWN, Call, Entry, Group, Signature
from stallwatch.model.frames import user_frame
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import counted, sentence
from stallwatch.model.verdict import Quote, Side, Verdict, WaitsFor
from stallwatch.model.vocabulary import Cause, WaitKind

_position_and_call = itemgetter(1, 2)
_HABIT = 3  # earlier calls from one line that make its size a habit
_CORRUPT_NOTE = "The collective finished, so nothing hung. But its result is wrong, and so is all that depends on it."


class _Options(NamedTuple):
    """The arguments of a collective that the Flight Recorder does not keep."""

    root: int = UNKNOWN
    reduce_op: str = ""

    def __str__(self) -> str:
        return f"{'' if self.root == UNKNOWN else f'root {self.root}'} {self.reduce_op}".strip()


@dataclass(frozen=True)
class _Split:
    group: Group
    position: int
    entries: Mapping[int, Entry]
    camps: tuple[list[int], ...]
    extras: Mapping[int, _Options]  # only where these are what differs
    roots: Mapping[int, int] = field(default_factory=dict)


@lru_cache(maxsize=1 << 14)
def signature_of(call: Call, on_host: bool) -> Signature:
    return call.signature(on_host)


def find_mismatch(job: JobView) -> Finding | None:
    """One that the recorded entries, or the roots that the hook saw, prove."""
    splits = [
        split for group, cohort in job.cohorts() if group.traits.tested and (split := _proven_split(job, group, cohort))
    ]
    return _finding(job, splits, proven=True) if splits else _size_behind_abort(job)


def suspect_mismatch(job: JobView) -> Finding | None:
    """One that would explain an operation that does not finish, but rests on numbers or arguments that may mislead."""
    splits = [split for group, cohort in job.cohorts() if (split := _suspected_split(job, group, cohort))]
    return _finding(job, splits, proven=False) if splits else None


def _finding(job: JobView, splits: list[_Split], proven: bool) -> Finding:
    odd = [_odd_ranks(job, split) for split in splits]
    # A decided split comes first; the others add culprits only if they are decided too.
    order = sorted(range(len(splits)), key=lambda i: (odd[i] is None, -len(splits[i].entries)))
    main, decided = splits[order[0]], odd[order[0]] is not None
    culprits = {}
    for index in reversed(order):
        for rank in odd[index] or (() if decided else splits[index].entries):
            culprits[rank] = job.origin(rank, splits[index].entries[rank])
    origins = {rank: job.origin(rank, entry) for rank, entry in main.entries.items()}
    notes = [
        f"Group {splits[i].group.label} also has a mismatch, at collective #{splits[i].position:,}." for i in order[1:6]
    ]
    finished = all(entry.done for entry in main.entries.values())
    if aborted := _aborted(job, main.group):
        notes.insert(0, abort_note(aborted))
    elif finished and not any(r.failure for r in job.ranks.values()):
        notes.insert(0, _CORRUPT_NOTE)
    verdict = Verdict(
        Cause.MISMATCH,
        proven=proven,
        summary=_summary(main, decided),
        undecided=not decided,
        group=main.group,
        position=main.position,
        finished=finished,
        sides=_sides(main, origins),
        waits=() if finished else _waits(main),
        quotes=_drift(job, main, odd[order[0]]),
        notes=tuple(notes),
    )
    return Finding(verdict, culprits, {rank: origin for rank, origin in origins.items() if rank not in culprits})


def abort_note(aborted: list[int]) -> str:
    return (
        f"SIGABRT killed {name_ranks(aborted)}. Gloo aborts a rank that receives more data than it expects, so the "
        "mistake may be on the rank that sent the data."
    )


def _proven_split(job: JobView, group: Group, cohort: Mapping[int, Track]) -> _Split | None:
    splits = []
    for split in _differing_positions(group, cohort):
        finished = all(entry.done for entry in split.entries.values())
        kernels = {"all_reduce" if x.call.operation == "barrier" else x.call.operation for x in split.entries.values()}
        if finished and not group.on_host and len(kernels) > 1:
            return None  # different kernels seldom finish together, so graph capture may have shifted some numbers
        if not (finished and group in job.evidence.reported):
            splits.append(split)
    return splits[0] if splits else _split_over_roots(group, cohort)


def _suspected_split(job: JobView, group: Group, cohort: Mapping[int, Track]) -> _Split | None:
    hanging = (x for x in _differing_positions(group, cohort) if not any(entry.done for entry in x.entries.values()))
    return next(hanging, None) or _split_over_arguments(job, group, cohort)


def _differing_positions(group: Group, cohort: Mapping[int, Track]) -> Iterator[_Split]:
    disputed = _disputed_positions(group, cohort)
    by_position: dict[int, dict[int, Entry]] = {position: {} for position in disputed}
    if disputed:
        for rank, track in cohort.items():
            for entry in track.collectives:
                if entry.position in by_position:
                    by_position[entry.position][rank] = entry
    for position, entries in by_position.items():
        camps = _camps({rank: signature_of(entry.call, group.on_host) for rank, entry in entries.items()})
        if len(camps) > 1:
            yield _Split(group, position, entries, camps, {})


def _disputed_positions(group: Group, cohort: Mapping[int, Track]) -> list[int]:
    # Equal calls are usually one object, so this set stays as small as one rank's history.
    distinct: dict[tuple[int, int], Call] = {}
    for track in cohort.values():
        for position, call in map(_position_and_call, track.collectives):
            distinct[position, id(call)] = call
    seen: dict[int, set[Signature]] = defaultdict(set)
    for (position, _), call in distinct.items():
        seen[position].add(signature_of(call, group.on_host))
    return sorted(
        position
        for position, signatures in seen.items()
        if position and len(signatures) > 1 and all(each.operation != COALESCED for each in signatures)
    )


def _split_over_roots(group: Group, cohort: Mapping[int, Track]) -> _Split | None:
    """A collective that hangs, to which the members gave different roots."""
    roots: dict[tuple[int, str], dict[int, int]] = defaultdict(dict)
    for rank, track in cohort.items():
        for root in track.state.roots:
            roots[root.position, root.operation][rank] = root.rank
    for (position, operation), given in sorted(roots.items()):
        if len(set(given.values())) > 1:
            recorded = ((rank, entry) for rank in given for entry in cohort[rank].collectives)
            entries = {rank: x for rank, x in recorded if (x.position, x.call.operation) == (position, operation)}
            extras = {rank: _Options(given[rank]) for rank in entries}
            if len(camps := _camps(extras)) > 1 and any(track.open_collectives for track in cohort.values()):
                return _Split(group, position, entries, camps, extras, given)
    return None


def _split_over_arguments(job: JobView, group: Group, cohort: Mapping[int, Track]) -> _Split | None:
    """A rank that is blocked in a call shows its root and its reduce op in the variables of torch's frame."""
    by_position: dict[int, dict[int, _Options]] = defaultdict(dict)
    for rank, track in cohort.items():
        wait = job.ranks[rank].wait
        if wait and wait.kind is WaitKind.COLLECTIVE and wait.group == group and track.open_collectives:
            by_position[track.collectives[-1].position][rank] = _Options(wait.root, wait.reduce_op)
    for position, extras in by_position.items():
        # Frames and entries are read one after the other, so they belong together only on a rank at rest.
        are_known = _Options() not in extras.values()
        if job.evidence.settled and group.on_host and are_known and len(camps := _camps(extras)) > 1:
            return _Split(group, position, {rank: cohort[rank].collectives[-1] for rank in extras}, camps, extras)
    return None


def _camps(opinions: Mapping[int, Hashable]) -> tuple[list[int], ...]:
    camps: dict[Hashable, list[int]] = defaultdict(list)
    for rank, opinion in opinions.items():
        camps[opinion].append(rank)
    return tuple(sorted(camps.values(), key=lambda camp: (len(camp), camp)))


def _odd_ranks(job: JobView, split: _Split) -> list[int] | None:
    raising = {rank for rank in split.entries if raised(job.ranks[rank])}
    calm = [camp for camp in split.camps if not raising.issuperset(camp)]
    if len(calm) == 1:
        # Those who came here through an exception left the common path, however many they are.
        return sorted(split.entries.keys() - calm[0])
    tracks = job.tracks[split.group]
    to_come = sum(
        rank not in split.entries and track.issued < split.position and job.ranks[rank].exit is None
        for rank, track in tracks.items()
    )
    if odd := outvoted(split.camps, to_come):
        return odd
    if len(upheld := [camp for camp in split.camps if split.roots.get(camp[0]) in camp]) == 1:
        return sorted(split.entries.keys() - upheld[0])  # the others name a root that is not acting as one
    unusual = [camp for camp in split.camps if all(_breaks_habit(job, rank, split.entries[rank]) for rank in camp)]
    if len(unusual) == len(split.camps) - 1:
        return sorted(rank for camp in unusual for rank in camp)
    return None


def _breaks_habit(job: JobView, rank: int, entry: Entry) -> bool:
    """Whether this very call has always had one size and dtype, and now has another."""
    each = job.ranks[rank]
    on_host = each.groups[entry.group].group.on_host
    earlier = [
        signature_of(other.call, on_host)
        for other in each.entries
        if other.group == entry.group
        and other.position < entry.position
        and other.frames == entry.frames
        and other.call.operation == entry.call.operation
    ]
    habit = set(earlier)
    return (
        bool(entry.frames)
        and len(earlier) >= _HABIT
        and len(habit) == 1
        and habit != {signature_of(entry.call, on_host)}
    )


def _aborted(job: JobView, group: Group) -> list[int]:
    return [
        rank
        for rank, each in job.ranks.items()
        if group.on_host
        and each.exit
        and each.exit.signal == signal.SIGABRT
        and not each.failure
        and rank in group.members
    ]


def _size_behind_abort(job: JobView) -> Finding | None:
    """Gloo has aborted the only witnesses, and every survivor's last call has an unusual size."""
    if not any(each.exit and each.exit.signal == signal.SIGABRT for each in job.ranks.values()):
        return None
    for group, cohort in job.cohorts():
        aborted = _aborted(job, group)
        last = {
            rank: track.collectives[-1] for rank, track in cohort.items() if track.collectives and rank not in aborted
        }
        if not (aborted and last and len(last) <= len(aborted)):
            continue
        if all(_breaks_habit(job, rank, entry) for rank, entry in last.items()):
            origins = {rank: job.origin(rank, entry) for rank, entry in last.items()}
            entry = next(iter(last.values()))
            verdict = Verdict(
                Cause.MISMATCH,
                proven=True,
                summary=(
                    f"{sentence(name_ranks(last))} called {entry.call.operation} with {entry.call.arguments}. Every "
                    f"earlier call from that line had another size or dtype. Gloo then aborted {name_ranks(aborted)}."
                ),
                group=group,
                position=entry.position,
                sides=fold_sides((r, e.call.operation, e.call.arguments, origins[r].stack) for r, e in last.items()),
                notes=(abort_note(aborted),),
            )
            return Finding(verdict, origins)
    return None


def _describe_call(split: _Split, rank: int, with_arguments: bool) -> str:
    call = split.entries[rank].call
    arguments = str(split.extras.get(rank) or (call.arguments if with_arguments else ""))
    elements = signature_of(call, split.group.on_host).elements
    if with_arguments and not split.extras and len(call.inputs) > 1 and elements != UNKNOWN:
        # Only the first tensor is printed, and it may be the same on both sides.
        arguments += f" ({counted(elements, 'element')} in all)"
    return f"{call.operation} with {arguments}" if arguments else call.operation


def _summary(split: _Split, decided: bool) -> str:
    same_operation = len({entry.call.operation for entry in split.entries.values()}) < len(split.camps)
    deeds = [f"{name_ranks(camp)} called {_describe_call(split, camp[0], same_operation)}" for camp in split.camps[-4:]]
    where = operation_in_sentence("collective", split.position, split.group)
    text = f"The ranks disagree at {where}. {sentence(', '.join(deeds[:-1]))}, but {deeds[-1]}."
    return text if decided else f"{text} {UNDECIDED}"


def _sides(split: _Split, origins: Mapping[int, Origin]) -> tuple[Side, ...]:
    sides = fold_sides(
        (
            rank,
            entry.call.operation,
            f"{entry.call.arguments} {split.extras.get(rank, '')}".strip(),
            origins[rank].stack,
        )
        for rank, entry in split.entries.items()
    )
    absent = tuple(rank for rank in split.group.members if rank not in split.entries)
    return (*sides, Side(absent, "no call recorded", has_no_entry=True)) if absent else sides


def _waits(split: _Split) -> tuple[WaitsFor, ...]:
    return tuple(
        WaitsFor(
            tuple(camp),
            tuple(sorted(split.entries.keys() - camp)),
            operation_in_table(split.entries[camp[0]].call.operation, split.position, split.group),
        )
        for camp in split.camps[-4:]
    )


def _drift(job: JobView, split: _Split, odd: list[int] | None) -> tuple[Quote, ...]:
    """The start of the run of earlier positions that the two sides reached from different lines."""
    usual = split.camps[-1][0]
    if not odd or usual in odd:
        return ()
    tracks = job.tracks[split.group]
    theirs = {entry.position: user_frame(entry.frames) for entry in tracks[usual].collectives}
    first = None
    for entry in reversed([entry for entry in tracks[odd[0]].collectives if entry.position < split.position]):
        place, other = user_frame(entry.frames), theirs.get(entry.position)
        if place is None or other is None or place == other:
            break
        claim = (
            f"The ranks have been on different lines since collective #{entry.position:,}. Rank {usual} called it at "
            f"{other}, and rank {odd[0]} called it here"
        )
        first = Quote(claim, place, source_line(job.evidence.sources, place))
    return (first,) if first else ()
