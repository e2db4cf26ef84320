"""Brings the dumps that were left on nodes into an incident's folder, also after the job has ended."""

import asyncio
import contextlib
import re
import weakref
from collections import defaultdict
from collections.abc import Collection

from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.evidence.collector import DUMP_S, LOOK_S, NO_ANSWER, UNWATCHED
from stallwatch.coordinator.jobs.registry import AgentConnection, JobAttempt, RankProcess
from stallwatch.incidents.files import DUMPS, INCIDENTS, dumps_in
from stallwatch.model.cluster import Answer, Command, SaveDumps
from stallwatch.model.incident import Document
from stallwatch.model.ranks import rank_ranges
from stallwatch.model.vocabulary import Presence

AT_ONCE = 8  # dumps in flight
ROUND_S = 30.0  # a request starts no transfer after this long, and its caller asks again
MAX_RANGES = 1024
CATCH_UP_EVERY_S = 2.0


def parse_ranks(text: str, world_size: int) -> set[int]:
    """Such as '0, 8-15'; all ranks if empty. Raises ValueError."""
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
    """`max_bytes` caps one incident's dumps, so that a fetch does not push the others out of the state folder."""

    def __init__(self, coordinator: Coordinator, max_bytes: float) -> None:
        self._coordinator, self._max_bytes = coordinator, max_bytes
        self._store = coordinator.incidents.store
        self._one_at_a_time = asyncio.Lock()
        self._asked: weakref.WeakKeyDictionary[AgentConnection, set[str]] = weakref.WeakKeyDictionary()

    async def run(self) -> None:
        """A node that was away when its job's dumps were taken makes up for it, if the job still hangs."""
        while True:
            await asyncio.sleep(CATCH_UP_EVERY_S)
            await asyncio.gather(
                *(self._catch_up(x.job, x.hang.document) for x in self._coordinator.current() if x.hang)
            )

    async def _catch_up(self, job: JobAttempt, document: Document) -> None:
        name, now = document["id"], self._coordinator.now()
        back: dict[AgentConnection, list[RankProcess]] = defaultdict(list)
        for missing in document.get("missing_dumps", ()):
            seat = job.seats.get(missing["rank"]) if missing["reason"].endswith((NO_ANSWER, UNWATCHED)) else None
            if seat and seat.presence(now) is Presence.WATCHED and name not in self._asked.get(seat.node, ()):
                back[seat.node].append(seat)

        async def ask(node: AgentConnection, seats: list[RankProcess]) -> None:
            self._asked.setdefault(node, set()).add(name)
            ranks = tuple(seat.identity.rank for seat in seats)
            order = SaveDumps(name, tuple(seat.status.process for seat in seats), ranks, force=True)
            for dump in (await _ask(node, Command(save_dumps=order), DUMP_S)).dumps:
                if dump.data and dump.rank in ranks:
                    await self._write(name, dump.rank, dump.data)

        if back:
            await asyncio.gather(*(ask(node, seats) for node, seats in back.items()))
            await self._recount(document, (await asyncio.to_thread(self._sizes, name)).keys())

    async def fetch(self, document: Document, ranks: Collection[int]) -> Document:
        async with self._one_at_a_time:
            return await self._fetch(document, ranks)

    async def _fetch(self, document: Document, ranks: Collection[int]) -> Document:
        name, now = document["id"], self._coordinator.now
        sizes = await asyncio.to_thread(self._sizes, name)
        had, total, problem = len(sizes), sum(sizes.values()), ""
        wanted = set(ranks) - sizes.keys()
        holders = await self._holders(name) if wanted else {}
        queue = sorted(wanted & holders.keys(), reverse=True)
        until = now() + ROUND_S

        async def transfer() -> None:
            nonlocal total, problem
            while queue and not problem and now() < until:
                rank = queue.pop()
                answer = await _ask(holders[rank], Command(save_dumps=SaveDumps(name, (), (rank,))), DUMP_S)
                if not (data := next((dump.data for dump in answer.dumps if dump.rank == rank), b"")):
                    continue
                if (total := total + len(data)) > self._max_bytes:
                    problem = "one incident's dumps may fill half of max_state_mb; raise it, or name fewer ranks"
                    return
                if failure := await self._write(name, rank, data):
                    problem = failure
                    return
                sizes[rank] = len(data)

        await asyncio.gather(*(transfer() for _ in range(AT_ONCE)))
        if len(sizes) > had:
            await self._recount(document, sizes.keys(), dumps_on_nodes=bool(holders.keys() - sizes.keys()))
        return {
            "id": name,
            "folder": str(self._store.folder(INCIDENTS, name).absolute()),
            "world_size": document["world_size"],
            "dumps": len(sizes),
            "fetched": len(sizes) - had,
            "remaining": 0 if problem else len(queue),
            "missing": rank_ranges(wanted - sizes.keys()),
            "problem": problem,
        }

    async def _write(self, name: str, rank: int, data: bytes) -> str:
        try:
            await asyncio.to_thread(self._store.write_dump, INCIDENTS, name, rank, data)
        except OSError as error:
            return f"cannot write to {self._store.root}: {error.strerror}"
        return ""

    async def _recount(self, document: Document, held: Collection[int], **more: bool) -> None:
        missing = [each for each in document.get("missing_dumps", ()) if each["rank"] not in held]
        await self._coordinator.incidents.amend(document, {"dumps": len(held), "missing_dumps": missing, **more})

    async def _holders(self, name: str) -> dict[int, AgentConnection]:
        nodes = list(self._coordinator.nodes)
        answers = await asyncio.gather(*(_ask(node, Command(find_dumps=name), LOOK_S) for node in nodes))
        return {rank: node for node, answer in zip(nodes, answers, strict=True) for rank in answer.kept_dumps}

    def _sizes(self, name: str) -> dict[int, int]:
        with contextlib.suppress(OSError):
            files = dumps_in(self._store.folder(INCIDENTS, name) / DUMPS)
            return {rank: file.stat().st_size for rank, file in files.items()}
        return {}


async def _ask(node: AgentConnection, command: Command, deadline_s: float) -> Answer:
    with contextlib.suppress(ConnectionError, asyncio.TimeoutError):
        return await asyncio.wait_for(node.link.request(command), deadline_s)
    return Answer()
