"""Finds the late rank from who timed out and who did not.

A rank that did not time out may be blocked where no watchdog looks, as while NCCL connects a group. So ranks are
blamed only if they are few beside those that timed out, and never with proof.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import pairwise

from stallwatch.diagnosis.logs.view import LogView, first_by_rank, is_after, quote, what_it_did
from stallwatch.diagnosis.view import Finding, Origin, fold_sides, outvoted
from stallwatch.diagnosis.wording import agree
from stallwatch.model.collectives import COALESCED, RECV, SEND, UNKNOWN
from stallwatch.model.job_log import Event
from stallwatch.model.job_log import EventKind as Kind
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import sentence
from stallwatch.model.verdict import Quote, Side, Verdict
from stallwatch.model.vocabulary import Cause

_FEW = 8  # of several silent ranks, at most one in this many is blamed


def late_advice(rank: int) -> str:
    return (
        f"Look at what rank {rank} printed last, and at its node. To get the line that it is stuck on next time: "
        "stallwatch run -- YOUR COMMAND"
    )


def waiting_sides(view: LogView) -> tuple[Side, ...]:
    return fold_sides((rank, what_it_did(wait), "", wait.frames) for rank, wait in view.waiting.items())


def find_reported_mismatch(view: LogView) -> Finding | None:
    """A mismatch that torch found by itself. With TORCH_DISTRIBUTED_DEBUG=DETAIL, each rank says what it called."""
    reports = list(view.log.of(Kind.MISMATCH))
    if not reports:
        return None
    calls = {rank: x for rank, x in first_by_rank(reports).items() if x.message}
    variants = defaultdict(list)
    for rank, event in calls.items():
        variants[event.message].append(rank)
    wrong = outvoted(variants.values(), view.world_size - len(calls)) if variants else None
    verdict = Verdict(
        Cause.MISMATCH,
        proven=bool(wrong),
        summary="PyTorch found that the ranks made different calls. "
        + (
            f"{sentence(name_ranks(wrong))} differed from the rest."
            if wrong
            else "The log cannot tell which was wrong."
        ),
        undecided=not wrong,
        sides=fold_sides((rank, x.message, "", x.frames) for rank, x in calls.items()),
        quotes=(quote("PyTorch found the mismatch", (calls[wrong[0]] if wrong else reports[0]).line),),
    )
    return Finding(verdict, {rank: Origin(calls[rank].frames) for rank in wrong or ()})


def find_late_rank(view: LogView) -> Finding | None:
    return _behind_by_counts(view) or _named_late(view) or _stuck_watchdog(view) or _silent(view)


def _blocked(view: LogView) -> set[int]:
    """The ranks that timed out, or had unfinished work when another did."""
    return view.waiting.keys() | {rank for rank, x in view.counts.items() if x.enqueued > x.completed or x.is_signaller}


def _awaited(view: LogView) -> Event | None:
    """The first collective of the default group that a rank timed out in. Only that group's counts are logged."""
    waits = (x for x in view.waiting.values() if x.group == "0" and x.operation not in ("", SEND, RECV, COALESCED))
    return min(waits, key=lambda wait: wait.position, default=None)


def _are_counts_comparable(view: LogView) -> bool:
    """The counts also number sends and receives. That shows where a rank has "completed" what it timed out in."""
    positions = {rank: wait.position for rank, wait in view.waiting.items() if wait.group == "0" and wait.position}
    counts = (x for x in view.log.of(Kind.COUNTS) if x.group == "0" and x.rank in positions)
    return all(x.completed < positions[x.rank] for x in counts)


def _behind_by_counts(view: LogView) -> Finding | None:
    awaited, blocked = _awaited(view), _blocked(view)
    if awaited is None or not _are_counts_comparable(view):
        return None
    behind = {
        r: x
        for r, x in view.counts.items()
        if r not in blocked and x.group == "0" and 0 <= x.enqueued < awaited.position
    }
    if not behind or (len(behind) >= len(blocked) and view.world_size > 2):
        return None
    first = next(iter(behind.values()))
    why = f"{sentence(name_ranks(behind))} had not called it: {agree(behind, 'its', 'their')} own counts show that."
    said = quote(f"Rank {first.rank} had called only {first.enqueued:,} collectives, and finished them all", first.line)
    return _late(view, behind, awaited, why, (said,))


def _named_late(view: LogView) -> Finding | None:
    named = {rank: x for rank, x in first_by_rank(view.log.of(Kind.NAMED_LATE)).items() if rank not in view.waiting}
    if not named or not view.first_wait or (2 * len(named) > view.world_size):
        return None
    said = quote(f"PyTorch names {name_ranks(named)}", next(iter(named.values())).line)
    return _late(view, named, view.first_wait, f"PyTorch found that {name_ranks(named)} did not come.", (said,))


def _stuck_watchdog(view: LogView) -> Finding | None:
    """A watchdog stops when the driver hangs. If most have stopped, that points to none of them."""
    stuck = {rank: x for rank, x in first_by_rank(view.log.of(Kind.WATCHDOG_STUCK)).items() if rank not in view.waiting}
    others = max(len(_blocked(view) | view.counts.keys() - stuck.keys()), view.log.launched - len(stuck))
    if len(stuck) != 1 or others < 2 or view.log.incomplete_because:
        return None
    ((rank, event),) = stuck.items()
    verdict = Verdict(
        Cause.STUCK,
        proven=False,
        summary=f"PyTorch's NCCL watchdog stopped only on rank {rank}. That is a sign of a hung GPU driver, or of a "
        "thread that holds Python's GIL.",
        sides=waiting_sides(view),
        quotes=(quote(f"The watchdog of rank {rank} stopped", event.line),),
    )
    return Finding(verdict, {rank: Origin(())})


def not_waiting(view: LogView) -> list[int]:
    blocked = _blocked(view)
    return [rank for rank in range(view.world_size) if rank not in blocked]


def _silent(view: LogView) -> Finding | None:
    wait, quiet = _awaited(view) or view.first_timeout or view.first_wait, not_waiting(view)
    if wait is None or not quiet or not view.waiting or not _are_few(quiet, view.world_size):
        return None
    unheard = [rank for rank in quiet if rank not in view.counts]
    were_alive = view.log.launched >= view.world_size or all(
        rank in view.closed or rank in view.counts for rank in quiet
    )
    has_gone_on = wait.group == "0" and any(
        x.completed >= wait.position > 0 for r, x in view.counts.items() if r in quiet
    )
    # A rank that aborted or raised has printed why, so its lines are missing.
    has_lost_lines = any(x.status in (1, -6) for rank, x in view.exits.items() if rank in unheard)
    began_with_timeout = view.first_timeout and not is_after(view.first_timeout, view.first_wait)
    if (
        (unheard and view.log.incomplete_because)
        or (has_gone_on and _are_counts_comparable(view))
        or has_lost_lines
        or not _lacks_a_member(view.waiting)
        # One against one is a tie: the rank that timed out may have made a call too many.
        or (len(view.waiting) == 1 and unheard and (began_with_timeout or not view.log.launched))
        or (were_alive and not began_with_timeout)  # nobody lost a rank that was alive, so this was the network
    ):
        return None
    they, their = agree(quiet, "it", "they"), agree(quiet, "its", "their")
    if began_with_timeout:
        alive = f" and {agree(quiet, 'was', 'were')} still alive" if were_alive else ""
        why = f"Only {name_ranks(quiet)} logged no timeout{alive}, so {they} probably never made the call."
    else:
        why = f"Only {name_ranks(quiet)} logged no error, so {they} had probably exited."
    if unheard:
        why += f" This rests on {their} silence, and lines may be missing from the log."
    shown = [x for x in view.log.of(Kind.DUMP_SIGNAL, Kind.CLOSED) if x.rank in quiet][:1]
    quotes = tuple(quote(f"Rank {x.rank} was still alive", x.line) for x in shown)
    return _late(view, quiet, wait, why, quotes, Cause.STALLED if began_with_timeout else Cause.EXITED)


def _are_few(ranks: list[int], world_size: int) -> bool:
    """Neighbours are not, as they may share a node whose log is missing, or a group in which one blocks the other."""
    are_apart = all(rank + 1 != after for rank, after in pairwise(ranks))
    return len(ranks) == 1 or (are_apart and _FEW * len(ranks) <= world_size)


def _lacks_a_member(waiting: Mapping[int, Event]) -> bool:
    """Whether some group may have a member that did not time out. The waiters of a small group may be all it has."""
    groups = defaultdict(list)
    for wait in waiting.values():
        groups[wait.group].append(wait)
    return any(
        len(waits) == 1
        or all(x.group_rank in (UNKNOWN, x.rank) for x in waits)
        or max(x.group_rank for x in waits) >= len(waits)
        for waits in groups.values()
    )


def _late(
    view: LogView, late: Collection[int], wait: Event, why: str, quotes: tuple[Quote, ...], cause: Cause = Cause.STALLED
) -> Finding:
    did = what_it_did(wait)
    alike = [rank for rank, other in view.waiting.items() if what_it_did(other) == did]
    verdict = Verdict(
        cause,
        proven=False,
        summary=f"{sentence(name_ranks(alike)) if alike else 'A rank'} {did}. {why}",
        sides=(
            Side(tuple(sorted(late)), "did not time out" if cause is Cause.STALLED else "logged no error"),
            *waiting_sides(view),
        ),
        quotes=quotes,
        advice=late_advice(min(late)),
    )
    return Finding(verdict, dict.fromkeys(late, Origin(())))
