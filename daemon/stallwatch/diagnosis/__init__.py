"""Evidence -> verdict. Pure: no I/O, no clock, no torch."""

from dataclasses import replace

from stallwatch.diagnosis.creation import find_creation_mismatch
from stallwatch.diagnosis.exits import find_exit
from stallwatch.diagnosis.hangs import find_hang
from stallwatch.diagnosis.mismatch import find_mismatch, suspect_mismatch
from stallwatch.diagnosis.reasons import explain
from stallwatch.diagnosis.view import JobView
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
    finding = find_mismatch(job)
    if finding is None:
        graph = WaitGraph(job)
        finding = find_exit(job, graph) or find_creation_mismatch(job) or find_hang(job, graph)
        if finding and finding.verdict.cause is Cause.STUCK and not finding.culprits:
            finding = suspect_mismatch(job) or finding
    return None if finding is None else _doubting_untested(job, explain(job, finding))


def _doubting_untested(job: JobView, verdict: Verdict) -> Verdict:
    """The kernel reports an exit. Every other proof rests on how a backend behaves."""
    groups = [verdict.group] if verdict.group else list(job.tracks)
    is_untested = any(group.untested_torch for group in job.tracks) or not all(x.traits.tested for x in groups)
    if verdict.cause is Cause.EXITED or not is_untested:
        return verdict
    note = "This verdict is not proven, because stallwatch has not been tested with this backend or torch version."
    return replace(verdict, proven=False, notes=(*verdict.notes, note))
