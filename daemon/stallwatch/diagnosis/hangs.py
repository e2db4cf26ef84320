"""Follows the waits to those who wait for nobody."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from stallwatch.diagnosis.activity import faults_of, in_unrecorded_communication, is_elsewhere
from stallwatch.diagnosis.cycles import blame_cycles
from stallwatch.diagnosis.graph import sink_components
from stallwatch.diagnosis.group_calls import blame_group_call
from stallwatch.diagnosis.stuck import find_stuck
from stallwatch.diagnosis.view import Finding, JobView, Origin, fold_sides, outvoted
from stallwatch.diagnosis.waits import NEEDS_EVERYONE, OPPOSITE, Operation, WaitGraph
from stallwatch.diagnosis.wording import agree, ranks_are, ranks_have
from stallwatch.model.frames import user_frame
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import sentence
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, Presence

_Node = int | Operation
_MAX_HOSTS = 5


def find_hang(job: JobView, graph: WaitGraph) -> Finding | None:
    if graph.operations and any(each.driver_hung for each in job.ranks.values()):
        return find_stuck(job, graph, graph.operations)
    frozen = _frozen_ranks(job, graph)

    def successors(node: _Node) -> Iterable[_Node]:
        if isinstance(node, Operation):
            # A rank that has finished its part is not the peer of an unknown transfer.
            return [rank for rank in node.late if not (node.any_peer and rank in job.ranks and job.ranks[rank].exit)]
        return () if node in frozen else graph.waits.get(node, ())

    late: list[int] = []
    cycles, moving = [], []
    starts: list[_Node] = [*graph.operations, *frozen]
    for part in sink_components(starts, successors):
        ranks = [node for node in part if isinstance(node, int)]
        if not ranks:
            moving += [node for node in part if isinstance(node, Operation)]
        elif len(part) == 1:
            late += ranks
        elif unblocked := [rank for rank in ranks if _is_unblocked(job, graph, rank)]:
            late += unblocked  # outstanding is not blocked
        else:
            cycles.append(ranks)
    # Whoever stands behind a fault may look as if its own transfer were stuck, so that verdict comes last.
    late = [rank for rank in late if rank not in frozen]
    seen = [rank for rank in late if job.is_known(rank) or _is_seen_busy(job, rank)]
    unseen = _blamable(job, graph, set(late) - set(seen), others_known=bool(seen or frozen or cycles))
    if frozen:
        return _frozen_finding(job, graph, frozen, seen + unseen)
    if seen or unseen:
        return _late_finding(job, graph, sorted(seen + unseen))
    if cycles:
        return blame_group_call(job, graph, cycles) or blame_cycles(job, graph, cycles)
    if hidden := [operation for operation in moving if operation.is_unseen]:
        return _unseen_finding(graph, hidden)
    return find_stuck(job, graph, moving) if moving else None


def _is_unblocked(job: JobView, graph: WaitGraph, rank: int) -> bool:
    each = job.ranks[rank]
    if each.stopped or (each.failure and each.failure.uncaught):
        return True
    on_device = graph.heads[rank] is not None or any(track.connecting for track in job.tracks_of[rank].values())
    return is_elsewhere(each) if on_device else job.evidence.live and each.wait is None


def _is_seen_busy(job: JobView, rank: int) -> bool:
    """Its recorder could not be read, but the view from outside shows why."""
    return rank in job.ranks and (job.ranks[rank].stopped or is_elsewhere(job.ranks[rank]))


def _frozen_ranks(job: JobView, graph: WaitGraph) -> set[int]:
    """Ranks whose device has failed, or has stopped reporting work that its peers have long finished."""
    frozen = {
        rank
        for rank, each in job.ranks.items()
        if graph.heads[rank] and any(not fault.node_wide for fault in faults_of(each))
    }
    for group, cohort in job.cohorts():
        if group.on_host:
            continue
        furthest = max(track.finished for track in cohort.values())
        for rank, track in cohort.items():
            overtaken = [
                x for x in track.open_collectives if 0 < x.position <= furthest and x.call.operation in NEEDS_EVERYONE
            ]
            # One alone proves nothing: when a ring breaks, some members finish and innocent others do not.
            if len(overtaken) > 1 and job.is_known(rank):
                frozen.add(rank)
    return frozen


def _blamable(job: JobView, graph: WaitGraph, unseen: set[int], others_known: bool) -> list[int]:
    """Of the ranks that left no evidence, those whose absence is the only explanation for a wait."""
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
    return Presence.UNWATCHED if job.evidence.live else Presence.WATCHED


def _needs(graph: WaitGraph, ranks: Sequence[int]) -> list[Operation]:
    """The operations that wait for these ranks, those that wait for nobody else and have most waiters first."""
    needs = dict.fromkeys(operation for rank in ranks for operation in graph.awaited.get(rank, ()))
    among = set(ranks)
    return sorted(needs, key=lambda x: (not among.issuperset(x.late), -len(x.waiters), x.position))


def _least_excused(job: JobView, late: list[int]) -> tuple[list[int], bool]:
    """Late ranks may themselves wait in communication that no recorder sees. Also returns whether in doubt."""
    seen = [job.ranks[rank] for rank in late if rank in job.ranks]
    excused = {x.rank for x in seen if in_unrecorded_communication(x) or (x.at_device_sync and len(late) > 1)}
    if len(excused) < len(late):
        return [rank for rank in late if rank not in excused], False
    places: dict[Hashable, list[int]] = defaultdict(list)
    for each in seen:
        places[user_frame(each.stack)].append(each.rank)
    odd = outvoted(places.values())
    return odd or late, not odd


def _unseen_finding(graph: WaitGraph, operations: Sequence[Operation]) -> Finding:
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
    lost = [rank for rank in late if _presence(job, rank) is Presence.LOST]
    watched = [rank for rank in late if _presence(job, rank) is Presence.WATCHED]
    watched, is_in_doubt = _least_excused(job, watched) if watched and not lost else (watched, False)
    named = lost or watched
    needs = _needs(graph, named or late)
    main = needs[0]
    waiters = sorted(set(main.waiters).difference(late)) or main.waiters
    waiting = f"{ranks_are(waiters)} waiting in {main.in_sentence}."
    notes = []
    if lost:
        summary = f"{_lost_nodes(job, lost)} {waiting}"
    elif not watched:
        summary = (
            f"{waiting} All the ranks that stallwatch can see are waiting. It cannot see {name_ranks(late)}: "
            f"stallwatch is not loaded there, or the agent on {agree(late, 'its node', 'their nodes')} does not answer."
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
                f"There is no dump from {name_ranks(absent)}. {agree(absent, 'It is', 'They are')} blamed because "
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
        sides=fold_sides((rank, "has not called it", "", x.stack) for rank, x in origins.items())
        + graph.waiting_sides(needs, late),
        waits=graph.listing(late),
        notes=tuple(notes),
    )
    return Finding(verdict, origins, graph.waiting_origins(main, late))


def _lost_nodes(job: JobView, lost: list[int]) -> str:
    hosts = sorted({job.evidence.ranks[rank].host for rank in lost})
    more = f" and {len(hosts) - _MAX_HOSTS:,} more" if len(hosts) > _MAX_HOSTS else ""
    nodes, have = ("Node", "has") if len(hosts) == 1 else ("Nodes", "have")
    return f"{nodes} {', '.join(hosts[:_MAX_HOSTS])}{more} ({name_ranks(lost)}) {have} stopped reporting."


def _who_waits_for_whom(job: JobView, main: Operation, waiters: list[int], culprits: list[int]) -> str:
    """The summary of a stall. It says "has not called it" only of the culprits that `main` itself is waiting for."""
    awaited = sorted(set(culprits).intersection(main.late))
    if main.any_peer:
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
    track = job.tracks_of.get(rank, {}).get(operation.group) if operation.group else None
    return track is not None and 0 < operation.position <= track.issued


def _frozen_finding(job: JobView, graph: WaitGraph, frozen: set[int], late: list[int]) -> Finding:
    heads = {rank: head for rank in sorted(frozen) if (head := graph.heads[rank])}
    origins = {rank: job.origin(rank, head) for rank, head in heads.items()}
    sides = fold_sides(
        (rank, f"never finished {x.call.operation}", x.call.arguments, origins[rank].stack) for rank, x in heads.items()
    )
    late = [rank for rank in late if _presence(job, rank) is not Presence.UNWATCHED]
    origins.update({rank: Origin(job.ranks[rank].stack if rank in job.ranks else ()) for rank in late})
    places = {
        (job.ranks[rank].groups[x.group].group, 0 if x.call.is_transfer else x.position) for rank, x in heads.items()
    }
    group, position = places.pop() if len(places) == 1 else (None, 0)
    verdict = Verdict(
        Cause.STUCK,
        proven=False,
        summary=f"{agree(frozen, 'The GPU', 'The GPUs')} of {name_ranks(frozen)} {agree(frozen, 'has', 'have')} "
        f"stopped finishing the operations that {agree(frozen, 'the rank', 'these ranks')} called.",
        group=group,
        position=position,
        sides=sides + graph.waiting_sides(_needs(graph, list(origins)), list(origins)),
        waits=graph.listing(origins),
        notes=(f"{ranks_have(late)} not called an operation that other ranks are waiting in.",) if late else (),
    )
    return Finding(verdict, origins)
