"""The coordinator's gRPC server, to which the agents of other nodes connect."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpclib.health.v1.health_pb2 import HealthCheckResponse

from stallwatch import __version__
from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.jobs.attempt import AgentConnection
from stallwatch.coordinator.relay import RelayedQueries, RelayPolicy
from stallwatch.model.cluster import Answer, Command, FromAgent, ToAgent
from stallwatch.model.text import printable
from stallwatch.wire import codec, folding, remote, versions
from stallwatch.wire.copying import copier
from stallwatch.wire.credentials import BadCredentials, Credentials, TokenCheck, bearer
from stallwatch.wire.endpoints import HEALTH_CHECK, JOIN, MAX_AGENT_MESSAGE_PARTS, CannotListen
from stallwatch.wire.throttle import Throttle

log = logging.getLogger(__name__)

MAX_NODES = 32_768
MAX_NODE_NAME = 253
MAX_QUEUED_COMMANDS = 2048
MESSAGES_PER_S = 200
BUSY_SHARE = 0.1
_numbered, _with_evidence = copier(Command, "id"), copier(Answer, "evidence", "folded_evidence")


class _AgentStream:
    """One agent's stream. A single task writes to it, because gRPC allows one write at a time."""

    def __init__(self, context: Any, protocol: int) -> None:
        self._context, self._protocol = context, protocol
        self._outbox: asyncio.Queue[ToAgent] = asyncio.Queue(MAX_QUEUED_COMMANDS)
        self._questions: dict[int, asyncio.Future[Answer | None]] = {}
        self._last_id = 0
        self._is_drained = asyncio.Event()
        self._gap_s = self._sent_at = 0.0
        self._writer = asyncio.create_task(self._write())
        self._writer.add_done_callback(lambda _: self._is_drained.set())

    async def request(self, command: Command) -> Answer:
        number = self._last_id = self._last_id + 1
        if self._writer.done() or not self.send(ToAgent(_numbered(command, number))):
            raise ConnectionError("the agent is gone, or does not read")
        question = self._questions[number] = asyncio.get_running_loop().create_future()
        try:
            answer: Answer | None = await question
        finally:
            del self._questions[number]
        if answer is None:
            raise ConnectionError("the agent is gone")
        return answer

    def send(self, message: ToAgent) -> bool:
        if self._outbox.full():
            return False
        self._outbox.put_nowait(message)
        self._sent_at = time.monotonic()
        return True

    async def send_when_idle(self, message: ToAgent) -> None:
        """Waits until nothing else is queued, and then queues the message. It is dropped if the stream has ended."""
        while not (self._outbox.empty() or self._writer.done()):
            self._is_drained.clear()
            await self._is_drained.wait()
        if not self._writer.done():
            self.send(message)

    def send_report_gap(self, gap_s: float) -> None:
        """Tells the agent how often it may report. The message is also its sign that the coordinator is alive."""
        if abs(gap_s - self._gap_s) > gap_s / 4 or time.monotonic() - self._sent_at > remote.IDLE_MESSAGE_S:
            self._gap_s = gap_s
            self.send(ToAgent(report_gap_s=gap_s, protocol=versions.PROTOCOL, answers_queries=True, reads_folds=True))

    def deliver_answer(self, number: int, answer: Answer | None) -> None:
        if (question := self._questions.get(number)) and not question.done():
            question.set_result(answer)

    def close(self) -> None:
        self._writer.cancel()
        for number in self._questions:
            self.deliver_answer(number, None)

    async def _write(self) -> None:
        with contextlib.suppress(grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError):
            while True:
                message = await self._outbox.get()
                if self._outbox.empty():
                    self._is_drained.set()
                if message.command is None or message.command.id in self._questions:  # else its deadline has passed
                    await self._context.write(codec.encode(versions.for_peer(message, self._protocol)))


class _Service(grpc.GenericRpcHandler):
    """The two gRPC methods: the stream that an agent joins by, and the standard health check."""

    def __init__(self, coordinator: Coordinator, tokens: TokenCheck | None, relay: RelayPolicy) -> None:
        self._coordinator, self._tokens, self._relay = coordinator, tokens, relay
        self._logged_refusals: set[str] = set()
        self._handlers: dict[str, Any] = {
            JOIN: grpc.stream_stream_rpc_method_handler(self._join),
            # As a stream, so that the request of a caller without a token need not be read.
            HEALTH_CHECK: grpc.stream_unary_rpc_method_handler(self._check_health),
        }

    def service(self, handler_call_details: Any) -> Any:
        return self._handlers.get(handler_call_details.method)

    async def _check_health(self, requests: Any, context: Any) -> bytes:
        return HealthCheckResponse(status=HealthCheckResponse.SERVING).SerializeToString()

    async def _join(self, requests: Any, context: Any) -> None:
        shown = bearer(dict(context.invocation_metadata() or ()).get("authorization", ""))
        if self._tokens and not self._tokens.accepts(shown):
            await self._refuse(context, grpc.StatusCode.UNAUTHENTICATED, "wrong token" if shown else "no token")
        if len(self._coordinator.agents) >= MAX_NODES:
            await self._refuse(context, grpc.StatusCode.RESOURCE_EXHAUSTED, f"{MAX_NODES:,} agents have joined already")
        try:
            first = await asyncio.wait_for(context.read(), remote.GREETING_S)
            if isinstance(first, bytes):
                await self._serve(*_read_greeting(first), context)
            else:  # `stallwatch doctor` closes the stream at once
                about = (versions.RELEASE_KEY, __version__), (versions.PROTOCOL_KEY, str(versions.PROTOCOL))
                context.set_trailing_metadata(about)
        except codec.BadMessage as error:
            await self._refuse(context, grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except asyncio.TimeoutError:
            await self._refuse(context, grpc.StatusCode.DEADLINE_EXCEEDED, "it did not name its node")

    async def _refuse(self, context: Any, code: grpc.StatusCode, why: str) -> None:
        refusal = printable(f"refused an agent at {context.peer().rpartition(':')[0]}: {why}")
        if refusal not in self._logged_refusals and len(self._logged_refusals) < 100:
            self._logged_refusals.add(refusal)
            log.warning("%s", refusal)
        await context.abort(code, why)

    async def _serve(self, name: str, protocol: int, context: Any) -> None:
        # Left to the first write, these would race with a refusal, and gRPC would then never end the stream.
        await context.send_initial_metadata(())
        coordinator, link, throttle = (
            self._coordinator,
            _AgentStream(context, protocol),
            Throttle(MESSAGES_PER_S, BUSY_SHARE),
        )
        agent = coordinator.join(name, link)
        queries = RelayedQueries(coordinator, self._relay, agent, context.peer(), link.send_when_idle)
        exiting: asyncio.Task[None] | None = None
        try:
            self._pace(agent, link)
            while isinstance(data := await context.read(), bytes):
                started = time.thread_time()
                message = codec.decode(FromAgent, data, MAX_AGENT_MESSAGE_PARTS)
                if message.report:
                    coordinator.on_report(agent, message.report)
                    self._pace(agent, link)
                if message.answer:
                    link.deliver_answer(message.answer.id, versions.from_peer(_unfolded(message.answer), protocol))
                if message.query:
                    queries.start(message.query)
                if message.wants_to_leave and exiting is None:
                    exiting = asyncio.create_task(self._allow_agent_exit(agent, link))
                del data, message  # they may be large, and the next one is seconds away
                if pause_s := throttle.charge(time.monotonic(), time.thread_time() - started):
                    await asyncio.sleep(pause_s)
        finally:
            if exiting:
                exiting.cancel()
            link.close()
            coordinator.leave(agent)

    def _pace(self, agent: AgentConnection, link: _AgentStream) -> None:
        gap_s = remote.report_gap_s(len(self._coordinator.agents))
        agent.allow_silence(remote.allowed_silence_s(gap_s))
        link.send_report_gap(gap_s)

    async def _allow_agent_exit(self, agent: AgentConnection, link: _AgentStream) -> None:
        await self._coordinator.wait_until_not_needed(agent)
        link.send(ToAgent(may_leave=True))


def _unfolded(answer: Answer) -> Answer:
    if not answer.folded_evidence:
        return answer
    return _with_evidence(answer, (*answer.evidence, *folding.unfold_evidence(answer.folded_evidence)), ())


def _read_greeting(data: bytes) -> tuple[str, int]:
    """The node's name and its agent's version."""
    message = codec.decode(FromAgent, data, MAX_AGENT_MESSAGE_PARTS)
    if not 0 < len(message.node) <= MAX_NODE_NAME:
        raise codec.BadMessage(f"the first message must name the node, in at most {MAX_NODE_NAME} characters")
    return printable(message.node), message.protocol


def _server_credentials(credentials: Credentials) -> grpc.ServerCredentials:
    demands_certificate = credentials.authority is not None and credentials.token_file is None
    loaded = credentials.key_pair(), credentials.trusted()

    def configuration() -> Any:
        pair, trusted = loaded
        assert pair is not None
        return grpc.ssl_server_certificate_configuration([pair], trusted if demands_certificate else None)

    checked_at = time.monotonic()

    def renewed() -> Any:
        """Called for each handshake."""
        nonlocal loaded, checked_at
        if time.monotonic() - checked_at < 1:
            return None
        checked_at, before = time.monotonic(), loaded
        with contextlib.suppress(BadCredentials):  # key and certificate are not replaced at the same instant
            loaded = credentials.key_pair(), credentials.trusted()
        return None if loaded == before else configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), renewed, demands_certificate)


@contextlib.asynccontextmanager
async def serve(
    coordinator: Coordinator, address: str, credentials: Credentials, has_http_token: bool = False
) -> AsyncIterator[int]:
    """Yields the port. Raises CannotListen or BadCredentials."""
    tokens = TokenCheck(credentials.token_file) if credentials.token_file else None
    relay = RelayPolicy(bool(tokens or (credentials.use_tls and credentials.authority)), has_http_token)
    server = grpc.aio.server(handlers=[_Service(coordinator, tokens, relay)], options=remote.COORDINATOR_OPTIONS)
    try:
        if credentials.use_tls:
            port = server.add_secure_port(address, _server_credentials(credentials))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise CannotListen(f"cannot listen on {address}: it is in use, or is no address of this node") from None
    relay.port = port
    await server.start()
    try:
        yield port
    finally:
        await server.stop(None)
