"""Finds members of a group that made different calls at the same position."""

import signal
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from stallwatch.diagnosis.activity import raised
from stallwatch.diagnosis.branches import is_under_linted_guard, source_line
from stallwatch.diagnosis.view import Finding, History, JobView, Origin, fold_sides, outvoted
from stallwatch.diagnosis.wording import UNDECIDED, operation_in_sentence, operation_in_table
from stallwatch.model.collectives import COALESCED, UNKNOWN, Call, Entry, Group, Signature
from stallwatch.model.frames import user_frame
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import counted, sentence
from stallwatch.model.verdict import Quote, Side, Verdict, WaitsFor
from stallwatch.model.vocabulary import Cause, WaitKind

_position_and_call = itemgetter(1, 2)
_MIN_EARLIER_CALLS = 3  # a line needs this many earlier calls to have a usual size
_MAX_VARIANTS = 8
_CORRUPT_NOTE = "The collective finished, so nothing hung. But its result is wrong, and so is all that depends on it."


class _Options(NamedTuple):
    """The arguments of a collective that the Flight Recorder does not keep."""

    root: int = UNKNOWN
    reduce_op: str = ""

    def __str__(self) -> str:
        return f"{'' if self.root == UNKNOWN else f'root {self.root}'} {self.reduce_op}".strip()


@dataclass(frozen=True)
class _Conflict:
    """A position in a group at which the members' calls differ."""

    group: Group
    position: int
    entries: Mapping[int, Entry]
    variants: tuple[list[int], ...]  # the ranks that made each of the different calls, the fewest first
    options: Mapping[int, _Options]  # only where these are what differs
    roots: Mapping[int, int] = field(default_factory=dict)


@lru_cache(maxsize=1 << 14)
def signature_of(call: Call, on_host: bool) -> Signature:
    return call.signature(on_host)


def find_mismatch(job: JobView) -> Finding | None:
    """A mismatch that is proven by the entries, or by the roots that the hook saw."""
    conflicts = [
        conflict
        for group, cohort in job.cohorts()
        if group.traits.tested and (conflict := _proven_conflict(job, group, cohort))
    ]
    return _finding(job, conflicts, proven=True) if conflicts else _size_behind_abort(job)


def suspect_mismatch(job: JobView) -> Finding | None:
    """A mismatch that would explain a stuck operation, but whose positions or arguments may be misleading."""
    conflicts = [conflict for group, cohort in job.cohorts() if (conflict := _suspected_conflict(job, group, cohort))]
    return _finding(job, conflicts, proven=False) if conflicts else None


def _finding(job: JobView, conflicts: list[_Conflict], proven: bool) -> Finding:
    outliers = [_wrong_ranks(job, conflict) for conflict in conflicts]
    # One whose culprits are known comes first. The others then add culprits only if theirs are known too.
    order = sorted(range(len(conflicts)), key=lambda i: (outliers[i] is None, -len(conflicts[i].entries)))
    main, decided = conflicts[order[0]], outliers[order[0]] is not None
    culprits = {}
    for index in reversed(order):
        for rank in outliers[index] or (() if decided else conflicts[index].entries):
            culprits[rank] = job.origin(rank, conflicts[index].entries[rank])
    origins = job.origins(main.entries)
    notes = [
        f"Group {conflicts[i].group.label} also has a mismatch, at collective #{conflicts[i].position:,}."
        for i in order[1:6]
    ]
    finished = all(entry.done for entry in main.entries.values())
    if aborted := _aborted(job, main.group):
        is_to_blame = decided and set(aborted) <= set(culprits)
        notes.insert(
            0, f"Gloo then aborted {name_ranks(aborted)} with SIGABRT." if is_to_blame else abort_note(aborted)
        )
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
        quotes=_first_divergence(job, main, outliers[order[0]]),
        notes=tuple(notes),
    )
    return Finding(verdict, culprits, {rank: origin for rank, origin in origins.items() if rank not in culprits})


def abort_note(aborted: list[int]) -> str:
    """The note that a rank which gloo aborted may be the victim of a size mismatch."""
    return (
        f"SIGABRT killed {name_ranks(aborted)}. Gloo aborts a rank that receives more data than it expects, so the "
        "mistake may be on the rank that sent the data."
    )


def _proven_conflict(job: JobView, group: Group, cohort: Mapping[int, History]) -> _Conflict | None:
    """The group's earliest conflict that can be trusted and has not been reported."""
    conflicts = []
    for conflict in _differing_positions(group, cohort):
        finished = all(entry.done for entry in conflict.entries.values())
        kernels = {
            "all_reduce" if x.call.operation == "barrier" else x.call.operation for x in conflict.entries.values()
        }
        if finished and not group.on_host and len(kernels) > 1:
            return None  # different kernels seldom finish together, so graph capture may have shifted some numbers
        if not (finished and group in job.evidence.reported):
            conflicts.append(conflict)
    return conflicts[0] if conflicts else _conflict_over_roots(group, cohort)


def _suspected_conflict(job: JobView, group: Group, cohort: Mapping[int, History]) -> _Conflict | None:
    hanging = (x for x in _differing_positions(group, cohort) if not any(entry.done for entry in x.entries.values()))
    return next(hanging, None) or _conflict_over_arguments(job, group, cohort)


def _differing_positions(group: Group, cohort: Mapping[int, History]) -> Iterator[_Conflict]:
    disputed = _disputed_positions(group, cohort)
    by_position: dict[int, dict[int, Entry]] = {position: {} for position in disputed}
    if disputed:
        for rank, history in cohort.items():
            for entry in history.collectives:
                if entry.position in by_position:
                    by_position[entry.position][rank] = entry
    for position, entries in by_position.items():
        signatures = {key: signature_of(call, group.on_host) for key, call in _calls(entries).items()}
        variants = _variants({rank: signatures[id(entry.call)] for rank, entry in entries.items()})
        if len(variants) > 1:
            yield _Conflict(group, position, entries, variants, {})


def _calls(entries: Mapping[int, Entry]) -> dict[int, Call]:
    """By id. Equal calls are usually one object, so there are few."""
    return {id(entry.call): entry.call for entry in entries.values()}


def _disputed_positions(group: Group, cohort: Mapping[int, History]) -> list[int]:
    # Equal calls are usually one object, so this set stays as small as one rank's history.
    distinct: dict[tuple[int, int], Call] = {}
    lists = {id(history.collectives): history.collectives for history in cohort.values()}
    if len(lists) == 1:
        return []
    for collectives in lists.values():
        for position, call in map(_position_and_call, collectives):
            distinct[position, id(call)] = call
    seen: dict[int, set[Signature]] = defaultdict(set)
    for (position, _), call in distinct.items():
        seen[position].add(signature_of(call, group.on_host))
    return sorted(
        position
        for position, signatures in seen.items()
        if position and len(signatures) > 1 and all(each.operation != COALESCED for each in signatures)
    )


def _conflict_over_roots(group: Group, cohort: Mapping[int, History]) -> _Conflict | None:
    """A collective that hangs, for which the members named different roots."""
    roots: dict[tuple[int, str], dict[int, int]] = defaultdict(dict)
    for rank, history in cohort.items():
        for root in history.state.roots:
            roots[root.position, root.operation][rank] = root.rank
    for (position, operation), given in sorted(roots.items()):
        if len(set(given.values())) > 1:
            recorded = ((rank, entry) for rank in given for entry in cohort[rank].collectives)
            entries = {rank: x for rank, x in recorded if (x.position, x.call.operation) == (position, operation)}
            options = {rank: _Options(given[rank]) for rank in entries}
            if len(variants := _variants(options)) > 1 and any(history.open_collectives for history in cohort.values()):
                return _Conflict(group, position, entries, variants, options, given)
    return None


def _conflict_over_arguments(job: JobView, group: Group, cohort: Mapping[int, History]) -> _Conflict | None:
    """A collective whose blocked members show different roots or reduce ops in the variables of torch's frame."""
    by_position: dict[int, dict[int, _Options]] = defaultdict(dict)
    for rank, history in cohort.items():
        wait = job.ranks[rank].wait
        if wait and wait.kind is WaitKind.COLLECTIVE and wait.group == group and history.open_collectives:
            by_position[history.collectives[-1].position][rank] = _Options(wait.root, wait.reduce_op)
    for position, options in by_position.items():
        # Frames and entries are read one after the other, so they belong together only if the rank has not moved.
        are_known = _Options() not in options.values()
        if job.evidence.settled and group.on_host and are_known and len(variants := _variants(options)) > 1:
            return _Conflict(
                group, position, {rank: cohort[rank].collectives[-1] for rank in options}, variants, options
            )
    return None


def _variants(values: Mapping[int, Hashable]) -> tuple[list[int], ...]:
    """The ranks grouped by equal value, the smallest group first."""
    variants: dict[Hashable, list[int]] = defaultdict(list)
    for rank, value in values.items():
        variants[value].append(rank)
    return tuple(sorted(variants.values(), key=lambda variant: (len(variant), variant)))


def _wrong_ranks(job: JobView, conflict: _Conflict) -> list[int] | None:
    """The ranks that made the wrong call, or None if that cannot be told. The first rule that applies decides.

    1. Ranks that made the call while handling an exception.
    2. Ranks that differ from the majority.
    3. Ranks that named a root which does not name itself.
    4. Ranks whose size or dtype differs from their earlier calls on that line.
    5. Ranks that made the call under a condition which, as lint finds, only some ranks meet.
    """
    raising = {rank for rank in conflict.entries if raised(job.ranks[rank])}
    not_raising = [variant for variant in conflict.variants if not raising.issuperset(variant)]
    if len(not_raising) == 1:
        # Ranks that came here through an exception are wrong even if they are the majority.
        return sorted(conflict.entries.keys() - not_raising[0])
    histories = job.histories[conflict.group]
    yet_to_call = sum(
        rank not in conflict.entries and history.issued < conflict.position and job.ranks[rank].exit is None
        for rank, history in histories.items()
    )
    if outliers := outvoted(conflict.variants, yet_to_call):
        return outliers
    if (
        len(with_own_root := [variant for variant in conflict.variants if conflict.roots.get(variant[0]) in variant])
        == 1
    ):
        return sorted(conflict.entries.keys() - with_own_root[0])  # the others name a root that is not acting as one
    unusual = [
        variant
        for variant in conflict.variants
        if all(_has_unusual_size(job, rank, conflict.entries[rank]) for rank in variant)
    ]
    if len(unusual) == len(conflict.variants) - 1:
        return sorted(rank for variant in unusual for rank in variant)
    stacks = ((variant, conflict.entries[variant[0]].frames) for variant in conflict.variants[:_MAX_VARIANTS])
    guarded = [variant for variant, stack in stacks if is_under_linted_guard(job.evidence.sources, stack)]
    if len(guarded) == len(conflict.variants) - 1:
        return sorted(rank for variant in guarded for rank in variant)
    return None


def _has_unusual_size(job: JobView, rank: int, entry: Entry) -> bool:
    """Whether every earlier call from this line had the same size and dtype, and this call has another."""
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
    usual = set(earlier)
    return (
        bool(entry.frames)
        and len(earlier) >= _MIN_EARLIER_CALLS
        and len(usual) == 1
        and usual != {signature_of(entry.call, on_host)}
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
    """A size mismatch in which gloo aborted the other side before its entries could be read.

    It is recognised by the last call of every surviving rank having an unusual size.
    """
    if not any(each.exit and each.exit.signal == signal.SIGABRT for each in job.ranks.values()):
        return None
    for group, cohort in job.cohorts():
        aborted = _aborted(job, group)
        last = {
            rank: history.collectives[-1]
            for rank, history in cohort.items()
            if history.collectives and rank not in aborted
        }
        if not (aborted and last and len(last) <= len(aborted)):
            continue
        if all(_has_unusual_size(job, rank, entry) for rank, entry in last.items()):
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


def _describe_call(conflict: _Conflict, rank: int, with_arguments: bool) -> str:
    call = conflict.entries[rank].call
    arguments = str(conflict.options.get(rank) or (call.arguments if with_arguments else ""))
    elements = signature_of(call, conflict.group.on_host).elements
    if with_arguments and not conflict.options and len(call.inputs) > 1 and elements != UNKNOWN:
        # Only the first tensor is printed, and it may be the same on both sides.
        arguments += f" ({counted(elements, 'element')} in all)"
    return f"{call.operation} with {arguments}" if arguments else call.operation


def _summary(conflict: _Conflict, decided: bool) -> str:
    same_operation = len({entry.call.operation for entry in conflict.entries.values()}) < len(conflict.variants)
    calls = [
        f"{name_ranks(variant)} called {_describe_call(conflict, variant[0], same_operation)}"
        for variant in conflict.variants[-4:]
    ]
    where = operation_in_sentence("collective", conflict.position, conflict.group)
    text = f"The ranks disagree at {where}. {sentence(', '.join(calls[:-1]))}, but {calls[-1]}."
    return text if decided else f"{text} {UNDECIDED}"


def _sides(conflict: _Conflict, origins: Mapping[int, Origin]) -> tuple[Side, ...]:
    arguments = {key: call.arguments for key, call in _calls(conflict.entries).items()}
    sides = fold_sides(
        (
            rank,
            entry.call.operation,
            f"{arguments[id(entry.call)]} {conflict.options.get(rank, '')}".strip(),
            origins[rank].stack,
        )
        for rank, entry in conflict.entries.items()
    )
    absent = tuple(rank for rank in conflict.group.members if rank not in conflict.entries)
    return (*sides, Side(absent, "no call recorded", has_no_entry=True)) if absent else sides


def _waits(conflict: _Conflict) -> tuple[WaitsFor, ...]:
    return tuple(
        WaitsFor(
            tuple(variant),
            tuple(sorted(conflict.entries.keys() - variant)),
            operation_in_table(conflict.entries[variant[0]].call.operation, conflict.position, conflict.group),
        )
        for variant in conflict.variants[-4:]
    )


def _first_divergence(job: JobView, conflict: _Conflict, outliers: list[int] | None) -> tuple[Quote, ...]:
    """A quote of the collective from which on the two sides have been calling from different lines."""
    usual = conflict.variants[-1][0]
    if not outliers or usual in outliers:
        return ()
    histories = job.histories[conflict.group]
    theirs = {entry.position: user_frame(entry.frames) for entry in histories[usual].collectives}
    first = None
    for entry in reversed(
        [entry for entry in histories[outliers[0]].collectives if entry.position < conflict.position]
    ):
        place, other = user_frame(entry.frames), theirs.get(entry.position)
        if place is None or other is None or place == other:
            break
        claim = (
            f"The ranks have been on different lines since collective #{entry.position:,}. Rank {usual} called it at "
            f"{other}, and rank {outliers[0]} called it here"
        )
        first = Quote(claim, place, source_line(job.evidence.sources, place))
    return (first,) if first else ()
