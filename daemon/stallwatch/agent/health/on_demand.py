"""Runs a probe on demand, for `stallwatch probe`, and waits for each rank's result."""

import asyncio
import json
import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from stallwatch.agent.extension import ExtensionHost, RankInfo
from stallwatch.model.checks import TOPIC, Request

MAX_PENDING_RUNS = 16


@dataclass(frozen=True, slots=True)
class Reply:
    """One rank's result of an on-demand run. `result` is a value of Result, or `refused` or `unjudged`."""

    result: str
    message: str


@dataclass
class _PendingRun:
    """One request: the processes that were asked, and their replies so far."""

    processes: frozenset[str]
    replies: dict[str, Reply] = field(default_factory=dict)
    complete: asyncio.Event = field(default_factory=asyncio.Event)


def send_request(node: ExtensionHost, rank: RankInfo, request: Request) -> None:
    node.send_to_hook(rank.process, TOPIC, json.dumps(asdict(request)).encode())


class OnDemandRuns:
    """The on-demand runs whose results someone is waiting for."""

    def __init__(self, node: ExtensionHost) -> None:
        self._node = node
        self._open: dict[int, _PendingRun] = {}

    @property
    def is_full(self) -> bool:
        return len(self._open) >= MAX_PENDING_RUNS

    async def ask(self, probe: str, ranks: list[RankInfo], wait_s: float) -> list[Reply]:
        """Asks the ranks to run the probe, and returns one reply for each. A rank that is too slow gets a timeout."""
        # The id is random, because a rank may still answer a request from before the agent restarted.
        request = Request(probe, secrets.randbits(48))
        pending = self._open[request.id] = _PendingRun(frozenset(rank.process for rank in ranks))
        try:
            for rank in ranks:
                send_request(self._node, rank, request)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(pending.complete.wait(), wait_s)
        finally:
            del self._open[request.id]
        no_reply = Reply(
            "timeout", f"timeout: no result in {wait_s:g} s; the probe runs when the rank next calls probe.step()"
        )
        return [pending.replies.get(rank.process, no_reply) for rank in ranks]

    def answer(self, request: int, rank: RankInfo, reply: Reply) -> None:
        pending = self._open.get(request)
        if pending and rank.process in pending.processes:
            pending.replies[rank.process] = reply
            if len(pending.replies) == len(pending.processes):
                pending.complete.set()
