"""The coordinator's side of the queries that agents pass on: how far it believes an agent, and how it replies."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from http import HTTPStatus
from urllib.parse import unquote

from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.jobs.attempt import AgentConnection, JobAttempt
from stallwatch.coordinator.web import queries
from stallwatch.model.cluster import ToAgent
from stallwatch.model.queries import Caller, Query, QueryReply
from stallwatch.wire.callers import local_caller, plain_address, tcp_client_uid
from stallwatch.wire.remote import MAX_COMMAND_BYTES, MAX_OPEN_QUERIES

log = logging.getLogger(__name__)

PIECE_BYTES = MAX_COMMAND_BYTES // 4
_NOT_TRUSTED = (
    "the coordinator does not take this agent's word for who is asking; "
    "set agent_token_file on both, or give the coordinator's --http address"
)


class RelayPolicy:
    """Decides what the users behind an agent may see. The agent says who they are, so it must be known itself."""

    def __init__(self, authenticates_agents: bool, has_http_token: bool) -> None:
        self._authenticates_agents = authenticates_agents
        self.has_http_token = has_http_token
        self.port = 0  # that agents connect to; known once the server listens

    async def agent_as_caller(self, peer: str) -> Caller:
        """What an agent may see in its own right. `peer` is its address in gRPC's form, such as 'ipv4:10.0.0.1:5'."""
        if self._authenticates_agents:
            return Caller(sees_all=True)
        host, _, port = unquote(peer).partition(":")[2].rpartition(":")
        try:
            client = plain_address(host.strip("[]"))
        except ValueError:
            return Caller()
        if not client.is_loopback:
            return Caller(sees_all=not self.has_http_token)  # only --insecure lets such an agent in
        # Any local user can connect as an agent.
        uid = await asyncio.to_thread(tcp_client_uid, (str(client), int(port)), self.port)
        return Caller() if uid is None else local_caller(uid)


class RelayedQueries:
    """Answers the queries of one agent. `send` returns once its message has left the stream's queue."""

    def __init__(
        self,
        coordinator: Coordinator,
        policy: RelayPolicy,
        agent: AgentConnection,
        peer: str,
        send: Callable[[ToAgent], Awaitable[None]],
    ) -> None:
        self._coordinator, self._policy, self._agent, self._peer, self._send = coordinator, policy, agent, peer, send
        self._answering: set[asyncio.Task[None]] = set()

    def start(self, query: Query) -> None:
        # An agent keeps to half of this, but may have given up on queries that still run here.
        if len(self._answering) < 2 * MAX_OPEN_QUERIES:
            task = asyncio.create_task(self._reply(query))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    async def _reply(self, query: Query) -> None:
        try:
            reply = await self._answer(query)
        except Exception:
            log.exception("could not answer a query from %s", self._agent.name)
            reply = QueryReply.refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "the coordinator failed; see its log")
        # One piece at a time, so that a long reply holds up no command.
        *starts, last = range(0, len(reply.body) or 1, PIECE_BYTES)
        for start in starts:
            await self._send(ToAgent(reply=QueryReply(0, reply.body[start : start + PIECE_BYTES], query.id)))
        await self._send(ToAgent(reply=QueryReply(reply.status, reply.body[last:], query.id)))

    async def _answer(self, query: Query) -> QueryReply:
        agent = await self._policy.agent_as_caller(self._peer)
        if not agent.sees_all:
            if agent.uid is None or not query.caller.may_see(agent.uid):
                return QueryReply.refusal(HTTPStatus.MISDIRECTED_REQUEST, _NOT_TRUSTED)
            query = replace(query, caller=agent)
        # Where a token guards the whole cluster, being root on one node must not take its place.
        within = self._is_on_node if self._policy.has_http_token else None
        return await queries.answer(self._coordinator, query, self._agent.name, within)

    def _is_on_node(self, job: JobAttempt) -> bool:
        return any(process.job is job for process in self._agent.processes.values())
