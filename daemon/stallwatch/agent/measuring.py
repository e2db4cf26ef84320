"""Carries out the commands that measure a moving job: take a profile, trace a weight, read the latest calls."""

import asyncio
from dataclasses import replace

from stallwatch.agent.inspection.inspector import Inspector
from stallwatch.agent.ranks.measurements import collective_share
from stallwatch.agent.ranks.state import Rank
from stallwatch.agent.ranks.table import RankTable
from stallwatch.model.cluster import Answer, Command
from stallwatch.model.evidence import RankEvidence, Source
from stallwatch.model.replicas import TraceWeights, WeightTrace
from stallwatch.model.steps import RankProfile, TakeProfile


class Measuring:
    """The agent's handlers for those commands. A rank that cannot answer is left out of the answer."""

    def __init__(self, ranks: RankTable, inspector: Inspector, sample_legacy_nccl: bool) -> None:
        self._ranks, self._inspector, self._sample_legacy_nccl = ranks, inspector, sample_legacy_nccl

    async def execute(self, command: Command) -> Answer:
        if profile := command.profile:
            profiles = await asyncio.gather(*(self._profile(x, profile) for x in self._select(profile.processes)))
            return Answer(profiles=tuple(filter(None, profiles)))
        if trace := command.trace_weights:
            traces = await asyncio.gather(*(self._trace(x, trace) for x in self._select(trace.processes)))
            return Answer(weight_traces=tuple(filter(None, traces)))
        if calls := command.read_calls:
            ranks = list(filter(self._may_read, self._select(calls.processes)))
            read = await asyncio.gather(*(self._entries(rank, calls.max_entries, frames=True) for rank in ranks))
            sources: tuple[Source, ...] = await self._inspector.sources(ranks[0], read[0]) if ranks else ()
            return Answer(evidence=tuple(read), sources=sources, reading_s=max(map(_reading_s, ranks), default=0.0))
        return Answer()

    def _select(self, processes: tuple[str, ...]) -> list[Rank]:
        """Older hooks send no totals, and would not answer. One that has left has an exit report, which must stay."""
        ranks = self._ranks.select(processes)
        return [x for x in ranks if x.heartbeat.totals and x.heartbeat.phase.is_active and x.exit is None]

    def _may_read(self, rank: Rank) -> bool:
        is_safe = self._sample_legacy_nccl or all(group.traits.safe_to_read_moving for group in rank.heartbeat.groups)
        return is_safe and rank.heartbeat.phase.is_active and not rank.is_silent

    async def _entries(self, rank: Rank, max_entries: int, frames: bool) -> RankEvidence:
        return await self._inspector.latest_entries(rank, max_entries, frames, force=self._sample_legacy_nccl)

    async def _profile(self, rank: Rank, request: TakeProfile) -> RankProfile | None:
        found = await rank.measurements.profile(rank.send, request) if rank.send else None
        if found and found.timing_is_on and not all(x.on_host for x in rank.heartbeat.groups) and self._may_read(rank):
            read = await self._entries(rank, 1 << 30, frames=False)
            share = collective_share(read.entries, [each.group for each in read.groups], found.seconds)
            found = replace(found, collective_share=share, reading_s=_reading_s(rank))
        return found and replace(found, rank=rank.identity.rank)

    async def _trace(self, rank: Rank, request: TraceWeights) -> WeightTrace | None:
        found = await rank.measurements.trace(rank.send, request) if rank.send else None
        return found and replace(found, rank=rank.identity.rank)


def _reading_s(rank: Rank) -> float:
    return rank.reading.reading_s if rank.reading else 0.0
