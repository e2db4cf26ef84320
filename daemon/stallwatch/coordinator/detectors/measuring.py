"""Asks a job's agents to measure its ranks, and keeps only the answers that each agent is entitled to give."""

from collections.abc import Callable, Collection, Iterator

from stallwatch.coordinator.evidence.collector import ANSWER_S, ENTRY_BUDGET, ask_each, keys_of, watched_by_agent
from stallwatch.coordinator.jobs.attempt import JobAttempt
from stallwatch.model.cluster import Answer, Command
from stallwatch.model.evidence import RankEvidence
from stallwatch.model.replicas import ReadCalls, TraceWeights, WeightTrace
from stallwatch.model.steps import MAX_PROFILE_ITEMS, RankProfile, TakeProfile

ITEM_BUDGET = 1 << 15  # for one profile of a whole job
MIN_ITEMS = 3  # for one rank
PROFILE_GRACE_S, TRACE_GRACE_S = 8.0, 40.0
MAX_SOURCES = 64


class Measurer:
    """The requests to one job. Ranks that do not answer are left out of the results."""

    def __init__(self, job: JobAttempt, clock: Callable[[], float]) -> None:
        self._job, self._clock = job, clock

    async def profile(self, seconds: float, ranks: Collection[int] | None = None) -> dict[int, RankProfile]:
        """Of these ranks, or of all."""
        ranks = self._job.ranks if ranks is None else ranks
        items = max(MIN_ITEMS, min(MAX_PROFILE_ITEMS, ITEM_BUDGET // self._job.world_size))
        answers = await self._ask(
            ranks, lambda own: Command(profile=TakeProfile(seconds, items, own)), seconds + PROFILE_GRACE_S
        )
        return {each.rank: each for own, answer in answers for each in answer.profiles if each.rank in own}

    async def trace(self, ranks: Collection[int], optimizer: int, piece: int, seconds: float) -> dict[int, WeightTrace]:
        answers = await self._ask(
            ranks,
            lambda own: Command(trace_weights=TraceWeights(optimizer, piece, seconds, own)),
            seconds + TRACE_GRACE_S,
        )
        return {each.rank: each for own, answer in answers for each in answer.weight_traces if each.rank in own}

    async def calls(self, ranks: Collection[int]) -> tuple[dict[int, RankEvidence], dict[str, str], float]:
        """The ranks' latest entries, the source files that those name, and the longest that reading held a GIL."""
        most = ENTRY_BUDGET // max(len(ranks), 1)
        answers = list(await self._ask(ranks, lambda own: Command(read_calls=ReadCalls(own, most)), ANSWER_S))
        found = {x.rank: x for own, answer in answers for x in answer.evidence if x.rank in own and x.entries}
        sources = {each.file: each.content for _, answer in answers for each in answer.sources[:MAX_SOURCES]}
        return found, sources, max((answer.reading_s for _, answer in answers), default=0.0)

    async def _ask(
        self, ranks: Collection[int], command: Callable[[tuple[str, ...]], Command], deadline_s: float
    ) -> Iterator[tuple[set[int], Answer]]:
        """Each answer, with the ranks that its agent was asked about."""
        known = (self._job.ranks.get(rank) for rank in ranks)
        by_agent = watched_by_agent((x for x in known if x and not x.basics.ended and x.status.totals), self._clock())
        answers = await ask_each(((agent, command(keys_of(own))) for agent, own in by_agent.items()), deadline_s)
        asked = ({process.identity.rank for process in own} for own in by_agent.values())
        return ((own, answer) for own, answer in zip(asked, answers, strict=True) if answer)
