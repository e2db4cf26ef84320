"""Runs of a probe that someone has asked for and is waiting on."""

import asyncio
import json
import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from stallwatch.agent.extension import ExtensionHost, RankInfo
from stallwatch.model.checks import TOPIC, Request

MAX_DEMANDS = 16


@dataclass(frozen=True, slots=True)
class Reply:
    result: str
    message: str


@dataclass
class _Demand:
    processes: frozenset[str]
    replies: dict[str, Reply] = field(default_factory=dict)
    complete: asyncio.Event = field(default_factory=asyncio.Event)


def send_request(node: ExtensionHost, rank: RankInfo, request: Request) -> None:
    node.send_to_hook(rank.process, TOPIC, json.dumps(asdict(request)).encode())


class Demands:
    def __init__(self, node: ExtensionHost) -> None:
        self._node = node
        self._open: dict[int, _Demand] = {}

    @property
    def is_full(self) -> bool:
        return len(self._open) >= MAX_DEMANDS

    async def ask(self, probe: str, ranks: list[RankInfo], wait_s: float) -> list[Reply]:
        """One reply for each rank."""
        request = Request(probe, secrets.randbits(48))  # a rank may still hold a request of an earlier agent
        demand = self._open[request.id] = _Demand(frozenset(rank.process for rank in ranks))
        try:
            for rank in ranks:
                send_request(self._node, rank, request)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(demand.complete.wait(), wait_s)
        finally:
            del self._open[request.id]
        silent = Reply("timeout", f"timeout: no result in {wait_s:g} s; it runs at the rank's next probe.step()")
        return [demand.replies.get(rank.process, silent) for rank in ranks]

    def answer(self, request: int, rank: RankInfo, reply: Reply) -> None:
        demand = self._open.get(request)
        if demand and rank.process in demand.processes:
            demand.replies[rank.process] = reply
            if len(demand.replies) == len(demand.processes):
                demand.complete.set()
