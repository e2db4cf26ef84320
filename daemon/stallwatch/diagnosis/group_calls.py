"""Cycles in which some ranks split or destroy a group while others wait in one of its collectives.

On NCCL both calls need every member, as a collective does, but no recorder shows them.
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
    inside = {rank for cycle in cycles for rank in cycle}
    for operation in graph.operations:
        is_collective = operation.group and operation.members is None and operation.position
        if not (is_collective and operation.late and inside.issuperset(operation.late)):
            continue
        # Those who are late have nothing open themselves, so this is where the ranks parted.
        waits = [job.ranks[rank].wait for rank in operation.late if graph.heads[rank] is None]
        if len(waits) == len(operation.late) and (wait := waits[0]):
            if all(each and each.kind is WaitKind.DESTROY for each in waits):
                return _against_destroy(job, graph, operation)
            if all(each and each.parent and each.parent == operation.group for each in waits):
                return _against_split(job, graph, operation, wait)
    return None


def _against_destroy(job: JobView, graph: WaitGraph, operation: Operation) -> Finding:
    leavers, issuers = list(operation.late), operation.waiters
    origins = _origins(job, operation)
    failing = [rank for rank in (*leavers, *issuers) if raised(job.ranks[rank])]
    odd = failing if 0 < len(failing) < len(origins) else outvoted([leavers, issuers])
    if odd is None and all(_is_new_line(job, rank, origins[rank]) for rank in issuers):
        odd = issuers
    summary = (
        f"{ranks_are(issuers)} waiting for {name_ranks(leavers)} in {operation.in_sentence}. "
        f"{sentence(name_ranks(leavers))} called destroy_process_group instead."
    )
    verdict = Verdict(Cause.DEADLOCK, False, summary, advice=_DESTROY_ADVICE)
    return _finding(graph, operation, verdict, "destroy_process_group", origins, odd)


def _against_split(job: JobView, graph: WaitGraph, operation: Operation, wait: Wait) -> Finding | None:
    splitters, issuers = list(operation.late), operation.waiters
    created = min(job.ranks[rank].groups_created for rank in splitters)
    if any(job.ranks[rank].groups_created >= created for rank in issuers):
        return None
    odd = outvoted([splitters, issuers])
    if odd is None and wait.group and not any(rank in wait.group.members for rank in issuers):
        odd = issuers  # the usual mistake: ranks outside the new group skip the call
    summary = (
        f"{sentence(name_ranks(splitters))} called new_group, but {name_ranks(issuers)} called "
        f"{operation.in_sentence}. When init_process_group is given a device_id, new_group waits for every rank, "
        "even those outside the new group."
    )
    # A host that runs on could still make the call, so the issuers must be seen to wait.
    is_seen = all(job.ranks[rank].wait or job.ranks[rank].at_device_sync for rank in issuers)
    verdict = Verdict(
        Cause.MISMATCH, job.evidence.settled and wait.observed and is_seen, summary, advice=creation.ADVICE
    )
    return _finding(graph, operation, verdict, "new_group", _origins(job, operation), odd)


def _origins(job: JobView, operation: Operation) -> dict[int, Origin]:
    origins = {rank: Origin(job.ranks[rank].stack) for rank in operation.late}
    return origins | {rank: job.waiting_origin(rank, operation.group, False) for rank in operation.waiters}


def _is_new_line(job: JobView, rank: int, origin: Origin) -> bool:
    """Whether the rank has a past, and none of its finished operations came from this line."""
    places = {user_frame(entry.frames) for entry in job.ranks[rank].entries if entry.done}
    return bool(places) and not origin.approximate and user_frame(origin.stack) not in places


def _finding(
    graph: WaitGraph,
    operation: Operation,
    verdict: Verdict,
    call: str,
    origins: dict[int, Origin],
    odd: list[int] | None,
) -> Finding:
    verdict = replace(
        verdict,
        summary=verdict.summary if odd else f"{verdict.summary} {UNDECIDED}",
        undecided=not odd,
        group=operation.group,
        sides=fold_sides((r, call if r in operation.late else operation.what, "", x.stack) for r, x in origins.items()),
        waits=graph.listing(odd or origins),
    )
    culprits = {rank: origins.pop(rank) for rank in odd or list(origins)}
    return Finding(verdict, culprits, origins)
