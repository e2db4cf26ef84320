"""Hangs whose cause lies outside the collectives: a file lock, a wrong world size, or a job that is wholly idle."""

from collections.abc import Sequence

from stallwatch.diagnosis.activity import holds_exception, without_followers
from stallwatch.diagnosis.blockers import describe
from stallwatch.diagnosis.view import Finding, JobView, Origin, fold_sides
from stallwatch.diagnosis.waits import Operation, WaitGraph
from stallwatch.diagnosis.wording import agree, ranks_are
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import duration, sentence
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, WaitKind


def find_wrong_world_size(job: JobView) -> Finding | None:
    """Every rank that the launcher started is waiting in init_process_group, for ranks that it did not start."""
    sizes = {each.launched_world_size for each in job.ranks.values()}
    launched, given = max(sizes, default=0), job.evidence.world_size
    are_waiting = all(each.wait and each.wait.kind is WaitKind.INIT for each in job.ranks.values())
    if len(sizes) != 1 or not 0 < launched < given or not are_waiting or len(job.evidence.ranks) != launched:
        return None
    if list(job.ranks) != list(range(launched)):
        return None
    origins = {rank: Origin(each.stack) for rank, each in job.ranks.items()}
    verdict = Verdict(
        Cause.STALLED,
        proven=False,
        summary=f"{sentence(name_ranks(origins))} called init_process_group with world_size={given}, but the launcher "
        f"set WORLD_SIZE={launched}. Nothing has started {name_ranks(range(launched, given))}.",
        sides=fold_sides((rank, "init_process_group", f"world_size={given}", x.stack) for rank, x in origins.items()),
        advice="Leave out the world_size argument, so that torch takes it from the launcher. If other processes are "
        "meant to join, check that they have started.",
    )
    return Finding(verdict, origins)


def blame_lock_holder(job: JobView, graph: WaitGraph, cycles: Sequence[list[int]]) -> Finding | None:
    """The finding for a cycle of waits that goes through a file lock, or None if the cycles have none."""
    inside = {rank for cycle in cycles for rank in cycle}
    locks = [x for x in graph.operations if x.is_lock and inside & set(x.late) and inside & set(x.waiters)]
    if not locks:
        return None
    holders = sorted(inside.intersection(rank for lock in locks for rank in lock.late))
    origins = {rank: _waiting_origin(job, graph, rank) for rank in sorted(inside)}
    lock, is_undecided = locks[0], len(holders) == len(inside)
    blocking = graph.waits[lock.late[0]][0]
    verdict = Verdict(
        Cause.DEADLOCK,
        proven=False,
        summary=f"{ranks_are(lock.late)} holding {lock.name}, and waiting in {blocking.in_sentence}. "
        f"{ranks_are(lock.waiters)} waiting for that lock, so {agree(lock.waiters, 'it', 'they')} cannot get there.",
        undecided=is_undecided,
        sides=fold_sides((rank, _waiting(graph.waits[rank][0]), "", x.stack) for rank, x in origins.items()),
        waits=graph.listing(holders),
        advice="Take the locks in the same order on every rank."
        if is_undecided
        else "Release the lock before the collective. The other ranks cannot call it while they wait for the lock.",
    )
    return Finding(verdict, {rank: origins[rank] for rank in holders})


def find_idle(job: JobView) -> Finding | None:
    """The finding for a job in which no rank works and none waits for another. No timeout would ever end it."""
    alive = [each for each in job.ranks.values() if each.exit is None]
    if not (job.evidence.idle and alive):
        return None
    failed = [each for each in alive if holds_exception(each)]
    suspects = failed or without_followers(alive)
    seconds = duration(min(each.still_s for each in alive))
    verdict = Verdict(
        Cause.STALLED,
        proven=False,
        summary=f"No rank has called a collective for {seconds}, and none is waiting in one, so no timeout will end "
        "the job.",
        undecided=not failed and len(suspects) == len(alive) > 1,
        sides=fold_sides((x.rank, describe(x.blocker) if x.blocker else "not moving", "", x.stack) for x in alive),
    )
    return Finding(verdict, {each.rank: Origin(each.stack) for each in suspects})


def _waiting(operation: Operation) -> str:
    return f"waiting {'for' if operation.is_lock else 'in'} {operation.what}"


def _waiting_origin(job: JobView, graph: WaitGraph, rank: int) -> Origin:
    operation = graph.waits[rank][0]
    return job.waiting_origin(rank, operation.group, bool(operation.members))
