"""Passes the coordinator's request for NCCL's RAS status to a rank's hook, and waits for the answer."""

import asyncio

from stallwatch.agent.ranks.state import Rank
from stallwatch.model.heartbeat import ToHook
from stallwatch.model.ras import MAX_RAS_BYTES, RAS_DEADLINE_S, RasStatus

_TRANSIT_S = 2.0


class RasQueries:
    """The queries that hooks have yet to answer. An answer that nobody has asked for is dropped."""

    def __init__(self) -> None:
        self._waiting: dict[Rank, asyncio.Future[RasStatus]] = {}

    async def ask(self, ranks: list[Rank]) -> RasStatus:
        rank = next(iter(ranks), None)
        if rank is None or rank.send is None or rank in self._waiting:
            return RasStatus(problem="the rank that should ask it is gone or busy")
        answer = self._waiting[rank] = asyncio.get_running_loop().create_future()
        try:
            rank.send(ToHook(ask_ras=True))
            await asyncio.wait([answer], timeout=RAS_DEADLINE_S + _TRANSIT_S)
            return answer.result() if answer.done() else RasStatus(problem="the rank that should ask it did not answer")
        finally:
            del self._waiting[rank]

    def on_answer(self, rank: Rank, status: RasStatus) -> None:
        if (answer := self._waiting.get(rank)) and not answer.done() and len(status.data) <= MAX_RAS_BYTES:
            answer.set_result(status)
