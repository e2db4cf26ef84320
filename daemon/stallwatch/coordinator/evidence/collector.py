"""Asks the nodes of a job for something, and goes on with whatever arrives by the deadline."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial

from stallwatch.coordinator.jobs.registry import AgentConnection, JobAttempt, RankProcess, Registry
from stallwatch.model.cluster import (
    STILL_AFTER_S,
    Abort,
    Answer,
    CollectEvidence,
    Command,
    Digest,
    Dump,
    Sample,
    SaveDumps,
)
from stallwatch.model.evidence import Evidence, RankEvidence
from stallwatch.model.vocabulary import Presence

LOOK_S = 12.0
DUMP_S = 30.0
STRAGGLER_GRACE_S = 2.0  # once nearly all nodes have answered, the rest get this much longer
MAX_EXTENSIONS = 30  # of a deadline, by that grace each
_CROWD = 16
ENTRY_BUDGET = 32_768  # for one look at a whole job
MIN_ENTRIES = 4
MAX_SOURCE_BYTES = 8 << 20
NO_ANSWER, UNWATCHED = "did not answer", "it is not watched"


class EvidenceCollector:
    def __init__(self, job: JobAttempt, registry: Registry, clock: Callable[[], float]) -> None:
        self._job, self._registry, self._clock = job, registry, clock
        self.reading_s = 0.0  # the longest that the last sample held a rank's GIL

    async def look(self, request: CollectEvidence, ranks: Collection[int] | None = None) -> Evidence:
        job = self._job
        seats, asked_at = self._seats(ranks), self._clock()
        generations = {seat.identity.rank: seat.status.generation for seat in seats}
        max_entries = max(request.max_entries, MIN_ENTRIES, min(2000, ENTRY_BUDGET // max(len(seats), 1)))
        answers = await self._ask(
            seats,
            lambda own: Command(look=replace(request, processes=_processes(own), max_entries=max_entries)),
            LOOK_S,
        )
        found: dict[int, RankEvidence] = {}
        sources: dict[str, str] = {}
        source_bytes = 0
        for node, answer in answers.items():
            for status in answer.statuses:
                if status.process in node.seats:
                    self._registry.update(node, status)
            for evidence in filter(_is_sound, answer.evidence):
                seat = job.seats.get(evidence.rank)
                # Only a rank that stayed in one round of init_process_group can be compared with the others.
                if seat and seat.node is node and evidence.generation == generations.get(evidence.rank):
                    found[evidence.rank] = evidence
            for source in answer.sources:
                if (
                    source.file not in sources
                    and (source_bytes := source_bytes + len(source.content)) <= MAX_SOURCE_BYTES
                ):
                    sources[source.file] = source.content
        now = self._clock()
        for seat in seats:
            if seat.identity.rank not in found:
                found[seat.identity.rank] = _unanswered(seat, seat.presence(now), asked_at)
        return Evidence(job.world_size, found, live=True, sources=sources)

    async def sample(self) -> list[Digest]:
        answers = await self._ask(self._seats(None), lambda own: Command(sample=Sample(_processes(own))), LOOK_S)
        self.reading_s = max((answer.reading_s for answer in answers.values()), default=0.0)
        return [digest for answer in answers.values() for digest in answer.digests]

    async def dumps(self, name: str, wanted: Collection[int], force: bool) -> dict[int, Dump]:
        """Every rank dumps on its own node, and those in `wanted` are sent here."""

        def command(own: list[RankProcess]) -> Command:
            send = tuple(seat.identity.rank for seat in own if seat.identity.rank in wanted)
            return Command(save_dumps=SaveDumps(name, _processes(own), send, force))

        answers = await self._ask(self._seats(None), command, DUMP_S)
        seats = self._job.seats
        dumps = {
            x.rank: x
            for node, answer in answers.items()
            for x in answer.dumps
            if x.rank in seats and seats[x.rank].node is node
        }
        for rank in wanted:
            why = f"{seats[rank].node.name} {NO_ANSWER}" if rank in seats else UNWATCHED
            dumps.setdefault(rank, Dump(rank, problem=why))
        return dumps

    async def abort(self) -> None:
        await self._ask(self._seats(None), lambda own: Command(abort=Abort(_processes(own))), LOOK_S)

    def _seats(self, ranks: Iterable[int] | None) -> list[RankProcess]:
        seats = self._job.seats
        return list(seats.values()) if ranks is None else [seats[rank] for rank in ranks if rank in seats]

    async def _ask(
        self, seats: list[RankProcess], command: Callable[[list[RankProcess]], Command], deadline_s: float
    ) -> dict[AgentConnection, Answer]:
        by_node: dict[AgentConnection, list[RankProcess]] = defaultdict(list)
        now = self._clock()
        for seat in seats:
            if seat.presence(now) is Presence.WATCHED:
                by_node[seat.node].append(seat)
        answers: dict[AgentConnection, Answer] = {}

        async def ask(node: AgentConnection, own: list[RankProcess]) -> None:
            try:
                answers[node] = await node.link.request(command(own))
                node.is_tardy = False
            except ConnectionError:
                pass

        if not by_node:
            return {}
        tasks = {node: asyncio.create_task(ask(node, own)) for node, own in by_node.items()}
        # Questions stay open after we have gone on, so that a node that has caught up is waited for again.
        unanswered = dict(tasks)
        for node, task in tasks.items():
            task.add_done_callback(partial(unanswered.pop, node))
        asyncio.get_running_loop().call_later(deadline_s, _give_up, unanswered, len(unanswered), MAX_EXTENSIONS)
        punctual = [node for node in by_node if not node.is_tardy] or list(by_node)
        spare = len(punctual) // 50 if len(seats) == len(self._job.seats) else 0
        await _all_but(spare, [tasks[node] for node in punctual])
        # A rank that does not wait like the others is the likely culprit, and the slowest to look at.
        if odd := [tasks[node] for node in punctual if not tasks[node].done() and any(map(_is_odd, by_node[node]))]:
            await asyncio.wait(odd)
        if late := [task for task in tasks.values() if not task.done()]:
            await asyncio.wait(late, timeout=STRAGGLER_GRACE_S)
        return dict(answers)


def _give_up(unanswered: dict[AgentConnection, asyncio.Task[None]], before: int, extensions: int) -> None:
    """While many answers are still coming in, it is we who are slow."""
    if extensions and _CROWD <= len(unanswered) < before:
        asyncio.get_running_loop().call_later(STRAGGLER_GRACE_S, _give_up, unanswered, len(unanswered), extensions - 1)
        return
    for node, task in unanswered.items():
        node.is_tardy = task.cancel()


async def _all_but(spare: int, tasks: list[asyncio.Task[None]]) -> None:
    pending, enough = len(tasks), asyncio.Event()

    def count(task: asyncio.Task[None]) -> None:
        nonlocal pending
        if (pending := pending - 1) <= spare:
            enough.set()

    for task in tasks:
        task.add_done_callback(count)
    await enough.wait()


def _is_sound(evidence: RankEvidence) -> bool:
    return all(0 <= entry.group < len(evidence.groups) for entry in evidence.entries)


def _is_odd(seat: RankProcess) -> bool:
    return seat.status.silent or not seat.status.waiting


def _processes(seats: list[RankProcess]) -> tuple[str, ...]:
    return tuple(seat.status.process for seat in seats)


def _unanswered(seat: RankProcess, presence: Presence, asked_at: float) -> RankEvidence:
    """A late answer does not make a late rank. Only a fresh report that it stands outside any operation does."""
    status = seat.status
    is_late = seat.heard_at > asked_at and not status.waiting and status.still_s >= STILL_AFTER_S
    if presence is Presence.WATCHED and not is_late:
        presence = Presence.UNWATCHED
    return RankEvidence(
        rank=seat.identity.rank,
        host=seat.node.name,
        presence=presence,
        phase=status.phase,
        generation=status.generation,
        current=False,
        told_to_end=status.told_to_end,
        still_s=status.still_s,
        idle_s=status.idle_s,
        gaps=(f"{seat.node.name} {NO_ANSWER}",),
    )
