"""Stacks, exceptions and other threads, each grouped by the ranks that share it."""

from collections.abc import Collection
from typing import NamedTuple

from stallwatch.model.evidence import Evidence, Failure, RankEvidence
from stallwatch.model.frames import Frame, Stack, user_frame
from stallwatch.report.html.folding import Ranks, Some, fold
from stallwatch.report.html.states import is_last_sighting
from stallwatch.report.html.words import names

MAX_STACKS, MAX_THREADS, MAX_FAILURES = 18, 12, 6


class SharedStack(NamedTuple):
    """A stack, and the ranks that have it."""

    ranks: Ranks
    caption: str
    frames: Stack
    failure: Failure | None = None  # that of the first of the ranks

    @property
    def place(self) -> Frame | None:
        return user_frame(self.frames) or next(iter(self.frames), None)


def training_stacks(evidence: Evidence, culprits: Collection[int]) -> Some[SharedStack]:
    found = ((rank.rank, stack) for rank in evidence.ranks.values() if (stack := _best_stack(rank)))
    rows = fold(found, culprits, MAX_STACKS)
    return Some([SharedStack(ranks, *stack) for ranks, stack in rows.shown], rows.hidden)


def _best_stack(rank: RankEvidence) -> tuple[str, Stack] | None:
    """A caption and the rank's stack. A saved dump has no live stack, so an entry's stack is used there."""
    if rank.failure and rank.own_stack is rank.failure.frames and rank.own_stack:
        return "raised at", rank.own_stack
    if is_last_sighting(rank):
        return "last seen, some time before its end, at", rank.stack
    if rank.stack:
        return "left from" if rank.exit or not rank.phase.is_active else "now at", rank.stack
    unfinished = next((entry for entry in rank.entries if not entry.done), None)
    if unfinished and unfinished.frames:
        return "oldest unfinished operation called at", unfinished.frames
    latest = next((entry for entry in reversed(rank.entries) if entry.frames), None)
    return ("last recorded call, not a live stack:", latest.frames) if latest else None


def other_threads(evidence: Evidence, culprits: Collection[int]) -> Some[SharedStack]:
    """The stacks of other threads. They are grouped by frames only, because names contain process ids."""
    found = ((rank.rank, thread.frames) for rank in evidence.ranks.values() for thread in rank.threads if thread.frames)
    rows = fold(found, culprits, MAX_THREADS)
    shown = []
    for ranks, frames in rows.shown:
        threads = (thread for rank in ranks.numbers for thread in evidence.ranks[rank].threads)
        shown.append(SharedStack(ranks, names(thread.name for thread in threads if thread.frames == frames), frames))
    return Some(shown, rows.hidden)


def failures(evidence: Evidence, culprits: Collection[int]) -> Some[SharedStack]:
    """The ranks' exceptions. They are grouped by type and place, because messages contain addresses and ranks."""
    found = (
        (rank.rank, (_failure_caption(rank.failure), rank.failure.frames))
        for rank in evidence.ranks.values()
        if rank.failure
    )
    rows = fold(found, culprits, MAX_FAILURES)
    shown = [
        SharedStack(ranks, caption, frames, evidence.ranks[ranks.numbers[0]].failure)
        for ranks, (caption, frames) in rows.shown
    ]
    return Some(shown, rows.hidden)


def _failure_caption(failure: Failure) -> str:
    if failure.from_peer:
        return f"{failure.type} because another rank is gone or late"
    return f"raised {failure.type}" if failure.uncaught else f"handling {failure.type}"
