"""The agent's end of the link to a remote coordinator. It reconnects for ever, and nothing waits for it."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, Protocol

import grpc

from stallwatch.model.cluster import STILL_AFTER_S, Answer, Command, FromAgent, NodeReport, RankStatus, ToAgent
from stallwatch.model.text import printable
from stallwatch.wire import codec, remote, versions
from stallwatch.wire.credentials import BadCredentials, Credentials, read_tokens
from stallwatch.wire.endpoints import JOIN, MAX_AGENT_MESSAGE_BYTES

log = logging.getLogger(__name__)

# The longest pause stays below the time for which a restarted coordinator waits for a job's other nodes.
FIRST_RETRY_S, LAST_RETRY_S = 0.2, 3.0
SILENCE_S = 3 * remote.SIGN_OF_LIFE_S
MAX_RUNNING_COMMANDS = 2048
_BROKEN = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


class Reporter(Protocol):
    """The agent, as the link needs it."""

    name: str

    def resend(self) -> None: ...

    def execute(self, command: Command) -> Awaitable[Answer]: ...


class RemoteUplink:
    def __init__(self, agent: Reporter, address: str, credentials: Credentials) -> None:
        self._agent, self._address, self._credentials = agent, address, credentials
        self.report_gap_s = remote.report_gap_s(1)
        self.problem = ""  # why the last attempt to connect ended
        self._call: Any = None
        self._writing = asyncio.Lock()
        self._may_leave = asyncio.Event()
        self._commands: set[asyncio.Task[None]] = set()
        self._heard_at = self._reported_at = 0.0
        self._reported: dict[str, object] = {}
        self._protocol = versions.FIRST  # the coordinator's

    @property
    def connected(self) -> bool:
        return self._call is not None

    @property
    def report_every_s(self) -> float:
        return remote.report_every_s(self.report_gap_s)

    async def report(self, report: NodeReport) -> None:
        if self._call and time.monotonic() - self._heard_at > SILENCE_S:
            self._call.cancel()
        self._reported_at, self._reported = time.monotonic(), {x.process: _gist(x) for x in report.ranks}
        await self._send(self._call, FromAgent(report=report))

    async def leave(self, last_report: Callable[[], NodeReport]) -> None:
        """Stays until the ranks that have ended are judged. Those that live on become unwatched, rather than lost."""

        async def say_goodbye(call: Any) -> None:
            await self._send(call, FromAgent(report=last_report(), wants_to_leave=True))
            await self._may_leave.wait()
            await self._send(call, FromAgent(report=NodeReport(leaving=True)))
            await call.done_writing()
            await call.code()

        if self._call:
            await _within(remote.LEAVING_S + 2, say_goodbye(self._call))

    async def run(self) -> None:
        pause_s = FIRST_RETRY_S
        try:
            while True:
                started = time.monotonic()
                problem = await self._connect()
                if problem != self.problem and not self._may_leave.is_set():
                    log.warning("no coordinator at %s: %s", self._address, problem)
                self.problem = problem
                has_lasted = self._heard_at - started > LAST_RETRY_S
                pause_s = FIRST_RETRY_S if has_lasted else min(2 * pause_s, LAST_RETRY_S)
                await asyncio.sleep(random.uniform(pause_s / 2, pause_s))
        finally:
            for task in self._commands:
                task.cancel()

    async def _connect(self) -> str:
        """Returns why the connection ended. A new channel each time finds a new address and new certificates."""
        try:
            token_file = self._credentials.token_file
            metadata = [("authorization", f"Bearer {read_tokens(token_file)[0]}")] if token_file else []
            async with open_channel(self._address, self._credentials) as channel:
                listening = asyncio.create_task(self._listen(channel.stream_stream(JOIN)(metadata=metadata)))
                try:
                    # gRPC reports a cancelled call as a cancelled task, which must not be taken for our own end.
                    await asyncio.wait([listening])
                finally:
                    listening.cancel()
                    self._call = None
                return "it does not answer" if listening.cancelled() else listening.result()
        except (BadCredentials, codec.BadMessage) as error:
            return str(error)

    async def _listen(self, call: Any) -> str:
        deadline = asyncio.get_running_loop().call_later(2 * remote.GREETING_S, call.cancel)
        try:
            with contextlib.suppress(*_BROKEN):
                await call.write(codec.encode(FromAgent(node=self._agent.name, protocol=versions.PROTOCOL)))
                while isinstance(data := await call.read(), bytes):
                    deadline.cancel()
                    self._on_message(call, codec.decode(ToAgent, data))
            self._call = None
            return printable(f"{await call.details() or 'it closed the stream'} ({(await call.code()).name})", 400)
        finally:
            deadline.cancel()

    def _on_message(self, call: Any, message: ToAgent) -> None:
        self._heard_at = time.monotonic()
        if self._call is None:
            log.info("joined the coordinator at %s", self._address)
            self._agent.resend()
            self._call, self.problem, self._protocol = call, "", message.protocol
        if message.report_gap_s > 0:
            self.report_gap_s = min(message.report_gap_s, remote.report_gap_s(1 << 30))
        if message.may_leave:
            self._may_leave.set()
        if message.command and len(self._commands) < MAX_RUNNING_COMMANDS:
            # It outlives the connection: dumps are worth saving even if nobody hears of them.
            task = asyncio.create_task(self._obey(call, message.command))
            self._commands.add(task)
            task.add_done_callback(self._commands.discard)

    async def _obey(self, call: Any, command: Command) -> None:
        try:
            answer = await self._agent.execute(command)
        except Exception:
            log.exception("a command of the coordinator failed")
            answer = Answer(command.id)
        await self._send(call, FromAgent(answer=replace(answer, statuses=self._news_in(answer.statuses))))

    def _news_in(self, statuses: tuple[RankStatus, ...]) -> tuple[RankStatus, ...]:
        """Reports carry identities and groups, and in a large cluster one has often just said the rest."""
        known = self._reported if time.monotonic() - self._reported_at < 2 * self.report_gap_s else {}
        news = (status for status in statuses if known.get(status.process) != _gist(status))
        return tuple(replace(status, identity=None, groups_changed=False, groups=()) for status in news)

    async def _send(self, call: Any, message: FromAgent) -> None:
        """A report tells only what is new on its own connection, so nothing is kept for the next."""
        data = codec.encode(versions.for_peer(message, self._protocol))
        if message.answer and len(data) > MAX_AGENT_MESSAGE_BYTES:
            log.warning("dropped an answer of %d bytes, which the coordinator would refuse", len(data))
            data = codec.encode(FromAgent(answer=Answer(message.answer.id)))

        async def write() -> None:
            async with self._writing:
                if call is not None and call is self._call:
                    await call.write(data)

        await _within(SILENCE_S, write())


def _gist(status: RankStatus) -> object:
    is_held_up = status.waiting and status.still_s >= STILL_AFTER_S
    # Only a rank that waits can be left out: of any other, the latest sign of work matters.
    flags = status.phase, status.silent, status.stopped, status.told_to_end, status.failed
    return (status.progress, *flags) if is_held_up else object()


async def _within(deadline_s: float, work: Awaitable[None]) -> None:
    """In a task of its own, because a broken call may cancel whoever writes to it."""

    async def quietly() -> None:
        with contextlib.suppress(*_BROKEN):
            await work

    task = asyncio.create_task(quietly())
    try:
        await asyncio.wait([task], timeout=deadline_s)
    finally:
        task.cancel()


def open_channel(address: str, credentials: Credentials) -> grpc.aio.Channel:
    if not credentials.use_tls:
        return grpc.aio.insecure_channel(f"dns:///{address}", remote.AGENT_OPTIONS)
    key, chain = credentials.key_pair() or (None, None)
    tls = grpc.ssl_channel_credentials(credentials.trusted(), key, chain)
    return grpc.aio.secure_channel(f"dns:///{address}", tls, remote.AGENT_OPTIONS)
