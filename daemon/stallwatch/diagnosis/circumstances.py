"""The facts beside a verdict: those that decide whether a restart can help, and the clues from its GPUs."""

from dataclasses import replace
from itertools import islice

from stallwatch.diagnosis.activity import faults_of
from stallwatch.model.evidence import MAX_LOOP_COUNTERS, Evidence
from stallwatch.model.job_log import EventKind
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import printable
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, Reason

MAX_CLUES = 4


def with_circumstances(verdict: Verdict, evidence: Evidence) -> Verdict:
    ranks = evidence.ranks.values()
    # A launcher also signals the ranks after one has died, but then the fault came first.
    is_told = any(x.told_to_end for x in ranks) and not any(x.exit and not x.told_to_end for x in ranks)
    nodes = tuple(sorted(set(filter(None, _faulty_nodes(verdict, evidence)))))
    highest = {x.name: x for x in sorted((x for rank in ranks for x in rank.loop_counters), key=lambda x: x.value)}
    counters = tuple(highest[name] for name in sorted(highest)[:MAX_LOOP_COUNTERS])
    notes = (*verdict.notes, *_gpu_clues(verdict, evidence))
    return replace(verdict, during_shutdown=is_told, faulty_nodes=nodes, loop_counters=counters, notes=notes)


def _gpu_clues(verdict: Verdict, evidence: Evidence) -> list[str]:
    """A note for each kind of error, those of the culprits first. Another process on the GPU may have caused it."""
    culprits = set(verdict.culprit_ranks)
    clues: dict[str, list[int]] = {}
    with_clues = [rank for rank in evidence.ranks.values() if rank.hardware and rank.hardware.clues]
    for rank in sorted(with_clues, key=lambda x: (x.rank not in culprits, x.rank)):
        for clue in rank.hardware.clues if rank.hardware else ():
            clues.setdefault(printable(clue.what, 200), []).append(rank.rank)
    return [f"The GPU of {name_ranks(ranks)} {what}." for what, ranks in islice(clues.items(), MAX_CLUES)]


def _faulty_nodes(verdict: Verdict, evidence: Evidence) -> list[str]:
    """NCCL's report of a network error does not count, because the fault may be at either end."""
    if verdict.cause is Cause.LOST:
        return [*verdict.nodes, *(culprit.host for culprit in verdict.culprits)]
    if verdict.reason not in (Reason.GPU_FAULT, Reason.NETWORK):
        return []
    if evidence.log and verdict.nodes:
        logged = [x.fault for x in evidence.log.of(EventKind.NODE_FAULT) if x.fault and x.host in verdict.nodes]
        return [] if logged and all(fault.ends_with_process for fault in logged) else list(verdict.nodes)
    nodes = []
    for rank in filter(None, map(evidence.ranks.get, verdict.culprit_ranks)):
        if faults := faults_of(rank):
            is_faulty = not all(fault.ends_with_process for fault in faults)
        else:
            is_faulty = rank.driver_hung or (rank.failure is not None and rank.failure == verdict.failure)
        if is_faulty:
            nodes.append(rank.host)
    return nodes
