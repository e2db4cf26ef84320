"""Gets Flight Recorder dumps from torch's _WorkerServer, an HTTP server inside the rank that needs no GIL."""

import asyncio

import aiohttp

from stallwatch.agent.inspection.errors import Unavailable
from stallwatch.agent.ranks.process import Process
from stallwatch.agent.socket.peer import peer_of
from stallwatch.wire.endpoints import MAX_HOOK_MESSAGE_BYTES

DEADLINE_S = 5.0


class _VerifiedConnector(aiohttp.UnixConnector):
    """A connector that sends nothing unless the socket belongs to the rank.

    The rank chooses the descriptor, so it could otherwise point the agent at any socket.
    """

    def __init__(self, path: str, pid: int) -> None:
        super().__init__(path, force_close=True)
        self._pid = pid

    async def connect(self, *arguments: object, **keywords: object) -> aiohttp.connector.Connection:
        connection = await super().connect(*arguments, **keywords)  # type: ignore[arg-type]
        if connection.transport is None or peer_of(connection.transport.get_extra_info("socket"))[0] != self._pid:
            connection.close()
            raise Unavailable("the socket that the rank named is not its own")
        return connection


async def request(process: Process, descriptor: int, handler: str) -> bytes:
    """Calls one handler of the server behind the rank's descriptor. Raises Unavailable."""
    if descriptor < 0:
        raise Unavailable("its interpreter does not answer, and torch's _WorkerServer is off")
    connector = _VerifiedConnector(process.descriptor_path(descriptor), process.pid)
    timeout = aiohttp.ClientTimeout(total=DEADLINE_S)
    try:
        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout, auto_decompress=False) as session,
            session.post(
                f"http://rank/handler/{handler}", allow_redirects=False, skip_auto_headers=["Accept-Encoding"]
            ) as reply,
        ):
            if reply.status == 404:
                raise Unavailable("its interpreter does not answer, and this torch cannot dump without it")
            if reply.status != 200 or not 0 < (reply.content_length or 0) <= MAX_HOOK_MESSAGE_BYTES:
                raise Unavailable(f"torch's _WorkerServer gave no usable dump (HTTP {reply.status})")
            return await reply.read()
    except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
        why = getattr(error, "strerror", None) or type(error).__name__
        raise Unavailable(f"neither its interpreter nor torch's _WorkerServer answers ({why})") from None
