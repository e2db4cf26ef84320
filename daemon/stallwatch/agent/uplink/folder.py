"""Shortens what an agent sends about the ranks of large jobs."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from stallwatch.model.cluster import Answer, NodeReport, RankIdentity, RankStatus
from stallwatch.model.folding import LARGE_JOB, FoldedStatuses
from stallwatch.model.replicas import RankChecks, WeightCheck
from stallwatch.wire import folding

RANKS_PER_CHECK = 1024  # a job of n times as many ranks has every n-th check of its weights sent
_MAX_OPTIMIZERS = 64


class RankFolder:
    """Folds the reports and answers of one node. It learns from the reports which ranks are in a large job."""

    def __init__(self) -> None:
        self._large: dict[str, RankIdentity] = {}  # by process
        self._checked_steps: dict[str, dict[int, int]] = {}  # by process and optimizer

    def report(self, report: NodeReport) -> NodeReport:
        identities = ((x.process, x.identity or self._large.get(x.process)) for x in report.ranks)
        self._large = {process: own for process, own in identities if own and own.world_size > LARGE_JOB}
        self._checked_steps = {process: self._checked_steps.get(process, {}) for process in self._large}
        if not self._large:
            return report
        single, folded = self._fold(report.ranks)
        checks = (
            RankChecks(each.process, kept)
            for each in report.weight_checks
            if (kept := tuple(check for check in each.checks if self._is_wanted(each.process, check)))
        )
        return replace(report, ranks=single, folded=folded, weight_checks=tuple(checks))

    def answer(self, answer: Answer, with_evidence: bool) -> Answer:
        single, folded = self._fold(answer.statuses)
        answer = replace(answer, statuses=single, folded_statuses=folded)
        return folding.fold_evidence(answer) if with_evidence else answer

    def is_of_large_job(self, processes: Iterable[str]) -> bool:
        return any(process in self._large for process in processes)

    def _fold(self, statuses: Iterable[RankStatus]) -> tuple[tuple[RankStatus, ...], tuple[FoldedStatuses, ...]]:
        single, folded = [], []
        classes: dict[object, list[RankStatus]] = defaultdict(list)
        for status in statuses:
            if (identity := self._large.get(status.process)) and folding.is_ordinary(status):
                classes[identity.job_id, status.generation, status.recovers_itself].append(status)
            else:
                single.append(status)
        for alike in classes.values():
            if fold := folding.fold_statuses(sorted(alike, key=lambda status: status.process)):
                folded.append(fold)
            else:
                single += alike
        return tuple(single), tuple(folded)

    def _is_wanted(self, process: str, check: WeightCheck) -> bool:
        """The coordinator could not compare every check. They are a power of two of steps apart, so nodes that keep
        the multiples of a greater power of two keep the same steps."""
        if (identity := self._large.get(process)) is None or identity.world_size <= RANKS_PER_CHECK:
            return True
        steps = self._checked_steps[process]
        if len(steps) > _MAX_OPTIMIZERS:
            steps.clear()
        stride, steps[check.optimizer] = max(1, check.step - steps.get(check.optimizer, 0)), check.step
        return check.step % (1 << (stride * identity.world_size // RANKS_PER_CHECK - 1).bit_length()) == 0
