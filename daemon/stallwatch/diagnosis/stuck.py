"""Operations that every member has called and that do not finish. The fault is in a GPU, a driver or the network."""

from collections.abc import Sequence

from stallwatch.diagnosis.activity import faults_of, has_error
from stallwatch.diagnosis.view import Finding, JobView, Origin
from stallwatch.diagnosis.waits import Operation, WaitGraph
from stallwatch.diagnosis.wording import ranks_are
from stallwatch.model.ranks import name_ranks
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import BackendError, Cause, WaitKind


def find_stuck(job: JobView, graph: WaitGraph, operations: Sequence[Operation]) -> Finding:
    """The finding for operations that do not finish. It names a culprit only if some sign points to one."""
    main = max(operations, key=lambda operation: len(operation.waiters))
    culprits, why = _pick_culprits(job, main, operations)
    origins = graph.waiting_origins(main)
    called = "It" if main.late else "Every rank that takes part has called it, but it"
    verdict = Verdict(
        Cause.STUCK,
        proven=False,
        summary=f"{ranks_are(main.waiters)} waiting in {main.in_sentence}. {called} does not finish."
        + (why if culprits else " The evidence does not point to one rank."),
        undecided=not culprits,
        group=main.group,
        position=main.position,
        sides=graph.waiting_sides(operations),
        waits=graph.listing(main.waiters),
    )

    def origin(rank: int) -> Origin:
        if rank not in origins and origins and job.ranks[rank].driver_hung:
            return Origin(next(iter(origins.values())).stack, approximate=True)  # its own entries cannot be read
        return origins.get(rank) or Origin(job.ranks[rank].stack)

    return Finding(verdict, {rank: origin(rank) for rank in sorted(set(culprits))})


def _pick_culprits(job: JobView, main: Operation, operations: Sequence[Operation]) -> tuple[list[int], str]:
    """The ranks that the strongest sign points to, and a sentence about the sign unless `explain` will add one."""
    members = {rank for x in operations for rank in x.participants}
    involved = [job.ranks[rank] for rank in sorted(members) if rank in job.ranks]
    not_started, in_launch = _not_started(job, main), _alone_in_launch(job, main)
    no_watchdog = _if_few([x.rank for x in involved if x.watchdog_silent], len(involved))
    left_behind = [x.waiters[0] for x in operations if _has_finished_elsewhere(x)]
    signs = (
        ([x.rank for x in involved if any(not fault.node_wide for fault in faults_of(x))], ""),
        ([x.rank for x in involved if x.driver_hung], ""),
        ([x.rank for x in involved if faults_of(x)], ""),
        ([x.rank for x in involved if x.stopped], ""),
        (_if_few([x.rank for x in involved if has_error(x, BackendError.NETWORK)], len(involved)), ""),
        (
            no_watchdog,
            f" PyTorch's NCCL watchdog thread has stopped only on {name_ranks(no_watchdog)}, which is a sign of a hung "
            "GPU driver.",
        ),
        (not_started, f" It has started on the other GPUs, but not on {name_ranks(not_started)}."),
        (left_behind, f" The rest of the group has moved on without {name_ranks(left_behind)}."),
        (in_launch, f" Only {name_ranks(in_launch)} is still inside the call that sends it to the GPU."),
    )
    return next((sign for sign in signs if sign[0]), ([], ""))


def _if_few(ranks: list[int], among: int) -> list[int]:
    """The ranks, unless they are the majority: a sign that most ranks show points to none of them."""
    return ranks if 2 * len(ranks) <= among else []


def _has_finished_elsewhere(operation: Operation) -> bool:
    group = operation.group
    return len(operation.waiters) == 1 and operation.members is None and group is not None and len(group.members) > 2


def _not_started(job: JobView, operation: Operation) -> list[int]:
    """Ranks whose GPU has not started a collective that others have, because it is stuck in an earlier kernel.

    The start is recorded only with TORCH_NCCL_ENABLE_TIMING=1.
    """
    if operation.group is None or operation.members:
        return []
    histories = job.histories.get(operation.group, {})
    started = {
        rank: x.open_collectives[0].started
        for rank in operation.waiters
        if (x := histories.get(rank)) and x.open_collectives
    }
    return [rank for rank in started if not started[rank]] if any(started.values()) else []


def _alone_in_launch(job: JobView, operation: Operation) -> list[int]:
    """The one rank that is still inside the call, if all others have returned from it.

    An NCCL call returns at once unless the driver blocks it. A barrier and a group's first collective are left out,
    because they block on every rank.
    """
    if operation.group is None or operation.group.on_host or operation.name == "barrier" or operation.position <= 1:
        return []
    waits = {rank: job.ranks[rank].wait for rank in operation.waiters}
    blocked = [rank for rank, wait in waits.items() if wait and wait.kind is WaitKind.COLLECTIVE]
    went_on = [rank for rank in waits if job.ranks[rank].at_device_sync]
    return blocked if len(blocked) == 1 and went_on and len(went_on) == len(waits) - 1 else []
