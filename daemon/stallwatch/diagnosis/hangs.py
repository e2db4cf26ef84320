"""Finds the cause of a hang by following the waits to where they end.

They end at a rank that waits for nobody (stalled or lost), in a cycle (deadlock), or at an operation that nobody is
late for (stuck).
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from stallwatch.diagnosis.activity import faults_of, in_unrecorded_communication, is_busy_on_host, without_followers
from stallwatch.diagnosis.cycles import blame_cycles
from stallwatch.diagnosis.graph import sink_components
from stallwatch.diagnosis.group_calls import blame_group_call
from stallwatch.diagnosis.outside import blame_lock_holder
from stallwatch.diagnosis.stuck import find_stuck
from stallwatch.diagnosis.view import Finding, History, JobView, Origin, fold_sides, outvoted
from stallwatch.diagnosis.waits import OPPOSITE, Operation, WaitGraph
from stallwatch.diagnosis.wording import agree, ranks_are, ranks_have
from stallwatch.model.collectives import NEEDS_EVERYONE, UNKNOWN
from stallwatch.model.frames import user_frame
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import sentence
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, Presence

_Node = int | Operation
_MAX_HOSTS = 5


def find_hang(job: JobView, graph: WaitGraph) -> Finding | None:
    """What the waiting ranks are waiting for in the end, or None if no rank is waiting."""
    if graph.operations and any(each.driver_hung for each in job.ranks.values()):
        return find_stuck(job, graph, graph.operations)
    frozen = _frozen_ranks(job, graph)

    def successors(node: _Node) -> Iterable[_Node]:
        if isinstance(node, Operation):
            # A rank that has finished its part is not the peer of an unknown transfer.
            return [rank for rank in node.late if not (node.any_peer and rank in job.ranks and job.ranks[rank].exit)]
        return () if node in frozen else graph.waits.get(node, ())

    late: list[int] = []
    cycles, nobody_late = [], []
    starts: list[_Node] = [*graph.operations, *frozen]
    for part in sink_components(starts, successors):
        ranks = [node for node in part if isinstance(node, int)]
        if not ranks:
            nobody_late += [node for node in part if isinstance(node, Operation)]
        elif len(part) == 1:
            late += ranks
        elif unblocked := [rank for rank in ranks if _is_unblocked(job, graph, rank)]:
            late += unblocked  # unfinished work does not mean that the rank is blocked
        else:
            cycles.append(ranks)
    # A victim of another fault can look as if its own transfer were stuck, so "stuck" is considered last.
    late = [rank for rank in late if rank not in frozen]
    seen = [rank for rank in late if job.is_known(rank) or _is_seen_busy(job, rank)]
    unseen = _blamable(job, graph, set(late) - set(seen), others_known=bool(seen or frozen or cycles))
    if frozen:
        return _frozen_finding(job, graph, frozen, seen + unseen)
    if seen or unseen:
        return _late_finding(job, graph, sorted(seen + unseen))
    if cycles:
        special = blame_lock_holder(job, graph, cycles) or blame_group_call(job, graph, cycles)
        return special or blame_cycles(job, graph, cycles)
    if hidden := [operation for operation in nobody_late if operation.is_unseen]:
        return _unseen_finding(graph, hidden)
    return find_stuck(job, graph, nobody_late) if nobody_late else None


def _is_unblocked(job: JobView, graph: WaitGraph, rank: int) -> bool:
    """Whether a rank has unfinished operations but is busy with something else, so that it closes no cycle."""
    each = job.ranks[rank]
    if each.stopped or (each.failure and each.failure.uncaught):
        return True
    if any(operation.is_lock for operation in graph.waits.get(rank, ())):
        return False
    on_device = graph.gpu_blockers[rank] is not None or any(
        history.connecting for history in job.histories_of[rank].values()
    )
    return is_busy_on_host(each) if on_device else job.evidence.live and each.wait is None


def _is_seen_busy(job: JobView, rank: int) -> bool:
    """Whether a rank whose entries could not be read is visibly stopped or busy with something else."""
    return rank in job.ranks and (job.ranks[rank].stopped or is_busy_on_host(job.ranks[rank]))


def _frozen_ranks(job: JobView, graph: WaitGraph) -> set[int]:
    """Ranks whose GPU has a fault, or still shows collectives as unfinished that other ranks finished long ago."""
    frozen = {
        rank
        for rank, each in job.ranks.items()
        if graph.gpu_blockers[rank] and any(not fault.node_wide for fault in faults_of(each))
    }
    for group, cohort in job.cohorts():
        if group.on_host:
            continue
        furthest = max(history.finished for history in cohort.values())
        for rank, history in cohort.items():
            finished_elsewhere = [
                x for x in history.open_collectives if 0 < x.position <= furthest and x.call.operation in NEEDS_EVERYONE
            ]
            # One is not enough: when a ring breaks, some healthy members finish the collective and others do not.
            if len(finished_elsewhere) > 1 and job.is_known(rank):
                frozen.add(rank)
    return frozen


def _blamable(job: JobView, graph: WaitGraph, unseen: set[int], others_known: bool) -> list[int]:
    """Of the late ranks that left no evidence, those that are the only explanation for some wait."""
    blamed: set[int] = set()
    excused: set[int] = set()
    for operation in graph.operations:
        if operation.any_peer and others_known:
            continue
        if operation.late and unseen.issuperset(operation.late):
            if operation.members is None or not others_known:
                blamed.update(operation.late)
        elif not operation.any_peer:
            excused.update(operation.late)
    by_collective = {r for x in graph.operations if x.members is None and unseen.issuperset(x.late) for r in x.late}
    if others_known:
        return sorted(rank for rank in blamed - excused if _presence(job, rank) is not Presence.UNWATCHED)
    return sorted((by_collective & blamed) or blamed or unseen)


def _presence(job: JobView, rank: int) -> Presence:
    if rank in job.evidence.ranks:
        presence = job.evidence.ranks[rank].presence
        return Presence.UNWATCHED if presence is Presence.UNKNOWN else presence
    return Presence.UNWATCHED if job.evidence.live or not job.evidence.absence_is_evidence else Presence.WATCHED


def _waiting_for(graph: WaitGraph, ranks: Sequence[int]) -> list[Operation]:
    """The operations that are waiting for these ranks.

    Those that wait for no other rank come first, and among them those with the most waiters.
    """
    operations = dict.fromkeys(operation for rank in ranks for operation in graph.awaited.get(rank, ()))
    among = set(ranks)
    return sorted(operations, key=lambda x: (not among.issuperset(x.late), -len(x.waiters), x.position))


def _likeliest_late(job: JobView, late: list[int]) -> tuple[list[int], bool]:
    """The late ranks that are most likely the cause, and whether that is in doubt.

    A late rank may itself be waiting, in communication that leaves no entry. If all may be, the minority is chosen.
    """
    seen = [job.ranks[rank] for rank in late if rank in job.ranks]
    excused = {x.rank for x in seen if in_unrecorded_communication(x) or (x.at_device_sync and len(late) > 1)}
    if len(excused) < len(late):
        rest = [x for x in seen if x.rank not in excused]
        excused |= {x.rank for x in rest} - {x.rank for x in without_followers(rest)}
        return [rank for rank in late if rank not in excused], False
    places: dict[Hashable, list[int]] = defaultdict(list)
    for each in seen:
        places[user_frame(each.stack)].append(each.rank)
    outliers = outvoted(places.values())
    return outliers or late, not outliers


def _unseen_finding(graph: WaitGraph, operations: Sequence[Operation]) -> Finding:
    """Ranks are waiting, and stallwatch cannot tell for whom."""
    main = operations[0]
    verdict = Verdict(
        Cause.STALLED,
        proven=False,
        summary=f"{ranks_are(main.waiters)} waiting for processes outside the job, in group {main.group.label}."
        if main.group
        else f"{ranks_are(main.waiters)} waiting in {main.name}.",
        undecided=True,
        group=main.group,
        sides=graph.waiting_sides(operations),
        waits=graph.listing(main.waiters),
        advice="Check the other members of that group, such as inference engines that receive the model's weights."
        if main.group
        else "Upgrade the agents and the coordinator to the version of stallwatch that the job has installed.",
    )
    return Finding(verdict, {})


def _late_finding(job: JobView, graph: WaitGraph, late: list[int]) -> Finding:
    """Ranks are waiting for ranks that wait for nobody, or that cannot be seen."""
    lost = [rank for rank in late if _presence(job, rank) is Presence.LOST]
    watched = [rank for rank in late if _presence(job, rank) is Presence.WATCHED]
    watched, is_in_doubt = _likeliest_late(job, watched) if watched and not lost else (watched, False)
    named = lost or watched
    operations = _waiting_for(graph, named or late)
    main = operations[0]
    waiters = sorted(set(main.waiters).difference(late)) or main.waiters
    waiting = f"{ranks_are(waiters)} waiting in {main.in_sentence}."
    notes = []
    if lost:
        summary = f"{_lost_nodes(job, lost)} {waiting}"
    elif not watched and not job.evidence.live:
        is_in_doubt = True
        summary = (
            f"{waiting} There is no readable dump from {name_ranks(late)}, so the dumps cannot tell whether "
            f"{agree(late, 'it is', 'they are')} late or waiting too."
        )
    elif not watched:
        summary = (
            f"{waiting} All the ranks that stallwatch can see are waiting. It cannot see {name_ranks(late)}: "
            f"stallwatch is not loaded there, or the agent on {agree(late, 'its node', 'their nodes')} does not answer."
        )
    elif all(_is_unread(job, rank, main) for rank in watched):
        is_in_doubt = True
        summary = (
            f"{waiting} The Flight Recorder of {name_ranks(watched)} could not be read, so "
            f"{agree(watched, 'it', 'they')} may be late, or waiting too."
        )
    else:
        summary = _who_waits_for_whom(job, main, waiters, named)
        if is_in_doubt:
            summary += (
                f" {sentence(name_ranks(named))} may be waiting too, in communication that PyTorch does not record, "
                "so the fault may be elsewhere."
            )
        if absent := [rank for rank in watched if rank not in job.ranks]:
            notes.append(
                f"There is no dump from {name_ranks(absent)}. {agree(absent, 'It is', 'They are')} likely at fault, as "
                "the dumps of the other ranks show no other cause for the wait."
            )
    origins = {rank: Origin(job.ranks[rank].stack if rank in job.ranks else ()) for rank in named}
    verdict = Verdict(
        Cause.LOST if lost else Cause.STALLED,
        proven=False,
        summary=summary,
        undecided=is_in_doubt,
        group=main.group,
        position=main.position,
        sides=fold_sides((rank, _what_it_owes(job, graph, rank, main), "", x.stack) for rank, x in origins.items())
        + graph.waiting_sides(operations, late),
        waits=graph.listing(late),
        notes=tuple(notes),
    )
    return Finding(verdict, origins, graph.waiting_origins(main, late))


def _what_it_owes(job: JobView, graph: WaitGraph, rank: int, main: Operation) -> str:
    """A late rank's row in the table about `main`. The rank may be holding up another operation, in another group."""
    awaited = graph.awaited.get(rank, ())
    if awaited and main not in awaited:
        return f"holds up {_waiting_for(graph, [rank])[0].what}"
    if _is_unread(job, rank, main):
        return "may or may not have called it"
    return "has called it, but its GPU has not reached it" if _has_queued(job, rank, main) else "has not called it"


def _is_unread(job: JobView, rank: int, operation: Operation) -> bool:
    """Whether a running rank counts as late only because its entries are missing, as when its dump is too large."""
    history = _history_in(job, rank, operation)
    if history is None or history.issued != UNKNOWN or job.is_known(rank) or not job.evidence.live:
        return False
    each = job.ranks[rank]
    return not (each.exit or each.failure or each.gil_held or faults_of(each) or is_busy_on_host(each))


def _lost_nodes(job: JobView, lost: list[int]) -> str:
    hosts = sorted({job.evidence.ranks[rank].host for rank in lost})
    more = f" and {len(hosts) - _MAX_HOSTS:,} more" if len(hosts) > _MAX_HOSTS else ""
    nodes, have = ("Node", "has") if len(hosts) == 1 else ("Nodes", "have")
    return f"{nodes} {', '.join(hosts[:_MAX_HOSTS])}{more} ({name_ranks(lost)}) {have} stopped reporting."


def _who_waits_for_whom(job: JobView, main: Operation, waiters: list[int], culprits: list[int]) -> str:
    """The summary of a stall. It says "has not called it" only of the culprits that `main` itself is waiting for."""
    awaited = sorted(set(culprits).intersection(main.late))
    if main.is_lock:
        text = f"{ranks_are(waiters)} waiting for {main.name}, which is held by {name_ranks(awaited)}."
    elif main.any_peer:
        text = f"{ranks_are(waiters)} waiting in {main.in_sentence}, probably for {name_ranks(awaited)}."
    else:
        missing = f"the matching {OPPOSITE[main.name]}" if main.name in OPPOSITE else "it"
        text = f"{ranks_are(waiters)} waiting for {name_ranks(awaited)} in {main.in_sentence}."
        if not any(_has_queued(job, rank, main) for rank in awaited):
            text += f" {ranks_have(awaited)} not called {missing}."
    if rest := set(culprits).difference(awaited):
        text += f" Other operations are waiting for {name_ranks(rest)}."
    return text


def _has_queued(job: JobView, rank: int, operation: Operation) -> bool:
    """Whether a late rank has called the collective after all, and only its GPU has not reached it."""
    history = _history_in(job, rank, operation)
    return history is not None and 0 < operation.position <= history.issued


def _history_in(job: JobView, rank: int, operation: Operation) -> History | None:
    """What the rank has called in the operation's group."""
    return job.histories_of.get(rank, {}).get(operation.group) if operation.group else None


def _frozen_finding(job: JobView, graph: WaitGraph, frozen: set[int], late: list[int]) -> Finding:
    """The GPUs of the `frozen` ranks have stopped finishing their work."""
    gpu_blockers = {rank: blocker for rank in sorted(frozen) if (blocker := graph.gpu_blockers[rank])}
    origins = {rank: job.origin(rank, blocker) for rank, blocker in gpu_blockers.items()}
    sides = fold_sides(
        (rank, f"never finished {x.call.operation}", x.call.arguments, origins[rank].stack)
        for rank, x in gpu_blockers.items()
    )
    late = [rank for rank in late if _presence(job, rank) is not Presence.UNWATCHED]
    origins.update({rank: Origin(job.ranks[rank].stack if rank in job.ranks else ()) for rank in late})
    places = {
        (job.ranks[rank].groups[x.group].group, 0 if x.call.is_transfer else x.position)
        for rank, x in gpu_blockers.items()
    }
    group, position = places.pop() if len(places) == 1 else (None, 0)
    verdict = Verdict(
        Cause.STUCK,
        proven=False,
        summary=f"{agree(frozen, 'The GPU', 'The GPUs')} of {name_ranks(frozen)} {agree(frozen, 'has', 'have')} "
        f"stopped finishing the operations that {agree(frozen, 'the rank', 'these ranks')} called.",
        group=group,
        position=position,
        sides=sides + graph.waiting_sides(_waiting_for(graph, list(origins)), list(origins)),
        waits=graph.listing(origins),
        notes=(f"{ranks_have(late)} not called an operation that other ranks are waiting in.",) if late else (),
    )
    return Finding(verdict, origins)
