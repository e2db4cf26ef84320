"""Cycles in which some ranks split or destroy a group while others wait in one of its collectives.

On NCCL both calls need every member, as a collective does, but they leave no Flight Recorder entry.
"""

from collections.abc import Sequence
from dataclasses import replace

from stallwatch.diagnosis import creation
from stallwatch.diagnosis.activity import raised
from stallwatch.diagnosis.view import Finding, JobView, Origin, fold_sides, outvoted
from stallwatch.diagnosis.waits import Operation, WaitGraph
from stallwatch.diagnosis.wording import UNDECIDED, ranks_are
from stallwatch.model.evidence import Wait
from stallwatch.model.frames import user_frame
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import sentence
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, WaitKind

_DESTROY_ADVICE = "Make every rank call the same collectives before destroy_process_group, even after an error."


def blame_group_call(job: JobView, graph: WaitGraph, cycles: Sequence[list[int]]) -> Finding | None:
    """The finding for such a cycle, or None if the cycles are of another kind."""
    inside = {rank for cycle in cycles for rank in cycle}
    for operation in graph.operations:
        is_collective = operation.group and operation.members is None and operation.position
        if not (is_collective and operation.late and inside.issuperset(operation.late)):
            continue
        # If the late ranks have no unfinished work of their own, this is where the ranks first differed.
        waits = [job.ranks[rank].wait for rank in operation.late if graph.gpu_blockers[rank] is None]
        if len(waits) == len(operation.late) and (wait := waits[0]):
            if all(each and each.kind is WaitKind.DESTROY for each in waits):
                return _against_destroy(job, graph, operation)
            if all(each and each.parent and each.parent == operation.group for each in waits):
                return _against_split(job, graph, operation, wait)
    return None


def _against_destroy(job: JobView, graph: WaitGraph, operation: Operation) -> Finding:
    leavers, waiters = list(operation.late), operation.waiters
    origins = _origins(job, operation)
    failing = [rank for rank in (*leavers, *waiters) if raised(job.ranks[rank])]
    outliers = failing if 0 < len(failing) < len(origins) else outvoted([leavers, waiters])
    if outliers is None and all(_is_new_line(job, rank, origins[rank]) for rank in waiters):
        outliers = waiters
    summary = (
        f"{ranks_are(waiters)} waiting for {name_ranks(leavers)} in {operation.in_sentence}. "
        f"{sentence(name_ranks(leavers))} called destroy_process_group instead."
    )
    verdict = Verdict(Cause.DEADLOCK, False, summary, advice=_DESTROY_ADVICE)
    return _finding(graph, operation, verdict, "destroy_process_group", origins, outliers)


def _against_split(job: JobView, graph: WaitGraph, operation: Operation, wait: Wait) -> Finding | None:
    splitters, waiters = list(operation.late), operation.waiters
    created = min(job.ranks[rank].groups_created for rank in splitters)
    if any(job.ranks[rank].groups_created >= created for rank in waiters):
        return None
    outliers = outvoted([splitters, waiters])
    if outliers is None and wait.group and not any(rank in wait.group.members for rank in waiters):
        outliers = waiters  # the usual mistake: ranks outside the new group skip the call
    summary = (
        f"{sentence(name_ranks(splitters))} called new_group, but {name_ranks(waiters)} called "
        f"{operation.in_sentence}. When init_process_group is given a device_id, new_group waits for every rank, "
        "even those outside the new group."
    )
    # A rank whose Python code is still running could make the call later, so each must be seen waiting.
    is_seen = all(job.ranks[rank].wait or job.ranks[rank].at_device_sync for rank in waiters)
    verdict = Verdict(
        Cause.MISMATCH, job.evidence.settled and wait.observed and is_seen, summary, advice=creation.ADVICE
    )
    return _finding(graph, operation, verdict, "new_group", _origins(job, operation), outliers)


def _origins(job: JobView, operation: Operation) -> dict[int, Origin]:
    origins = {rank: Origin(job.ranks[rank].stack) for rank in operation.late}
    return origins | {rank: job.waiting_origin(rank, operation.group, False) for rank in operation.waiters}


def _is_new_line(job: JobView, rank: int, origin: Origin) -> bool:
    """Whether the rank has finished operations before, and called none of them from this line."""
    places = {user_frame(entry.frames) for entry in job.ranks[rank].entries if entry.done}
    return bool(places) and not origin.approximate and user_frame(origin.stack) not in places


def _finding(
    graph: WaitGraph,
    operation: Operation,
    verdict: Verdict,
    call: str,
    origins: dict[int, Origin],
    outliers: list[int] | None,
) -> Finding:
    verdict = replace(
        verdict,
        summary=verdict.summary if outliers else f"{verdict.summary} {UNDECIDED}",
        undecided=not outliers,
        group=operation.group,
        sides=fold_sides((r, call if r in operation.late else operation.what, "", x.stack) for r, x in origins.items()),
        waits=graph.listing(outliers or origins),
    )
    culprits = {rank: origins.pop(rank) for rank in outliers or list(origins)}
    return Finding(verdict, culprits, origins)
