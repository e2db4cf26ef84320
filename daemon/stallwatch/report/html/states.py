"""The report's tables of what the ranks are doing, how far their loaders are, and what evidence is missing."""

from collections.abc import Collection, Iterator
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from stallwatch.model.collectives import UNKNOWN
from stallwatch.model.evidence import Evidence, Exit, RankEvidence, Wait
from stallwatch.model.frames import Frame, user_frame
from stallwatch.model.incident import Incident
from stallwatch.model.text import signal_name
from stallwatch.model.vocabulary import Phase, Presence, WaitKind
from stallwatch.report.html.folding import Ranks, Some, fold
from stallwatch.report.html.words import clip, duration_range, entry_name, names, transfer

MAX_ROWS = 30

_PHASES = {
    Phase.STARTING: "has not finished init_process_group",
    Phase.LEFT: "has called destroy_process_group",
    Phase.EXITING: "is shutting down",
}
_PRESENCES = {
    Presence.LOST: "its node has stopped reporting",
    Presence.UNWATCHED: "not watched: it has no agent, or its hook has failed",
}
_WAITS = {
    WaitKind.UNKNOWN: "is waiting in a call that this version of stallwatch does not know",
    WaitKind.DESTROY: "is waiting in destroy_process_group",
    WaitKind.WORK: "is waiting for an operation that it started earlier",
    WaitKind.INIT: "is waiting in init_process_group",
    WaitKind.NEW_GROUP: "is waiting in new_group",
    WaitKind.COLLECTIVE: "is waiting in a collective",
    WaitKind.MONITORED_BARRIER: "is waiting in monitored_barrier",
    WaitKind.TRANSFER: "is waiting in send or recv",
}


class State(NamedTuple):
    """One row of the table of ranks: ranks that are in the same state at the same line."""

    ranks: Ranks
    hosts: str
    facts: tuple[str, ...]
    place: Frame | None
    still: str
    idle: str


def rank_states(evidence: Evidence, culprits: Collection[int]) -> Some[State]:
    found = ((rank.rank, (tuple(_facts(rank)), user_frame(rank.own_stack))) for rank in evidence.ranks.values())
    rows = fold(found, culprits, MAX_ROWS)
    shown = []
    for ranks, (facts, place) in rows.shown:
        members = [evidence.ranks[rank] for rank in ranks.numbers]
        still = duration_range(rank.still_s for rank in members)
        idle = duration_range(rank.idle_s for rank in members)
        shown.append(State(ranks, names(rank.host for rank in members), facts, place, still, idle))
    return Some(shown, rows.hidden)


def _facts(rank: RankEvidence) -> Iterator[str]:
    if rank.presence in _PRESENCES:
        yield _PRESENCES[rank.presence]
    if rank.exit:
        yield ending(rank.exit) + (", after it was last seen at this line" if is_last_sighting(rank) else "")
    elif rank.phase in _PHASES:
        yield _PHASES[rank.phase]
    if rank.failure:
        yield f"{'raised' if rank.failure.uncaught else 'is handling'} {clip(rank.failure.type)}"
    if rank.told_to_end:
        yield "got a signal that asks it to end"
    if rank.stopped:
        yield "is stopped by a signal or a debugger"
    if rank.gil_held:
        yield "one thread holds the GIL"
    if rank.driver_hung:
        yield "its GPU driver is not responding"
    if rank.wait and not rank.exit:
        yield _waiting(rank.wait)
    oldest = next((entry for entry in rank.entries if not entry.done), None)
    if oldest:
        group = f" in {clip(rank.groups[oldest.group].group.label)}" if 0 <= oldest.group < len(rank.groups) else ""
        yield f"oldest unfinished operation: {entry_name(oldest, 120)}{group}"
    elif rank.current and rank.groups and not rank.exit and not rank.wait:
        yield "has no unfinished operation"


def is_last_sighting(rank: RankEvidence) -> bool:
    """Whether the rank was killed, so that its stack is from some time before its end."""
    return bool(rank.exit and rank.phase.is_active and rank.stack and not rank.failure)


def ending(end: Exit) -> str:
    """How a process ended, such as 'exited with status 1'."""
    if end.signal > 0:
        return f"was killed by {signal_name(end.signal)}"
    return "ended" if end.code == UNKNOWN else f"exited with status {end.code}"


def _waiting(wait: Wait) -> str:
    text = _WAITS[wait.kind]
    if wait.transfers:
        text = f"is waiting in {names(transfer(part.operation, part.peer) for part in wait.transfers)}"
    if wait.root != UNKNOWN:
        text += f", root {wait.root}"
    return f"{text}, group {clip(wait.group.label)}" if wait.group else text


class LoaderProgress(NamedTuple):
    """How far a rank is in one pass over a loader."""

    site: str
    number: int
    batches: int
    exhausted: bool
    length: int
    skipped: int


def loader_passes(evidence: Evidence, culprits: Collection[int]) -> Some[tuple[Ranks, LoaderProgress]]:
    """The rows of the table of loaders.

    A pass is shown if it is the latest of any rank. So a rank that ran out of data and began the next pass still shows
    how the last one ended.
    """
    latest: set[tuple[str, int]] = set()
    for rank in evidence.ranks.values():
        latest.update({one.site: one.number for one in sorted(rank.loaders, key=attrgetter("number"))}.items())
    found = (
        (rank.rank, LoaderProgress(one.site, one.number, one.batches, one.exhausted, one.length, one.skipped))
        for rank in evidence.ranks.values()
        for one in rank.loaders
        if (one.site, one.number) in latest
    )
    rows = fold(found, culprits, MAX_ROWS)
    return Some(sorted(rows.shown, key=lambda row: row[1]), rows.hidden)


def missing_evidence(incident: Incident, evidence: Evidence, culprits: Collection[int]) -> Some[tuple[Ranks, str]]:
    """Which evidence is missing from which ranks, and why."""
    silent = "No evidence arrived." if evidence.live else "Not in the log." if evidence.log else "No dump was read."
    absent = (
        (rank, silent)
        for rank in range(evidence.world_size)
        if rank not in evidence.ranks and rank not in incident.missing_dumps
    )
    dumps = ((rank, f"No dump: {why}") for rank, why in incident.missing_dumps.items())
    gaps = ((rank.rank, gap) for rank in evidence.ranks.values() for gap in rank.gaps)
    return fold(chain(absent, dumps, gaps), culprits, MAX_ROWS)
