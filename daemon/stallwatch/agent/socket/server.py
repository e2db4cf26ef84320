"""The gRPC server to which the hooks of this node connect, on a Unix socket.

It uses grpclib, because grpcio does not tell which process is at the other end of a Unix socket.
"""

import asyncio
import contextlib
import errno
import logging
import os
import socket
import stat
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from grpclib.const import Cardinality, Handler, Status
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from grpclib.health.v1.health_pb2 import HealthCheckResponse
from grpclib.server import Server
from h2.exceptions import H2Error

from stallwatch.agent.core import Agent
from stallwatch.agent.identity import PROCESS_IS_GONE, Refused
from stallwatch.agent.ranks.table import NoRoom
from stallwatch.agent.socket.connections import BUSY_SHARE, Connection, SharedLimits, Throttles
from stallwatch.model.heartbeat import FromHook, ToHook
from stallwatch.wire import codec, versions
from stallwatch.wire.endpoints import ATTACH, HEALTH_CHECK, MAX_HOOK_MESSAGE_BYTES, MAX_HOOK_MESSAGE_PARTS, CannotListen
from stallwatch.wire.raw import RawCodec

log = logging.getLogger(__name__)

MAX_HELLO_BYTES = 64 << 10
MAX_HELLO_PARTS = 256
MAX_QUEUED_REPLIES = 64
MESSAGES_PER_S = 100
JOB_BUSY_SHARE = 0.3  # for all the ranks of one job together
HELLO_S = 10.0
MAX_REFUSAL_WARNINGS = 100


class _AgentService:
    """The handlers of the gRPC methods, in the form that grpclib expects."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._logged_refusals: set[str] = set()
        self._processes = Throttles(MESSAGES_PER_S, BUSY_SHARE)
        self._jobs = Throttles(float("inf"), JOB_BUSY_SHARE)

    def __mapping__(self) -> dict[str, Handler]:
        return {
            ATTACH: Handler(self._attach, Cardinality.STREAM_STREAM, bytes, bytes),
            HEALTH_CHECK: Handler(self._check_health, Cardinality.UNARY_UNARY, bytes, bytes),
        }

    async def _check_health(self, stream: Any) -> None:
        """Answers a health check. grpclib's own health service would read a request of any size."""
        await _receive(stream, MAX_HELLO_BYTES)
        await stream.send_message(HealthCheckResponse(status=HealthCheckResponse.SERVING))

    async def _attach(self, stream: Any) -> None:
        try:
            await self._serve(stream)
        except NoRoom as error:  # the table has logged it
            raise GRPCError(Status.RESOURCE_EXHAUSTED, str(error)) from None
        except Refused as error:
            self._log_refusal(str(error))
            raise GRPCError(Status.PERMISSION_DENIED, str(error)) from None
        except codec.BadMessage as error:
            self._log_refusal(str(error))
            raise GRPCError(Status.INVALID_ARGUMENT, str(error)) from None
        except asyncio.TimeoutError:
            raise GRPCError(Status.DEADLINE_EXCEEDED, "no hello") from None

    def _log_refusal(self, why: str) -> None:
        """Warns of each reason only once, because a refused hook tries again every second."""
        if why not in self._logged_refusals and len(self._logged_refusals) < MAX_REFUSAL_WARNINGS:
            self._logged_refusals.add(why)
            log.warning("refused a rank: %s", why)
        else:
            log.debug("refused a rank: %s", why)

    async def _serve(self, stream: Any) -> None:
        connection: Connection = stream.peer._transport.get_protocol()
        await asyncio.sleep(self._processes.charge(connection.pid, 0.0))
        first = await asyncio.wait_for(_receive(stream, MAX_HELLO_BYTES), HELLO_S)
        hello = codec.decode(FromHook, first or b"", MAX_HELLO_PARTS).hello
        if hello is None:
            raise codec.BadMessage("the first message must be a hello")
        if connection.pid and not connection.is_same_process():
            raise Refused(PROCESS_IS_GONE)
        rank = await self._agent.attach(hello, connection.pid, connection.uid)
        replies: asyncio.Queue[ToHook] = asyncio.Queue(MAX_QUEUED_REPLIES)

        def send(message: ToHook) -> None:
            with contextlib.suppress(asyncio.QueueFull):
                replies.put_nowait(message)

        async def write() -> None:
            while True:
                data = codec.encode(versions.for_peer(await replies.get(), hello.protocol))
                try:
                    await stream.send_message(data)
                except Exception:
                    return  # the hook has gone, which grpclib and h2 report with many kinds of error

        rank.send = send
        send(ToHook(protocol=versions.PROTOCOL, allows_long_gaps=True))
        writer = self._agent.tasks.start("hook_replies", write())
        try:
            await stream.send_initial_metadata()
            # A process has only one stream. If it opens another, `rank.send` changes and this loop ends.
            while (data := await _receive(stream, MAX_HOOK_MESSAGE_BYTES)) is not None and rank.send is send:
                started = time.thread_time()
                try:
                    self._agent.on_message(rank, codec.decode(FromHook, data, MAX_HOOK_MESSAGE_PARTS))
                finally:
                    cpu_s = time.thread_time() - started
                    pauses = (
                        self._processes.charge(connection.pid, cpu_s),
                        self._jobs.charge(rank.identity.job_id, cpu_s),
                    )
                if pause_s := max(pauses):
                    await asyncio.sleep(pause_s)
        finally:
            writer.cancel()
            if rank.send is send:
                rank.on_detach()
                log.debug("the hook of %s disconnected", rank)


class _LimitedServer(Server):
    """A grpclib server that applies our limits to each connection."""

    def __init__(self, agent: Agent) -> None:
        super().__init__([_AgentService(agent)], codec=RawCodec())
        self._limits = SharedLimits()

    def _protocol_factory(self) -> Any:
        return Connection(self._limits, super()._protocol_factory)


async def _receive(stream: Any, limit: int) -> bytes | None:
    """Reads one message of at most `limit` bytes. grpclib's recv_message has no limit."""
    header = await stream._stream.recv_data(5)
    if not header:
        return None
    size = int.from_bytes(header[1:], "big")
    if header[0]:
        raise GRPCError(Status.UNIMPLEMENTED, "compression is not supported")
    if size > limit:
        raise GRPCError(Status.RESOURCE_EXHAUSTED, f"a message of {size:,} bytes is over the limit of {limit:,}")
    return bytes(await stream._stream.recv_data(size)) if size else b""


def _is_not_a_disconnect(record: logging.LogRecord) -> bool:
    """grpclib logs a traceback when a hook leaves at an awkward moment, which every hook does sooner or later."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, StreamTerminatedError | ProtocolError | H2Error | ConnectionError)


def bind(path: Path, mode: int) -> socket.socket:
    """Binds a Unix socket. It replaces one that a dead process has left, but not one that is in use."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            if not stat.S_ISSOCK(path.lstat().st_mode):
                raise CannotListen(f"{path} exists and is not a socket")
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
                    raise CannotListen(f"another process is listening on {path}")
            path.unlink()
        listener.bind(str(path))
        os.chmod(path, mode)
    except OSError as error:
        listener.close()
        raise CannotListen(f"cannot listen on {path}: {error.strerror or error}") from None
    except CannotListen:
        listener.close()
        raise
    return listener


@contextlib.asynccontextmanager
async def serve(agent: Agent, path: Path, listener: socket.socket | None = None) -> AsyncIterator[None]:
    """Accepts hooks at `path`, to which `listener` may be bound already, until the block ends. Raises CannotListen."""
    logging.getLogger("grpclib").setLevel(logging.ERROR)  # it would log each rank that disconnects
    logging.getLogger("grpclib.server").addFilter(_is_not_a_disconnect)
    server = _LimitedServer(agent)
    await server.start(sock=listener or bind(path, 0o666), backlog=1024)
    try:
        yield
    finally:
        server.close()
        path.unlink(missing_ok=True)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(server.wait_closed(), 1)
