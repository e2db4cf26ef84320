"""Chooses the culprit among ranks that are waiting for each other."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from stallwatch.diagnosis import creation
from stallwatch.diagnosis.activity import just_ran_out, raised
from stallwatch.diagnosis.view import Finding, JobView, Origin, fold_sides, outvoted
from stallwatch.diagnosis.waits import OPPOSITE, WaitGraph
from stallwatch.diagnosis.wording import ranks_are
from stallwatch.model.collectives import NEEDS_EVERYONE, Entry
from stallwatch.model.frames import user_frame
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import sentence
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, WaitKind

_NOT_PROVEN = (
    "This is not proven. stallwatch could not confirm that each of these ranks is blocked, or one of them has another "
    "thread that could still end the wait."
)
_HISTORY = 2000
_CONTEXT = 8


def blame_cycles(job: JobView, graph: WaitGraph, cycles: Sequence[list[int]]) -> Finding:
    """The finding for cycles of waits. Each cycle is given as the list of its ranks."""
    inside = sorted(rank for cycle in cycles for rank in cycle)
    origins = {rank: _origin(job, graph, rank) for rank, waits in graph.waits.items() if waits}
    choices = [_pick_culprits(job, graph, cycle, origins) for cycle in cycles]
    chosen = sorted(rank for ranks, _ in choices for rank in ranks)
    why = next((why for _, why in choices if why), "")
    creating = any(_kind(job, rank) is WaitKind.NEW_GROUP for rank in inside)
    proven = all(_is_observed(job, graph, cycle) for cycle in cycles)
    notes = [] if proven else [_NOT_PROVEN]
    if chosen:
        blame = f"{sentence(name_ranks(chosen))} {why}."
    elif not proven and all(_changed_order(job, graph, rank) is False for rank in inside):
        # The order is the one that has always worked, so one of them is not really blocked.
        blame = (
            "All of them called their operations in the usual order, so one is probably held up by something else. "
            "Compare their stacks."
        )
        inside_waits = Verdict(
            Cause.STALLED,
            False,
            f"{ranks_are(inside)} apparently waiting for each other. {blame}",
            undecided=True,
            waits=graph.listing(inside),
        )
        return Finding(inside_waits, {})
    else:
        blame = "The evidence does not point to one rank."
    verdict = Verdict(
        Cause.MISMATCH if creating else Cause.DEADLOCK,
        proven,
        summary=f"{ranks_are(inside)} waiting for each other, so none of them can continue. {blame}",
        undecided=not chosen,
        sides=fold_sides((rank, _blocked_in(graph, rank), "", origins[rank].stack) for rank in inside),
        waits=graph.listing(chosen or inside),
        notes=tuple(notes),
        advice=creation.ADVICE if creating else "",
    )
    culprits = {rank: origins.pop(rank) for rank in chosen or inside}
    return Finding(verdict, culprits, {rank: origins[rank] for rank in inside if rank in origins})


def _kind(job: JobView, rank: int) -> WaitKind | None:
    wait = job.ranks[rank].wait
    return wait.kind if wait else None


def _blocked_in(graph: WaitGraph, rank: int) -> str:
    """A rank is itself late for an operation that is queued behind the one that blocks its GPU."""
    return min((x for x in graph.waits[rank] if x.late), key=lambda x: rank in x.late).what


def _is_observed(job: JobView, graph: WaitGraph, cycle: list[int]) -> bool:
    """Whether a cycle is proven: two inspections found each rank blocked, with no other thread that could free it."""
    return job.evidence.settled and all(
        graph.gpu_blockers[rank] is None and not job.ranks[rank].threads and _surely_waits(job, graph, rank)
        for rank in cycle
    )


def _surely_waits(job: JobView, graph: WaitGraph, rank: int) -> bool:
    """Whether the rank's call cannot return until a late rank does something."""
    wait = job.ranks[rank].wait
    if wait is None or wait.parent or (wait.group and not wait.group.on_host):
        return False
    if wait.kind is WaitKind.COLLECTIVE:  # never a guess, even from an older hook that does not mark it as observed
        return wait.group is not None and all(
            x.position and x.group and (x.name in NEEDS_EVERYONE or len(x.group.members) == 2)
            for x in graph.waits[rank]
        )
    if not wait.observed:
        return False
    if wait.kind is not WaitKind.TRANSFER:
        return True
    if wait.group is None or len(wait.transfers) != 1:
        return False
    # The peer may have posted its half earlier, and the data may be on its way. Only the counts rule that out.
    transfer, histories = wait.transfers[0], job.histories.get(wait.group, {})
    mine, theirs = histories.get(rank), histories.get(transfer.peer)
    if not (mine and theirs and mine.state.all_transfers_seen and theirs.state.all_transfers_seen):
        return False
    answered = theirs.transfers(OPPOSITE.get(transfer.operation, ""), rank, transfer.tag)
    return mine.transfers(transfer.operation, transfer.peer, transfer.tag) > answered


def _blocking_entry(job: JobView, graph: WaitGraph, rank: int) -> Entry | None:
    """The entry of the operation that the rank is blocked in, if it has one."""
    each = job.ranks[rank]
    if graph.gpu_blockers[rank]:
        return graph.gpu_blockers[rank]
    if each.wait and each.wait.kind is not WaitKind.WORK:
        return each.entries[-1] if each.wait.kind is WaitKind.COLLECTIVE and each.entries else None
    return next((entry for entry in each.entries if not entry.done), None)


def _origin(job: JobView, graph: WaitGraph, rank: int) -> Origin:
    entry = _blocking_entry(job, graph, rank)
    return job.origin(rank, entry) if entry else Origin(job.ranks[rank].stack)


def _pick_culprits(
    job: JobView, graph: WaitGraph, cycle: list[int], origins: dict[int, Origin]
) -> tuple[list[int], str]:
    """The culprits of one cycle, and the words that say what they did. Both are empty if no rank stands out."""
    changed_order = {rank: _changed_order(job, graph, rank) for rank in cycle}
    changers = [rank for rank in cycle if changed_order[rank]] if False in changed_order.values() else []
    # The end of a loop that is longer than the buffer also looks like a new order, but on several ranks at once.
    is_guess = any(graph.gpu_blockers[rank] for rank in cycle)
    if (is_guess and len(changers) > 1) or not all(_is_mistake(job, graph, rank) for rank in changers):
        changers = []
    rules = (
        ([rank for rank in cycle if raised(job.ranks[rank])], "got there after an exception"),
        ([rank for rank in cycle if just_ran_out(job.ranks[rank])], "left the data loop early"),
        (changers, "called operations in a different order than in earlier steps"),
    )
    for ranks, why in rules:
        if 0 < len(ranks) < len(cycle):
            return ranks, why
    if is_guess or all(changed_order[rank] is False for rank in cycle):
        return [], ""
    # With no earlier steps to go by, compare all blocked ranks: the majority shows what was meant to happen.
    variants: dict[Hashable, list[int]] = defaultdict(list)
    for rank, origin in origins.items():
        operation = graph.waits[rank][0]
        variants[operation.name, operation.group and operation.group.description, user_frame(origin.stack)].append(rank)
    outliers = set(outvoted(variants.values()) or ()) if len(variants) == 2 else set()
    return (
        (sorted(outliers), "made a different call from most other ranks")
        if outliers < set(cycle) and outliers
        else ([], "")
    )


def _is_mistake(job: JobView, graph: WaitGraph, rank: int) -> bool:
    """Whether a change of order is this rank's mistake.

    An operation that is called only now and then, such as one for logging, changes the order too.
    """
    operation = next(operation for operation in graph.waits[rank] if operation.late)
    members = operation.participants
    absent, present = len(operation.late), len(members) - len(operation.late)
    *past, now = _operations_so_far(job, graph, rank)
    return absent > present or (absent == present and now not in past) or now in _repeating_part(past)


def _repeating_part(past: list[Hashable]) -> list[Hashable]:
    """The sequence of operations that repeats exactly throughout the later half of `past`, or an empty list."""
    for length in range(1, len(past) // 2 + 1):
        recent = past[-max(2 * length, len(past) // 2) :]
        if recent[length:] == recent[:-length]:
            return recent[-length:]
    return []


def _operations_so_far(job: JobView, graph: WaitGraph, rank: int) -> list[Hashable]:
    """The operations that the rank has called, ending with the one that blocks it. Empty if that has no entry."""
    entry, entries = _blocking_entry(job, graph, rank), job.ranks[rank].entries
    if entry is None:
        return []
    end = next(index for index in range(len(entries) - 1, -1, -1) if entries[index] is entry)
    return [(x.group, x.call.operation, x.call.peer) for x in entries[max(0, end - _HISTORY) : end + 1]]


def _changed_order(job: JobView, graph: WaitGraph, rank: int) -> bool | None:
    """Whether the blocking operation differs from what followed the same operations in earlier steps.

    Returns None if there is no earlier step to compare with.
    """
    if not (operations := _operations_so_far(job, graph, rank)):
        return None
    *past, now = operations
    best = 0
    followers: set[Hashable] = set()
    for index in range(1, len(past)):
        length = 0
        while length < min(index, _CONTEXT) and past[index - 1 - length] == past[-1 - length]:
            length += 1
        if length > best:
            best, followers = length, set()
        if length == best:
            followers.add(past[index])
    return now not in followers if best else None
