"""Diagnoses evidence that comes from a log, with or without dumps. A rank that the log leaves out is unknown.

The first of these that fits is taken:

    ../mismatch.py    the operations that timed out differ
    nodes.py          the scheduler lost a node, or the kernel reported a fault of a GPU
    failures.py       a rank failed by itself
    nodes.py          all broken connections lead to one node
    ../hangs.py       the waits lead to a rank, where the dumps or the log show enough of them
    waits.py          all but a few ranks timed out

Where none does, the verdict says what the log shows, and names nobody.
"""

from collections.abc import Iterator
from dataclasses import replace

from stallwatch.diagnosis.hangs import find_hang
from stallwatch.diagnosis.logs.failures import find_failure
from stallwatch.diagnosis.logs.nodes import find_broken_link, find_node_fault
from stallwatch.diagnosis.logs.undecided import describe, how_to_find_out
from stallwatch.diagnosis.logs.view import LogView, earliest, quote, what_it_did, when_it_began, who
from stallwatch.diagnosis.logs.waits import find_late_rank, find_reported_mismatch, late_advice
from stallwatch.diagnosis.mismatch import find_mismatch
from stallwatch.diagnosis.reasons import explain
from stallwatch.diagnosis.view import Finding, JobView
from stallwatch.diagnosis.waits import WaitGraph
from stallwatch.model.job_log import EventKind, JobLog
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import sentence
from stallwatch.model.verdict import Quote, Verdict
from stallwatch.model.vocabulary import Cause, Reason


def diagnose_with_log(job: JobView, log: JobLog) -> Verdict | None:
    view = LogView(log, job.evidence.world_size)
    # Those whose operations are known. To the rules for hangs, the others are ranks without a dump.
    known = JobView(replace(job.evidence, ranks={rank: x for rank, x in job.ranks.items() if x.current}))
    undecided = None
    for finding in filter(None, _findings(job, known, view)):
        if not finding.verdict.undecided:
            return _complete(job, view, finding)
        undecided = undecided or finding
        if finding.verdict.cause is Cause.MISMATCH or finding.verdict.reason is not Reason.UNKNOWN:
            break  # the cause is known, and any later rule would blame one of its victims
    undecided = undecided or describe(view)
    return _complete(job, view, undecided) if undecided else None


def _findings(job: JobView, known: JobView, view: LogView) -> Iterator[Finding | None]:
    yield _mismatch(known, view)
    yield find_reported_mismatch(view)
    yield find_node_fault(job, view)
    yield find_failure(view)
    yield find_broken_link(job, view)
    yield _hang(known, view)
    yield find_late_rank(view)


def _mismatch(job: JobView, view: LogView) -> Finding | None:
    """The ranks that the log leaves out might have outvoted those that it shows, and it may confuse two groups."""
    finding = find_mismatch(job)
    if finding is None or job.evidence.has_dumps or (group := finding.verdict.group) is None:
        return finding
    size = len(group.members) if group.is_default else 1 + max(view.waiting[rank].group_rank for rank in group.members)
    unseen = size - len(finding.culprits) - len(finding.others)
    verdict = replace(finding.verdict, proven=group.name == "0")
    if not verdict.undecided and len(finding.others) <= len(finding.culprits) + unseen:
        summary = f"{verdict.summary} The log leaves out too many ranks to tell which side is wrong."
        verdict = replace(verdict, undecided=True, summary=summary)
    odd = (view.waiting[rank] for rank in list(finding.culprits)[:2])
    quotes = tuple(quote(f"Rank {wait.rank} {what_it_did(wait)}", wait.line) for wait in odd)
    return replace(finding, verdict=replace(verdict, quotes=quotes))


def _hang(job: JobView, view: LogView) -> Finding | None:
    """Without dumps, the waits can be followed only if every rank timed out in the default group."""
    is_whole = len(job.ranks) == view.world_size and [group.name for group in job.histories] == ["0"]
    finding = find_hang(job, WaitGraph(job)) if is_whole or job.evidence.has_dumps else None
    if finding and finding.culprits and finding.verdict.cause is Cause.STALLED:
        # A rank that is connecting or splitting a group leaves no entry either, so a late majority may be blocked.
        blocked = {rank for wait in finding.verdict.waits for rank in wait.ranks}.union(view.waiting)
        if len(finding.culprits) > len(blocked):
            return None
        finding = replace(finding, verdict=replace(finding.verdict, advice=late_advice(min(finding.culprits))))
    if finding is None or job.evidence.has_dumps:
        return finding
    if not finding.culprits:
        return None
    wait = view.waiting[min(finding.culprits)]
    ahead = next(x for x in view.waiting.values() if x.rank not in finding.culprits)
    quotes = tuple(quote(f"Rank {x.rank} {what_it_did(x)}", x.line) for x in (wait, ahead))
    return replace(finding, verdict=replace(finding.verdict, quotes=quotes))


def _complete(job: JobView, view: LogView, finding: Finding) -> Verdict:
    """Adds the first error, the launcher's root cause, and the advice. An undecided verdict names nobody."""
    found = finding.verdict
    if found.undecided:
        finding = replace(finding, culprits={})
        found = replace(found, advice=f"{found.advice} {how_to_find_out(view, job.evidence.has_dumps)}".strip())
    verdict = explain(job, replace(finding, verdict=replace(found, quotes=())))
    if found.reason is not Reason.UNKNOWN:
        verdict = replace(verdict, reason=found.reason, summary=found.summary)
    quotes, notes = [*found.quotes], [*verdict.notes]
    first = earliest(x for x in view.waits if x.kind is EventKind.TIMEOUT or x.rank not in verdict.culprit_ranks)
    if first and all(first.line.number != each.place.line or first.line.file != each.place.file for each in quotes):
        quotes.append(quote(f"{sentence(who(first))} {what_it_did(first)}", first.line))
    stall = earliest(view.log.of(EventKind.TIMEOUT, EventKind.WATCHDOG_STUCK))
    if stall and (began := when_it_began(stall)):
        notes.append(began)
    if view.log.last_output and verdict.cause is Cause.STALLED:
        quotes.append(quote("The last line before the first timeout", view.log.last_output))
    blame, note = _root_cause(view, verdict)
    return replace(
        verdict,
        quotes=(*quotes, *blame, *(each for each in verdict.quotes if each.text)),
        notes=(*notes, *note),
        nodes=() if verdict.undecided else verdict.nodes,
    )


def _root_cause(view: LogView, verdict: Verdict) -> tuple[tuple[Quote, ...], tuple[str, ...]]:
    """Says why the rank that torchrun names is not to blame. Each node's torchrun names its own first to exit."""
    exits = [x for x in view.log.of(EventKind.EXIT) if x.rank in view.exits and x.rank not in verdict.culprit_ranks]
    named = {x.rank: x for x in exits if x.is_root_cause} or {x.rank: x for x in exits if x.launcher >= 0}
    victims = [rank for rank in named if rank in view.waiting or rank in view.counts]
    if not named or (verdict.undecided and verdict.reason is Reason.EXCEPTION):
        return (), ()
    note = f'torchrun gives {name_ranks(named)} as the "Root Cause", but that is only the first to exit on a node.'
    if victims and victims[0] in view.waiting:
        role = "That does not make it the cause." if verdict.undecided else "It is a victim."
        note += f" Rank {victims[0]} exited because it {what_it_did(view.waiting[victims[0]])}. {role}"
    return tuple(quote(f"torchrun names rank {rank}", x.line) for rank, x in list(named.items())[:1]), (note,)
