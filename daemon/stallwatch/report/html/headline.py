"""The verdict's headline, and its culprits grouped by the line they are on."""

from typing import NamedTuple

from stallwatch.model.frames import Frame
from stallwatch.model.ranks import rank_ranges
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause
from stallwatch.report.html.folding import Ranks, Some, fold
from stallwatch.report.html.words import names

MAX_PLACES = 6

_CAUSES = {
    Cause.MISMATCH: "The ranks made different calls",
    Cause.DEADLOCK: "The ranks are waiting for each other",
    Cause.EXITED: "A rank ended while other ranks still needed it",
    Cause.STALLED: "The job is waiting, and no rank is clearly at fault",
    Cause.STUCK: "An operation was called but does not finish",
    Cause.LOST: "A node has stopped reporting",
}
_CULPRITS = {
    Cause.MISMATCH: "{who} made a different call",
    Cause.DEADLOCK: "{who} caused a deadlock",
    Cause.EXITED: "{who} ended too early",
    Cause.STALLED: "The job is waiting for {who}",
    Cause.STUCK: "An operation does not finish on {who}",
    Cause.LOST: "Lost contact with {who}",
}


class Suspects(NamedTuple):
    """Culprits, or candidates, that are at the same line."""

    ranks: Ranks
    hosts: str
    place: Frame | None
    library: Frame | None
    approximate: bool


def headline(verdict: Verdict | None) -> str:
    """The page's title. It names the culprits if the verdict does."""
    if verdict is None:
        return "No fault was found"
    if verdict.nodes:
        return f"The fault is {'' if verdict.proven else 'likely '}on {names(verdict.nodes)}"
    if verdict.undecided or not verdict.culprits:
        return _CAUSES[verdict.cause]
    ranks = verdict.culprit_ranks
    return _CULPRITS[verdict.cause].format(who=f"{'rank' if len(ranks) == 1 else 'ranks'} {rank_ranges(ranks, 4)}")


def suspects(verdict: Verdict) -> Some[Suspects]:
    hosts = {culprit.rank: culprit.host for culprit in verdict.culprits}
    places = ((one.rank, (one.place, one.library, one.approximate)) for one in verdict.culprits)
    rows = fold(places, hosts, MAX_PLACES)
    shown = [Suspects(ranks, names(hosts[rank] for rank in ranks.numbers), *place) for ranks, place in rows.shown]
    return Some(shown, rows.hidden)
