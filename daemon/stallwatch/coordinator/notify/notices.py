"""Brings one message to a job's log, although the job's agents may be slow, restarting or cut off."""

import asyncio
from collections.abc import Callable, Iterable

from stallwatch.coordinator.evidence.collector import keys_of, watched_by_agent
from stallwatch.coordinator.jobs.attempt import AgentConnection, RankProcess
from stallwatch.model.cluster import Command, Notice

NOTICE_S = 7.0  # an agent may try two hooks, and then write by itself
MAX_NODES_TRIED = 3
KEEP_S = 600.0  # how long a message waits for a node to return
_POLL_S, _RANKS_PER_S = 0.25, 10_000  # each poll visits every rank


class Delivery:
    """One message. It goes to one node, and to the next only if that one cannot print it or does not answer in time.

    `ranks` returns the job's ranks, in the order in which to try them. An agent prints each `key` only once.
    """

    def __init__(self, text: str, key: str, ranks: Callable[[], Iterable[RankProcess]], clock: Callable[[], float]):
        self._text, self._key, self._ranks, self._clock = text, key, ranks, clock
        self._give_up_at = clock() + KEEP_S
        self._requests: dict[AgentConnection, asyncio.Task[bool | None]] = {}

    async def run(self) -> None:
        try:
            while await self._try_next_node():
                pass
        finally:
            for agent, request in self._requests.items():
                if request.cancel():
                    agent.missed_last_deadline = True  # so that the next message does not wait for it too

    async def _try_next_node(self) -> bool:
        """Returns whether to go on."""
        answers = [request.result() for request in self._requests.values() if request.done()]
        pending = [request for request in self._requests.values() if not request.done()]
        if True in answers:
            return False
        ranks = list(self._ranks())
        nodes = watched_by_agent(ranks, self._clock())
        untried = [agent for agent in nodes if agent not in self._requests]
        if untried and answers.count(False) + len(pending) < MAX_NODES_TRIED:
            agent = min(untried, key=lambda agent: agent.missed_last_deadline)
            self._requests[agent] = asyncio.create_task(self._ask(agent, nodes[agent]))
            await asyncio.wait([*pending, self._requests[agent]], timeout=NOTICE_S, return_when=asyncio.FIRST_COMPLETED)
            return True
        is_over = all(process.ended_at is not None for process in ranks)  # its log is closed by now
        if False in answers or is_over or self._clock() >= self._give_up_at:
            return False
        await asyncio.sleep(_POLL_S + len(ranks) / _RANKS_PER_S)
        return True

    async def _ask(self, agent: AgentConnection, ranks: list[RankProcess]) -> bool | None:
        """Whether the agent has printed the message. None if it is gone."""
        try:
            return (await agent.link.request(Command(notice=Notice(keys_of(ranks), self._text, self._key)))).printed
        except ConnectionError:
            return None
