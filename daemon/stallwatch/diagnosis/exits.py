"""Finds ranks that ended while other ranks still needed them.

The order in which ranks ended does not show the culprit, because a victim can end first. What counts is how each rank
ended, and how many collectives it had called.
"""

import signal
from enum import Enum, auto

from stallwatch.diagnosis.activity import has_error
from stallwatch.diagnosis.mismatch import abort_note
from stallwatch.diagnosis.view import Finding, JobView, Origin, fold_sides
from stallwatch.diagnosis.waits import WaitGraph
from stallwatch.diagnosis.wording import agree
from stallwatch.model.collectives import UNKNOWN
from stallwatch.model.evidence import RankEvidence
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import sentence, signal_name
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import BackendError, Cause, Phase, Presence

GRACE_S = 35.0  # launchers and Kubernetes allow 30 s between the first signal and the last
_CLEARLY_EARLIER_S = 1.0
# Exits this close can be noticed in either order. Python takes longer than this to shut down after an exception, so a
# rank that raised because its job was cancelled ends too late to count.
_SAME_MOMENT_S = 0.05


class _Ending(Enum):
    """How a rank has ended, or is ending."""

    TOLD = auto()  # it was asked to end, as by SIGTERM
    PEER_ERROR = auto()  # the backend said that another rank is gone or late
    NETWORK_ERROR = auto()
    EXCEPTION = auto()  # of its own
    SIGNAL = auto()  # killed in the middle of its work
    LEFT = auto()  # it exited by itself, with no exception
    VANISHED = auto()  # it is gone, and the kernel did not say how


def was_killed(rank: RankEvidence) -> bool:
    """Whether a signal ended the rank before it had begun to shut down."""
    return bool(rank.exit and rank.exit.signal > 0 and rank.phase.is_active)


def _was_aborted(rank: RankEvidence) -> bool:
    return was_killed(rank) and rank.exit is not None and rank.exit.signal == signal.SIGABRT


def _ending(rank: RankEvidence) -> _Ending | None:
    if rank.told_to_end:
        return _Ending.TOLD
    is_aborted = _was_aborted(rank)
    if (rank.failure and rank.failure.from_peer) or (is_aborted and not rank.failure):
        if has_error(rank, BackendError.NETWORK):
            return _Ending.NETWORK_ERROR
        if not is_aborted or _has_timed_out(rank):
            return _Ending.PEER_ERROR
    if rank.exit is None:
        return None
    if rank.failure:
        return _Ending.EXCEPTION
    if was_killed(rank):
        return _Ending.SIGNAL
    is_unexplained = rank.exit.code == UNKNOWN and rank.phase.is_active
    return _Ending.VANISHED if is_unexplained else _Ending.LEFT


def _has_timed_out(rank: RankEvidence) -> bool:
    """Whether torch's watchdog aborted the rank for waiting too long, which makes it a victim."""
    waited_s = rank.still_s - (rank.exit.age_s if rank.exit else 0.0)
    is_overdue = any(0 < x.group.timeout_s <= waited_s + _CLEARLY_EARLIER_S for x in rank.groups if not x.group.on_host)
    return bool(rank.failure) or is_overdue or has_error(rank, BackendError.TIMEOUT, BackendError.PEER)


def find_exit(job: JobView, graph: WaitGraph) -> Finding | None:
    """The finding for ranks that ended too early, or None if every exit is normal or is the result of another fault."""
    gone = {rank: each.exit for rank, each in job.ranks.items() if each.exit}
    if not gone or (len(gone) == len(job.ranks) and all(end.signal == signal.SIGKILL for end in gone.values())):
        return None
    endings = {rank: _ending(each) for rank, each in job.ranks.items()}
    by_kind = {kind: [rank for rank in endings if endings[rank] is kind] for kind in _Ending}
    # NCCL reports a network error to the peers of a rank that has died, too.
    told, cut_off = by_kind[_Ending.TOLD], by_kind[_Ending.NETWORK_ERROR]
    victims = sorted(by_kind[_Ending.PEER_ERROR] + cut_off)
    behind, ahead = _compare_counts(job, endings)
    named_by_victims = {x.peer for rank in victims if (wait := job.ranks[rank].wait) for x in wait.transfers}
    shutdown_age_s = max((gone[rank].age_s for rank in told if rank in gone), default=-1.0)

    def is_awaited(rank: int, surely: bool = False) -> bool:
        needs = [x for x in graph.awaited.get(rank, ()) if not x.any_peer or endings[rank] is not _Ending.LEFT]
        return any(endings[waiter] is None for x in needs if not (surely and x.is_guess) for waiter in x.waiters)

    def has_left_work_open(rank: int) -> bool:
        """Python runs ahead of the GPU, so a rank can die after calling a collective that its GPU has yet to run."""
        parties = (x.participants for x in graph.operations if x.group and not x.group.on_host)
        return job.evidence.settled and any(rank in members for members in parties)

    def is_needed(rank: int) -> bool:
        return rank in behind or rank in named_by_victims or (is_awaited(rank) and job.evidence.settled)

    def ended_before_shutdown(rank: int) -> bool:
        """Whether it ended before the first rank that was told to end, or in a near tie with it."""
        tie_s = _CLEARLY_EARLIER_S if was_killed(job.ranks[rank]) else _SAME_MOMENT_S
        return shutdown_age_s < gone[rank].age_s + tie_s

    def brought_job_down(rank: int) -> bool:
        """Whether the other ranks were told to end because of it.

        A rank that no heartbeat has shown in a group may have joined one just before it died, or may never have needed
        the others. So it counts only if their signal came soon after.
        """
        return bool(told) and (job.ranks[rank].phase is Phase.RUNNING or gone[rank].age_s - shutdown_age_s < GRACE_S)

    killed = [
        rank
        for rank in by_kind[_Ending.SIGNAL]
        if ended_before_shutdown(rank)
        and (victims or is_awaited(rank) or has_left_work_open(rank) or brought_job_down(rank))
    ]
    # Backends abort the victims of an error too, so SIGABRT counts only where nothing else explains it.
    aborted = [rank for rank in killed if _was_aborted(job.ranks[rank])]
    crashed = [
        rank
        for rank in by_kind[_Ending.EXCEPTION]
        if rank not in ahead
        and (
            victims
            or is_needed(rank)
            or has_left_work_open(rank)
            or (shutdown_age_s >= 0 and ended_before_shutdown(rank))
        )
    ]
    left = [rank for rank in by_kind[_Ending.LEFT] if rank not in ahead and is_needed(rank)]
    if not told and victims and len(by_kind[_Ending.LEFT]) == 1 and not ahead.issuperset(by_kind[_Ending.LEFT]):
        left = by_kind[_Ending.LEFT]
    if any(job.ranks[rank].exit is None or not was_killed(job.ranks[rank]) for rank in told) and not victims:
        left = [rank for rank in left if is_awaited(rank)]
    vanished = by_kind[_Ending.VANISHED]
    # From the strongest evidence to the weakest.
    culprits = (
        [rank for rank in killed if rank not in aborted] + crashed
        or left
        or aborted
        or [
            rank for rank in vanished if not told and 2 * len(vanished) <= len(endings) and (victims or is_needed(rank))
        ]
        or [rank for rank in (*told, *vanished) if rank in gone and gone[rank].age_s > GRACE_S and is_awaited(rank)]
    )
    is_node_lost = any(each.presence is Presence.LOST for each in job.evidence.ranks.values())
    if not (culprits or is_node_lost) and 2 * len(cut_off) <= len(endings):
        culprits = [rank for rank in cut_off if rank in gone]
    if not culprits:
        return None
    victims = [rank for rank in victims if rank not in culprits]
    # That a rank left is a fact. That it was still needed is a guess where only a guessed wait says so.
    proven = bool(victims) or any(
        endings[rank] is not _Ending.LEFT or rank in behind or is_awaited(rank, surely=True) for rank in culprits
    )
    return _finding(job, graph, sorted(culprits), victims, proven)


def _compare_counts(job: JobView, endings: dict[int, _Ending | None]) -> tuple[set[int], set[int]]:
    """Compares how many collectives the ranks have called, and returns two sets.

    The first has the ended ranks that called fewer than a rank that wanted to go on. The second has the ranks that
    called more than some ended rank.
    """
    behind: set[int] = set()
    ahead: set[int] = set()
    for _, cohort in job.cohorts():
        issued = {rank: x.issued for rank, x in cohort.items() if job.is_known(rank) and x.issued != UNKNOWN}
        ended = [rank for rank in issued if endings[rank] in (_Ending.EXCEPTION, _Ending.LEFT)]
        if not ended:
            continue
        wanted = max(
            (count for rank, count in issued.items() if not _finished(job.ranks[rank], endings[rank])), default=0
        )
        least = min(issued[rank] for rank in ended)
        behind.update(rank for rank in ended if issued[rank] < wanted)
        ahead.update(rank for rank, count in issued.items() if count > least)
    return behind, ahead


def _finished(rank: RankEvidence, ending: _Ending | None) -> bool:
    """Whether the rank ended normally.

    A framework may catch another rank's error, and only the exit status shows it.
    """
    return ending is _Ending.LEFT and rank.exit is not None and rank.exit.code <= 0


def _last_seen(rank: RankEvidence) -> Origin:
    """Where an ended rank was last seen. That is exact only if it raised or called destroy_process_group."""
    if rank.failure and rank.failure.frames:
        return Origin(rank.failure.frames)
    if len(rank.stack) > 1 and not was_killed(rank):
        return Origin(rank.stack)
    issued_last = rank.entries[-1].frames if rank.entries and (not was_killed(rank) or _aborted_in_call(rank)) else ()
    return Origin(issued_last or rank.stack, approximate=True)


def _aborted_in_call(rank: RankEvidence) -> bool:
    """Whether gloo aborted the rank in its last entry. The line in its last heartbeat may be older than that."""
    last = rank.entries[-1]
    return _was_aborted(rank) and not last.done and rank.groups[last.group].group.on_host


def _how(rank: RankEvidence) -> str:
    """How a rank ended, for a row of a table."""
    assert rank.exit is not None
    if rank.failure:
        return f"raised {rank.failure.type}"
    if was_killed(rank):
        return f"killed by {signal_name(rank.exit.signal)}"
    return "exited" if rank.exit.code == UNKNOWN or rank.exit.signal > 0 else f"exited with status {rank.exit.code}"


def _summary(job: JobView, culprits: list[int]) -> str:
    first = job.ranks[culprits[0]]
    if first.failure:
        ended = "crashed"  # `explain` adds the exception
    elif was_killed(first):
        ended = f"{agree(culprits, 'was', 'were')} {_how(first)}"
    else:
        ended = _how(first)
    return f"{sentence(name_ranks(culprits))} {ended} while other ranks still needed {agree(culprits, 'it', 'them')}."


def _finding(job: JobView, graph: WaitGraph, culprits: list[int], victims: list[int], proven: bool) -> Finding:
    origins = {rank: _last_seen(job.ranks[rank]) for rank in culprits}
    rows = [(rank, _how(job.ranks[rank]), "", origin.stack) for rank, origin in origins.items()]
    victim_rows = [
        (rank, "failed because of another rank", "", x.frames) for rank in victims if (x := job.ranks[rank].failure)
    ]
    notes = []
    aborted = [rank for rank in culprits if _was_aborted(job.ranks[rank])]
    may_be_gloo = bool(aborted) and all(group.on_host for group in job.histories_of[aborted[0]])
    if may_be_gloo:
        notes.append(abort_note(aborted))
    if victims:
        notes.append(
            f"{sentence(name_ranks(victims))} failed only as a result, even if the launcher names "
            f"{agree(victims, 'it', 'one of them')} as the root cause."
        )
    verdict = Verdict(
        Cause.EXITED,
        proven=proven,
        summary=_summary(job, culprits)
        + (" Gloo does this when tensor sizes differ, so another rank may be at fault." if may_be_gloo else ""),
        sides=fold_sides(rows) + fold_sides(victim_rows),
        waits=graph.listing(culprits),
        notes=tuple(notes),
    )
    others = {rank: Origin(stack) for rank, _, _, stack in victim_rows}
    for operation in graph.awaited.get(culprits[0], [])[:1]:
        others = graph.waiting_origins(operation, culprits) | others
    return Finding(verdict, origins, others)
