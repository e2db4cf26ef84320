"""Turns evidence into a verdict. It uses no I/O, clock or torch, so saved evidence gets the same verdict.

`diagnose` tries the causes in this order, and takes the first that fits:

    mismatch.py    ranks made different calls at the same position
    exits.py       a rank ended while others needed it
    creation.py    ranks disagree about which groups to create
    outside.py     the launcher started fewer ranks than they wait for
    hangs.py       ranks are waiting: for a late rank, for each other, or for a GPU or the network
    outside.py     no rank waits for another, and none works

Each reads the evidence through view.py and waits.py. Then reasons.py adds the culprit's line, the reason and advice.
A log leaves most ranks unknown, so logs/ adds rules of its own, and checks what these conclude.
"""

from dataclasses import replace

from stallwatch.diagnosis.activity import holds_exception
from stallwatch.diagnosis.circumstances import with_circumstances
from stallwatch.diagnosis.creation import find_creation_mismatch
from stallwatch.diagnosis.exits import find_exit
from stallwatch.diagnosis.hangs import find_hang
from stallwatch.diagnosis.logs import diagnose_with_log
from stallwatch.diagnosis.mismatch import find_mismatch, suspect_mismatch
from stallwatch.diagnosis.outside import find_idle, find_wrong_world_size
from stallwatch.diagnosis.reasons import explain
from stallwatch.diagnosis.view import Finding, JobView
from stallwatch.diagnosis.waits import WaitGraph
from stallwatch.model.evidence import Evidence
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause

__all__ = ["diagnose"]


def diagnose(evidence: Evidence) -> Verdict | None:
    """What is wrong with the job, if anything.

    A verdict that is not proven describes one moment, which a healthy job may pass through. Whether it has lasted
    long enough to matter is for the caller to judge.
    """
    job = JobView(evidence)
    if evidence.log:
        verdict = diagnose_with_log(job, evidence.log)
        return verdict and with_circumstances(_unproven_if_untested(job, verdict), evidence)
    finding = find_mismatch(job)
    if finding is None:
        graph = WaitGraph(job)
        finding = find_exit(job, graph) or find_creation_mismatch(job) or find_wrong_world_size(job)
        finding = finding or _find_partial_hang(job, graph) or find_hang(job, graph) or find_idle(job)
        if finding and finding.verdict.cause is Cause.STUCK and not finding.culprits:
            finding = suspect_mismatch(job) or finding
    if finding is None:
        return None
    may_only_wait = evidence.idle and not finding.verdict.proven and not any(map(holds_exception, job.ranks.values()))
    return with_circumstances(_unproven_if_untested(job, replace(explain(job, finding), idle=may_only_wait)), evidence)


def _find_partial_hang(job: JobView, graph: WaitGraph) -> Finding | None:
    """A hang among some ranks while others go on. The passing waits of those others must not hide it."""
    evidence = job.evidence
    if not evidence.part_still_s:
        return None
    moving = {rank for rank, each in job.ranks.items() if each.still_s < evidence.part_still_s}
    # A moving rank may only just have called the operation in which the others have waited for it.
    joined = [x for x in graph.operations if not x.late and not moving.isdisjoint(x.participants)]
    moving.update(rank for operation in joined for rank in operation.waiters)
    part = JobView(replace(evidence, settled=evidence.part_settled))
    if (finding := find_hang(part, WaitGraph(part, left_out=graph.with_waiters(moving)))) is None:
        return None
    note = "The rest of the job is still making progress."
    return replace(finding, verdict=replace(finding.verdict, partial=True, notes=(*finding.verdict.notes, note)))


def _unproven_if_untested(job: JobView, verdict: Verdict) -> Verdict:
    """Withdraws the proof on an untested backend or torch. An exit stays proven, because the kernel reports it."""
    groups = [verdict.group] if verdict.group else list(job.histories)
    is_untested = any(group.untested_torch for group in job.histories) or not all(x.traits.tested for x in groups)
    if verdict.cause is Cause.EXITED or not is_untested:
        return verdict
    note = "This verdict is not proven, because stallwatch has not been tested with this backend or torch version."
    return replace(verdict, proven=False, notes=(*verdict.notes, note))
