"""Sends one command to all the nodes of a job, and goes on with the answers that arrive by the deadline."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from typing import Any, TypeVar

from stallwatch.coordinator.jobs.attempt import AgentConnection, JobAttempt, RankProcess
from stallwatch.coordinator.jobs.registry import Registry
from stallwatch.incidents.record import MissingCode, MissingDump
from stallwatch.model.cluster import STILL_AFTER_S, Answer, CollectEvidence, Command, Digest, Sample, SaveDumps
from stallwatch.model.evidence import Evidence, RankEvidence
from stallwatch.model.vocabulary import Presence
from stallwatch.wire.codec import BadMessage
from stallwatch.wire.copying import copier

ANSWER_S = 12.0
DUMP_S = 30.0
SLOW_NODE_GRACE_S = 2.0  # once nearly all nodes have answered, the rest get this much longer
MAX_EXTENSIONS = 30  # of a deadline, by that grace each time
_MANY_NODES = 16
ENTRY_BUDGET = 32_768  # for one inspection of a whole job
MIN_ENTRIES, MAX_ENTRIES = 4, 2000  # for one rank
MAX_SOURCE_BYTES = 8 << 20
MAX_SAMPLED_RANKS = 16_384  # a larger job is sampled one part at a time, as a hang is not noticed during a sample
_NODES_PER_TURN = 64
_for_node = copier(CollectEvidence, "processes", "max_entries")

T = TypeVar("T")


@dataclass(frozen=True)
class CollectedDumps:
    """The dumps that were sent to the coordinator, and why each of the other wanted ones was not."""

    data: Mapping[int, bytes] = field(default_factory=dict)
    missing: Mapping[int, MissingDump] = field(default_factory=dict)
    more_on_nodes: bool = False


class EvidenceCollector:
    """Collects evidence, samples and dumps from the agents of one job."""

    def __init__(self, job: JobAttempt, registry: Registry, clock: Callable[[], float]) -> None:
        self._job, self._registry, self._clock = job, registry, clock
        self._samples = 0

    async def evidence(self, request: CollectEvidence, ranks: Collection[int] | None = None) -> Evidence:
        """Evidence on these ranks, or on all. A rank whose agent does not answer is described from its last report."""
        job = self._job
        processes, asked_at = self._processes(ranks), self._clock()
        generations = {process.identity.rank: process.basics.generation for process in processes}
        max_entries = max(request.max_entries, MIN_ENTRIES, min(MAX_ENTRIES, ENTRY_BUDGET // max(len(processes), 1)))
        job.inspections += 1
        try:
            answers = await self._ask(
                processes, lambda own: Command(look=_for_node(request, keys_of(own), max_entries)), ANSWER_S
            )
        finally:
            job.inspections -= 1
        found: dict[int, RankEvidence] = {}
        sources: dict[str, str] = {}
        source_bytes = 0
        is_well_formed: dict[tuple[int, int], bool] = {}  # folded ranks share their entries
        for agent, answer in answers.items():
            for evidence in answer.evidence:
                if (key := (id(evidence.entries), len(evidence.groups))) not in is_well_formed:
                    is_well_formed[key] = all(0 <= entry.group < len(evidence.groups) for entry in evidence.entries)
                # A rank that has called init_process_group again meanwhile cannot be compared with the others.
                is_comparable = is_well_formed[key] and evidence.generation == generations.get(evidence.rank)
                if is_comparable and self._is_own(agent, evidence.rank):
                    found[evidence.rank] = evidence
            for source in answer.sources:
                if source.file not in sources:
                    source_bytes += len(source.content)
                    if source_bytes <= MAX_SOURCE_BYTES:
                        sources[source.file] = source.content
        now = self._clock()
        for process in processes:
            if process.identity.rank not in found:
                found[process.identity.rank] = _from_last_report(process, process.presence(now), asked_at)
        return Evidence(job.world_size, found, live=True, sources=sources)

    async def sample(self) -> tuple[list[Digest], float]:
        """The nodes' checksums, and the longest time for which taking them held a rank's GIL."""
        size = self._job.world_size
        shares, self._samples = math.ceil(size / MAX_SAMPLED_RANKS), self._samples + 1
        share = self._samples % shares
        processes = self._processes(range(size * share // shares, size * (share + 1) // shares))
        answers = await self._ask(processes, lambda own: Command(sample=Sample(keys_of(own))), ANSWER_S)
        reading_s = max((answer.reading_s for answer in answers.values()), default=0.0)
        return [digest for answer in answers.values() for digest in answer.digests], reading_s

    async def dumps(self, name: str, wanted: Collection[int], force: bool) -> CollectedDumps:
        """Every rank's dump is saved on its node under `name`, and those in `wanted` are also sent here."""

        def command(own: list[RankProcess]) -> Command:
            send = tuple(process.identity.rank for process in own if process.identity.rank in wanted)
            return Command(save_dumps=SaveDumps(name, keys_of(own), send, force))

        answers = await self._ask(self._processes(None), command, DUMP_S)
        sent = {x.rank: x for agent, answer in answers.items() for x in answer.dumps if self._is_own(agent, x.rank)}
        data = {rank: dump.data for rank, dump in sent.items() if dump.data}
        missing = {}
        for rank in set(wanted) - data.keys():
            if rank in sent:
                code, reason = MissingCode.UNAVAILABLE, sent[rank].problem
            elif process := self._job.ranks.get(rank):
                code, reason = MissingCode.NO_ANSWER, _no_answer(process)
            else:
                code, reason = MissingCode.UNWATCHED, "no agent watches it"
            missing[rank] = MissingDump(rank=rank, reason=reason, code=code)
        return CollectedDumps(data, missing, more_on_nodes=len(wanted) < self._job.world_size)

    def _take_statuses(self, agent: AgentConnection, answer: Answer) -> None:
        """At once, because their ages count from the moment at which they are taken in."""
        for status in answer.statuses:
            if status.process in agent.processes:
                self._registry.update(agent, status)
        for folded in answer.folded_statuses:
            self._registry.update_folded(agent, folded)

    def _is_own(self, agent: AgentConnection, rank: int) -> bool:
        process = self._job.ranks.get(rank)
        return process is not None and process.agent is agent

    def _processes(self, ranks: Iterable[int] | None) -> list[RankProcess]:
        known = self._job.ranks
        return list(known.values()) if ranks is None else [known[rank] for rank in ranks if rank in known]

    async def _ask(
        self, processes: list[RankProcess], command: Callable[[list[RankProcess]], Command], deadline_s: float
    ) -> dict[AgentConnection, Answer]:
        by_agent = watched_by_agent(processes, self._clock())
        answers: dict[AgentConnection, Answer] = {}

        async def ask(agent: AgentConnection, own: list[RankProcess]) -> None:
            try:
                answer = await agent.link.request(command(own))
                agent.missed_last_deadline = False
                self._take_statuses(agent, answer)
                answers[agent] = answer
            except (ConnectionError, BadMessage):
                pass

        if not by_agent:
            return {}
        tasks = dict(zip(by_agent, await start_in_turns(starmap(ask, by_agent.items())), strict=True))
        # A request stays open after we have gone on, so that we notice when a slow node has caught up.
        unanswered = dict(tasks)
        for agent, task in tasks.items():
            task.add_done_callback(partial(unanswered.pop, agent))
        asyncio.get_running_loop().call_later(deadline_s, _give_up, unanswered, len(unanswered), MAX_EXTENSIONS)
        awaited = [agent for agent in by_agent if not agent.missed_last_deadline] or list(by_agent)
        slowest = len(awaited) // 50 if len(processes) >= min(len(self._job.ranks), MAX_SAMPLED_RANKS // 2) else 0
        await _wait_for_all_but(slowest, [tasks[agent] for agent in awaited])
        # The likely culprit is also the slowest rank to inspect, so its node always gets the full time.
        if needed := [tasks[x] for x in awaited if not tasks[x].done() and any(map(_is_likely_culprit, by_agent[x]))]:
            await asyncio.wait(needed)
        if late := [task for task in tasks.values() if not task.done()]:
            await asyncio.wait(late, timeout=SLOW_NODE_GRACE_S)
        return dict(answers)


def watched_by_agent(processes: Iterable[RankProcess], now: float) -> dict[AgentConnection, list[RankProcess]]:
    """The processes whose agent can be asked now, grouped by that agent."""
    by_agent: dict[AgentConnection, list[RankProcess]] = defaultdict(list)
    for process in processes:
        if process.presence(now) is Presence.WATCHED:
            by_agent[process.agent].append(process)
    return by_agent


def keys_of(processes: Iterable[RankProcess]) -> tuple[str, ...]:
    """The names by which commands refer to processes."""
    return tuple(process.basics.process for process in processes)


async def start_in_turns(work: Iterable[Coroutine[Any, Any, T]]) -> list[asyncio.Task[T]]:
    """Starts a task for each node, a few at a time. Thousands at once would hold up everything else for seconds."""
    tasks: list[asyncio.Task[T]] = []
    for each in work:
        tasks.append(asyncio.create_task(each))
        if len(tasks) % _NODES_PER_TURN == 0:
            await asyncio.sleep(0)
    return tasks


async def ask_each(commands: Iterable[tuple[AgentConnection, Command]], deadline_s: float) -> list[Answer | None]:
    """As `ask_one`, for many agents."""
    return await asyncio.gather(*await start_in_turns(ask_one(*each, deadline_s) for each in commands))


async def ask_one(agent: AgentConnection, command: Command, deadline_s: float) -> Answer | None:
    """None if the agent is gone, or misses the deadline."""
    try:
        return await asyncio.wait_for(agent.link.request(command), deadline_s)
    except (ConnectionError, asyncio.TimeoutError):
        return None


def _give_up(unanswered: dict[AgentConnection, asyncio.Task[None]], before: int, extensions: int) -> None:
    """While many answers are still coming in, the coordinator is the slow one, and the deadline is extended."""
    if extensions and _MANY_NODES <= len(unanswered) < before:
        asyncio.get_running_loop().call_later(SLOW_NODE_GRACE_S, _give_up, unanswered, len(unanswered), extensions - 1)
        return
    for agent, task in unanswered.items():
        agent.missed_last_deadline = task.cancel()


async def _wait_for_all_but(slowest: int, tasks: list[asyncio.Task[None]]) -> None:
    pending, enough = len(tasks), asyncio.Event()

    def count(task: asyncio.Task[None]) -> None:
        nonlocal pending
        if (pending := pending - 1) <= slowest:
            enough.set()

    for task in tasks:
        task.add_done_callback(count)
    await enough.wait()


def _is_likely_culprit(process: RankProcess) -> bool:
    return process.basics.silent or not process.is_waiting


def _no_answer(process: RankProcess) -> str:
    return f"{process.agent.name} did not answer"


def _from_last_report(process: RankProcess, presence: Presence, asked_at: float) -> RankEvidence:
    """A slow agent does not make its rank late. That takes a fresh report that the rank is in no operation."""
    status = process.status
    is_late = process.heard_at > asked_at and not status.waiting and status.still_s >= STILL_AFTER_S
    if presence is Presence.WATCHED and not is_late:
        presence = Presence.UNWATCHED
    return RankEvidence(
        rank=process.identity.rank,
        host=process.agent.name,
        presence=presence,
        phase=status.phase,
        generation=status.generation,
        current=False,
        told_to_end=status.told_to_end,
        still_s=status.still_s,
        idle_s=status.idle_s,
        gaps=(_no_answer(process),),
    )
