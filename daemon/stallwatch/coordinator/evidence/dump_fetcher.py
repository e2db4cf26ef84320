"""Brings dumps that were left on the nodes into an incident's folder, also after the job has ended."""

import asyncio
import re
import weakref
from collections.abc import Collection

from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.evidence.collector import ANSWER_S, DUMP_S, ask_one, keys_of, watched_by_agent
from stallwatch.coordinator.jobs.attempt import AgentConnection, JobAttempt, RankProcess
from stallwatch.incidents.files import INCIDENTS
from stallwatch.incidents.record import IncidentRecord, MissingCode
from stallwatch.model.cluster import Answer, Command, SaveDumps
from stallwatch.model.incident import Document
from stallwatch.model.ranks import rank_ranges

AT_ONCE = 8  # dumps being transferred
ROUND_S = 30.0  # a request starts no transfer after this long, and its caller asks again
MAX_RANGES = 1024
CATCH_UP_EVERY_S = 2.0
_WORTH_ASKING_AGAIN = (MissingCode.NO_ANSWER, MissingCode.UNWATCHED, None)  # older records have no code


def parse_ranks(text: str, world_size: int) -> set[int]:
    """Reads a list such as '0, 8-15'. An empty one means all ranks. Raises ValueError."""
    parts = text.split(",") if text.strip() else [f"0-{world_size - 1}"]
    spans = []
    for part in parts[:MAX_RANGES]:
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"expected ranks such as 0,8-15, not {part[:40]!r}")
        spans.append((int(match[1]), int(match[2] or match[1])))
    if len(parts) > MAX_RANGES:
        raise ValueError(f"more than {MAX_RANGES:,} ranges of ranks")
    if (highest := max(last for _, last in spans)) >= world_size:
        raise ValueError(f"there is no rank {highest}: the job has {world_size:,}")
    ranks: set[int] = set()
    reached = 0
    for first, last in sorted(spans):
        ranks.update(range(max(first, reached), last + 1))
        reached = max(reached, last + 1)
    return ranks


class DumpFetcher:
    """Fetches dumps for `stallwatch incidents fetch`, and from nodes that were unreachable at the verdict.

    `max_bytes` caps one incident's dumps, so that a fetch does not push other incidents out of the state folder.
    """

    def __init__(self, coordinator: Coordinator, max_bytes: float) -> None:
        self._coordinator, self._max_bytes = coordinator, max_bytes
        self._repository, self._writer = coordinator.incidents.repository, coordinator.incidents.writer
        self._one_at_a_time = asyncio.Lock()
        self._asked: weakref.WeakKeyDictionary[AgentConnection, set[str]] = weakref.WeakKeyDictionary()

    async def run(self) -> None:
        """Asks each node that has come back for its missing dumps, while the job still hangs."""
        while True:
            await asyncio.sleep(CATCH_UP_EVERY_S)
            await asyncio.gather(
                *(self._catch_up(x.job, x.incident) for x in self._coordinator.current() if x.incident)
            )

    async def fetch(self, record: IncidentRecord, ranks: Collection[int]) -> Document:
        """Returns the body of the API's reply."""
        async with self._one_at_a_time:
            return await self._fetch(record, ranks)

    async def _catch_up(self, job: JobAttempt, record: IncidentRecord) -> None:
        name = record.id
        missing = (each.rank for each in record.missing_dumps if each.code in _WORTH_ASKING_AGAIN)
        by_agent = watched_by_agent((job.ranks[rank] for rank in missing if rank in job.ranks), self._coordinator.now())

        async def ask(agent: AgentConnection, processes: list[RankProcess]) -> None:
            self._asked.setdefault(agent, set()).add(name)
            ranks = tuple(process.identity.rank for process in processes)
            order = SaveDumps(name, keys_of(processes), ranks, force=True)
            for dump in (await ask_one(agent, Command(save_dumps=order), DUMP_S) or Answer()).dumps:
                if dump.data and dump.rank in ranks:
                    await self._writer.write_dump(INCIDENTS, name, dump.rank, dump.data)

        if requests := [ask(x, own) for x, own in by_agent.items() if name not in self._asked.get(x, ())]:
            await asyncio.gather(*requests)
            if sizes := await self._writer.dump_sizes(name):
                await self._update_counts(name, sizes.keys())

    async def _fetch(self, record: IncidentRecord, ranks: Collection[int]) -> Document:
        name, now, store = record.id, self._coordinator.now, self._repository.store
        sizes = await self._writer.dump_sizes(name)
        had, total, problem = len(sizes), sum(sizes.values()), ""
        wanted = set(ranks) - sizes.keys()
        holders = await self._holders(name) if wanted else {}
        queue = sorted(wanted & holders.keys(), reverse=True)
        until = now() + ROUND_S

        async def transfer() -> None:
            nonlocal total, problem
            while queue and not problem and now() < until:
                rank = queue.pop()
                command = Command(save_dumps=SaveDumps(name, (), (rank,)))
                answer = await ask_one(holders[rank], command, DUMP_S) or Answer()
                if not (data := next((dump.data for dump in answer.dumps if dump.rank == rank), b"")):
                    continue
                if (total := total + len(data)) > self._max_bytes:
                    problem = "one incident's dumps may fill half of max_state_mb; raise it, or name fewer ranks"
                    return
                if failure := await self._writer.write_dump(INCIDENTS, name, rank, data):
                    problem = f"cannot write to {store.root}: {failure}"
                    return
                sizes[rank] = len(data)

        await asyncio.gather(*(transfer() for _ in range(AT_ONCE)))
        if len(sizes) > had:
            await self._update_counts(name, sizes.keys(), dumps_on_nodes=bool(holders.keys() - sizes.keys()))
        return {
            "id": name,
            "folder": str(store.folder(INCIDENTS, name).absolute()),
            "world_size": record.world_size,
            "dumps": len(sizes),
            "fetched": len(sizes) - had,
            "remaining": 0 if problem else len(queue),
            "missing": rank_ranges(wanted - sizes.keys()),
            "problem": problem,
        }

    async def _update_counts(self, name: str, held: Collection[int], **more: bool) -> None:
        if record := self._repository.records.get(name):  # it may have been pruned meanwhile
            missing = tuple(each for each in record.missing_dumps if each.rank not in held)
            self._repository.update(record.with_changes(dumps=len(held), missing_dumps=missing, **more))
            await self._repository.written(name)

    async def _holders(self, name: str) -> dict[int, AgentConnection]:
        """Which agent has the dump of each rank."""
        agents = list(self._coordinator.agents)
        answers = await asyncio.gather(*(ask_one(agent, Command(find_dumps=name), ANSWER_S) for agent in agents))
        return {rank: agent for agent, x in zip(agents, answers, strict=True) if x for rank in x.kept_dumps}
