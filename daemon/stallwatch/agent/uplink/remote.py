"""The agent's gRPC connection to a coordinator in another process."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol

import grpc

from stallwatch.agent.blocking import run_unless_hung
from stallwatch.agent.commands import always_answer
from stallwatch.agent.tasks import BackgroundTasks
from stallwatch.agent.uplink.folder import RankFolder
from stallwatch.agent.uplink.relay import Relay
from stallwatch.model.cluster import (
    STILL_AFTER_S,
    Answer,
    CollectEvidence,
    Command,
    FromAgent,
    NodeReport,
    RankStatus,
    ToAgent,
)
from stallwatch.model.queries import Query, QueryReply
from stallwatch.model.text import printable
from stallwatch.runtime.supervisor import Supervisor
from stallwatch.runtime.worker import Worker, WorkerBusy
from stallwatch.wire import codec, remote, versions
from stallwatch.wire.credentials import BadCredentials, Credentials, read_tokens
from stallwatch.wire.endpoints import JOIN, MAX_AGENT_MESSAGE_BYTES

log = logging.getLogger(__name__)

# The longest pause stays below the time for which a restarted coordinator waits for a job's other nodes.
FIRST_RETRY_S, LAST_RETRY_S = 0.2, 3.0
SILENCE_S = 2 * remote.IDLE_MESSAGE_S
MAX_RUNNING_COMMANDS = 2048
READ_SECRETS_S = 5.0
_BROKEN = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)
_SECRETS_DISK = Worker("credentials_disk")  # under Slurm, the files are on a shared file system


class LinkedAgent(Protocol):
    """What a RemoteUplink needs from its agent."""

    name: str

    def resend(self) -> None:
        """Reports every rank in full. It is called after each new connection."""

    def execute(self, command: Command) -> Awaitable[Answer]: ...


class _Secrets(NamedTuple):
    """The contents of the credentials' files, in the form that gRPC takes."""

    metadata: tuple[tuple[str, str], ...]
    tls: grpc.ChannelCredentials | None


class RemoteUplink:
    """Sends reports to the coordinator and answers its commands.

    It reconnects for as long as it runs. While there is no connection, the rest of the agent works on.
    """

    def __init__(
        self, agent: LinkedAgent, address: str, credentials: Credentials, supervisor: Supervisor | None = None
    ) -> None:
        self._agent, self._address, self._credentials = agent, address, credentials
        self._supervisor = supervisor = supervisor or Supervisor()
        self._disk = supervisor.add_worker(_SECRETS_DISK)
        self._secrets: _Secrets | None = None
        self.report_gap_s = remote.report_gap_s(1)
        self.problem = ""  # why the last attempt to connect ended
        self._call: Any = None
        self._writing = asyncio.Lock()
        self._may_leave = asyncio.Event()
        self._commands, self._writes = BackgroundTasks(supervisor), BackgroundTasks(supervisor)
        self._heard_at = self._reported_at = 0.0
        self._reported: dict[str, object] = {}  # the essentials of each status in the last report
        self._protocol = versions.FIRST  # the coordinator's
        self._answers_queries = False
        self._folder: RankFolder | None = None  # for a coordinator that reads folds
        self._relay = Relay(address, self._send_query)

    @property
    def connected(self) -> bool:
        return self._call is not None

    @property
    def report_every_s(self) -> float:
        # A coordinator that reads folds also waits longer for the nodes of a large cluster.
        return remote.report_every_s(self.report_gap_s, allows_long_silence=self._folder is not None)

    async def report(self, report: NodeReport) -> None:
        if self._call and time.monotonic() - self._heard_at > SILENCE_S:
            self._call.cancel()
        self._reported_at, self._reported = time.monotonic(), {x.process: _essentials(x) for x in report.ranks}
        await self._send(self._call, FromAgent(report=self._folder.report(report) if self._folder else report))

    async def ask(self, query: Query) -> QueryReply:
        """The coordinator's reply to a user's query, or why there is none."""
        if not self.connected:
            return self._relay.unreachable(self.problem or "it is still connecting")
        if not self._answers_queries:
            advice = f"this agent reports to an older coordinator at {self._address}; give its --http address"
            return QueryReply.refusal(HTTPStatus.MISDIRECTED_REQUEST, advice)
        return await self._relay.ask(query)

    async def leave(self, last_report: Callable[[], NodeReport]) -> None:
        """Tells the coordinator that the agent is stopping, once it has diagnosed the ranks that have ended.

        The coordinator then counts the ranks that still run as unwatched, and not as lost.
        """

        async def announce(call: Any) -> None:
            await self._send(call, FromAgent(report=last_report(), wants_to_leave=True))
            await self._may_leave.wait()
            await self._send(call, FromAgent(report=NodeReport(leaving=True)))
            await call.done_writing()
            await call.code()

        if self._call:
            await self._within(remote.LEAVING_S + 2, announce(self._call))

    async def run(self) -> None:
        """Connects, and connects again whenever the connection ends."""
        pause_s = FIRST_RETRY_S
        try:
            while True:
                started = time.monotonic()
                problem = await self._connect()
                if problem != self.problem and not self._may_leave.is_set():
                    log.warning("no coordinator at %s: %s", self._address, problem)
                self.problem = problem
                self._relay.on_disconnect(problem)
                has_lasted = self._heard_at - started > LAST_RETRY_S
                pause_s = FIRST_RETRY_S if has_lasted else min(2 * pause_s, LAST_RETRY_S)
                await asyncio.sleep(random.uniform(pause_s / 2, pause_s))
        finally:
            await self._commands.cancel()

    async def _connect(self) -> str:
        """Serves one connection, and returns why it ended. Each one resolves the address and reads the files anew."""
        try:
            metadata, tls = await self._current_secrets()
            async with open_channel(self._address, tls) as channel:
                listening = asyncio.create_task(self._listen(channel.stream_stream(JOIN)(metadata=metadata)))
                try:
                    # gRPC reports a cancelled call as a cancelled task, so this task must not await the call itself.
                    await asyncio.wait([listening])
                finally:
                    listening.cancel()
                    self._call = None
                return "it does not answer" if listening.cancelled() else listening.result()
        except (BadCredentials, codec.BadMessage) as error:
            return str(error)

    async def _current_secrets(self) -> _Secrets:
        """Reads the files again, as they may have been rotated. If their disk hangs, the last contents are used."""
        try:
            self._secrets = await run_unless_hung(self._disk, lambda: read_secrets(self._credentials), READ_SECRETS_S)
        except WorkerBusy as error:
            if self._secrets is None:
                raise BadCredentials(
                    "the disk that holds the agent's token and certificates does not answer"
                ) from error
        return self._secrets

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
            self._answers_queries = message.answers_queries
            self._folder = RankFolder() if message.reads_folds else None
        if message.reply:
            self._relay.on_reply(message.reply)
        if message.report_gap_s > 0:
            self.report_gap_s = min(message.report_gap_s, remote.report_gap_s(1 << 30))
        if message.may_leave:
            self._may_leave.set()
        if message.command and len(self._commands) < MAX_RUNNING_COMMANDS:
            # The task outlives the connection, because dumps are worth saving even if the answer is lost.
            self._commands.start("commands", self._execute(call, message.command))

    def _send_query(self, query: Query) -> None:
        self._writes.start("uplink_writing", self._send(self._call, FromAgent(query=query)))

    async def _execute(self, call: Any, command: Command) -> None:
        answer = await always_answer(command, self._agent.execute(command), self._supervisor)
        await self._send(call, FromAgent(answer=self._shortened(answer, command.look)))

    def _shortened(self, answer: Answer, look: CollectEvidence | None) -> Answer:
        """Leaves out of an answer what reports say: identities, groups, and statuses that were only just reported."""
        known = self._reported if time.monotonic() - self._reported_at < 2 * self.report_gap_s else {}
        changed = [status for status in answer.statuses if known.get(status.process) != _essentials(status)]
        if not (look and self._folder and self._folder.is_of_large_job(look.processes)):
            return replace(answer, statuses=_without_identities(changed))
        # A fold is cheap to read only if it has the same ranks as the last one.
        statuses = _without_identities(answer.statuses if changed else ())
        return self._folder.answer(replace(answer, statuses=statuses), with_evidence=not look.detail)

    async def _send(self, call: Any, message: FromAgent) -> None:
        """Sends a message on `call`, or drops it if that connection has ended. A new one starts with a full report."""
        data = codec.encode(versions.for_peer(message, self._protocol))
        if message.answer and len(data) > MAX_AGENT_MESSAGE_BYTES:
            log.warning("dropped an answer of %d bytes, because it is larger than the coordinator accepts", len(data))
            data = codec.encode(FromAgent(answer=Answer(message.answer.id)))

        async def write() -> None:
            async with self._writing:
                if call is not None and call is self._call:
                    await call.write(data)

        await self._within(SILENCE_S, write())

    async def _within(self, deadline_s: float, work: Awaitable[None]) -> None:
        """Runs `work` until the deadline. It gets a task of its own, because a broken call may cancel its writer."""

        async def unless_broken() -> None:
            with contextlib.suppress(*_BROKEN):
                await work

        task = self._writes.start("uplink_writing", unless_broken())
        try:
            await asyncio.wait([task], timeout=deadline_s)
        finally:
            task.cancel()


def _without_identities(statuses: Iterable[RankStatus]) -> tuple[RankStatus, ...]:
    return tuple(replace(status, identity=None, groups_changed=False, groups=()) for status in statuses)


def _essentials(status: RankStatus) -> object:
    """A value that is equal for two statuses if the second would tell the coordinator nothing new."""
    # Only a waiting rank can be left out. For any other rank the latest sign of work matters.
    if not (status.waiting and status.still_s >= STILL_AFTER_S):
        return object()
    return status.progress, status.phase, status.silent, status.stopped, status.told_to_end, status.failed


def read_secrets(credentials: Credentials) -> _Secrets:
    """Reads the token and the certificates from their files. It blocks. Raises BadCredentials."""
    token_file, tls = credentials.token_file, None
    metadata = (("authorization", f"Bearer {read_tokens(token_file)[0]}"),) if token_file else ()
    if credentials.use_tls:
        key, chain = credentials.key_pair() or (None, None)
        tls = grpc.ssl_channel_credentials(credentials.trusted(), key, chain)
    return _Secrets(metadata, tls)


def open_channel(address: str, tls: grpc.ChannelCredentials | None = None) -> grpc.aio.Channel:
    if tls is None:
        return grpc.aio.insecure_channel(f"dns:///{address}", remote.AGENT_OPTIONS)
    return grpc.aio.secure_channel(f"dns:///{address}", tls, remote.AGENT_OPTIONS)
