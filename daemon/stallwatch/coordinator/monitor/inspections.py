"""Answers the state machine's questions about a job: collects evidence from its nodes, and diagnoses it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from stallwatch.coordinator.evidence.collector import EvidenceCollector
from stallwatch.coordinator.jobs.attempt import JobAttempt
from stallwatch.coordinator.monitor import messages as m
from stallwatch.coordinator.monitor.comparison import is_blocked, is_settled, is_unchanged, still_has_entries
from stallwatch.coordinator.monitor.policy import DETAILED_RANKS, representatives
from stallwatch.coordinator.monitor.schedule import MIN_GAP_S
from stallwatch.diagnosis import diagnose
from stallwatch.diagnosis.digests import disputed_blocks
from stallwatch.model.evidence import Evidence
from stallwatch.model.vocabulary import Cause, Presence, WarningKind
from stallwatch.runtime.worker import Worker

# `force` reads legacy NCCL even if it is moving, which can harm the job.
_IN_DETAIL = replace(m.ENTRIES_AND_STACKS, detail=True, force=True)


class Inspections:
    """The ways to read one job, from the cheapest to the most thorough. The diagnosis runs on `worker`."""

    def __init__(
        self, job: JobAttempt, collector: EvidenceCollector, worker: Worker, clock: Callable[[], float]
    ) -> None:
        self._job, self._collector, self._worker, self._clock = job, collector, worker, clock

    async def sample(self) -> m.Sampled:
        digests, reading_s = await self._collector.sample()
        # In a large job each rank sends few entries, so ask for the newest block, which is the least likely to be gone.
        return m.Sampled(tuple((group, starts[-1]) for group, starts in disputed_blocks(digests).items()), reading_s)

    async def inspect(self, order: m.Inspect) -> m.Inspected:
        if order.stall and (same_stall := await self._inspect_late_ranks(order.stall)):
            return m.Inspected(order, same_stall, collected_at=None)
        started_at = self._clock()
        evidence = replace(await self._collector.evidence(order.request), reported=order.reported)
        evidence = _within(order.scope, evidence)
        if order.previous and (interval_s := started_at - order.previous.collected_at) >= MIN_GAP_S * 0.9:
            settled = partial(is_settled, order.previous.evidence, evidence, interval_s)
            part_settled = bool(evidence.part_still_s) and settled(evidence.part_still_s)
            evidence = replace(evidence, settled=settled(), part_settled=part_settled)
        collected_at = self._clock()
        return m.Inspected(order, await self._diagnose(evidence), collected_at)

    async def confirm(self, order: m.Confirm) -> m.Confirmed:
        first, request = order.verdict, replace(order.inspection.request, detail=True, force=not order.verdict.partial)
        is_recorded_mismatch = first.proven and first.cause is Cause.MISMATCH and first.position > 0
        if is_recorded_mismatch and first.group:
            request = replace(request, focus_group=first.group.name, focus_position=max(1, first.position - 2))
        detailed = await self._collector.evidence(request, representatives(self._job.world_size, first))
        ranks = dict(order.evidence.ranks)
        ranks |= {rank: x for rank, x in detailed.ranks.items() if x.current or not ranks.get(rank, x).current}
        diagnosis = await self._diagnose(replace(order.evidence, ranks=ranks, sources=detailed.sources))
        is_gone = diagnosis.verdict is None or diagnosis.verdict.cause is not Cause.MISMATCH
        if is_recorded_mismatch and is_gone and not still_has_entries(detailed, first):
            diagnosis = m.Diagnosis(first, order.evidence)  # newer entries have overwritten those, but the proof holds
        return m.Confirmed(order, diagnosis)

    async def recheck(self, order: m.Recheck) -> m.Rechecked:
        request = replace(_IN_DETAIL, force=not order.scope.part_still_s)
        evidence = _within(order.scope, await self._collector.evidence(request))
        return m.Rechecked(
            await self._diagnose(replace(evidence, settled=order.was_proven, part_settled=order.was_proven))
        )

    async def for_warning(self, order: m.InspectForWarning) -> m.InspectedForWarning:
        if order.kind is WarningKind.NEAR_TIMEOUT:
            return m.InspectedForWarning(order.kind, await self._diagnose(await self._collector.evidence(_IN_DETAIL)))
        return m.InspectedForWarning(order.kind, await self.for_snapshot(force=False))

    async def for_snapshot(self, force: bool) -> m.Diagnosis:
        ranks = representatives(self._job.world_size, None)
        return m.Diagnosis(None, await self._collector.evidence(replace(_IN_DETAIL, force=force), ranks))

    async def _inspect_late_ranks(self, stall: m.Diagnosis) -> m.Diagnosis | None:
        """In a large job, blocked ranks that still report a wait are not read again. None if anything moved."""
        if self._job.world_size <= DETAILED_RANKS:
            return None
        known, now = stall.evidence, self._clock()
        in_doubt = [
            rank
            for rank, process in self._job.ranks.items()
            if not (process.is_waiting and process.presence(now) is Presence.WATCHED)
            or not (rank in known.ranks and is_blocked(known.ranks[rank]))
        ]
        fresh = await self._collector.evidence(m.ENTRIES_AND_STACKS, in_doubt)
        if not all(rank in known.ranks and is_unchanged(known.ranks[rank], x) for rank, x in fresh.ranks.items()):
            return None
        return m.Diagnosis(stall.verdict, replace(known, ranks={**known.ranks, **fresh.ranks}, settled=False))

    async def _diagnose(self, evidence: Evidence) -> m.Diagnosis:
        return m.Diagnosis(await self._worker.run(lambda: diagnose(evidence)), evidence)


def _within(scope: m.Scope, evidence: Evidence) -> Evidence:
    return replace(evidence, idle=scope.idle, part_still_s=scope.part_still_s)
