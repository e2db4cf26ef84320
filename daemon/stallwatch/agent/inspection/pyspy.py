"""Stacks and dumps from a process whose interpreter cannot answer."""

import asyncio
import json
import os
import shutil
import socket
import struct
import sys
import sysconfig
from dataclasses import dataclass
from functools import cache

import aiohttp

from stallwatch.agent.ranks.process import Process
from stallwatch.model.frames import Frame, Stack
from stallwatch.model.text import printable
from stallwatch.wire.endpoints import MAX_HOOK_MESSAGE_BYTES

DEADLINE_S = 5.0
MAX_FRAMES = 128
HOOK_THREAD = "stallwatch"


class Unavailable(Exception):
    """The message says why."""


@dataclass(frozen=True)
class OutsideStack:
    """What py-spy sees of a process."""

    frames: Stack  # of the thread that holds the GIL, or else of the main thread
    gil_held: bool  # by one of the job's own threads
    hook_is_dumping: bool = False


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The kernel's word on the pid and uid at the other end. The pid is 0 outside our pid namespace."""
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


@cache
def py_spy() -> str | None:
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), os.environ.get("PATH", "")]
    return shutil.which("py-spy", path=os.pathsep.join(folders))


async def read_stack(pid: int) -> OutsideStack:
    """Reads the process's memory without stopping it."""
    program = py_spy()
    if program is None:
        raise Unavailable("py-spy is not installed")
    spy = await asyncio.create_subprocess_exec(
        *(program, "dump", "--json", "--nonblocking", "--pid", str(pid)),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        output, errors = await asyncio.wait_for(spy.communicate(), DEADLINE_S)
    except asyncio.TimeoutError:
        raise Unavailable("py-spy did not answer in time") from None
    finally:
        if spy.returncode is None:
            spy.kill()
    try:
        threads = json.loads(output)
        main = next((x for x in threads if x["thread_name"] == "MainThread" or x["os_thread_id"] == pid), threads[-1])
        holder = next((x for x in threads if x["owns_gil"] and x["thread_name"] != HOOK_THREAD), None)
        # The main thread's frames follow the holder's, which may have none of the user's, as in backward.
        shown = main["frames"] if holder is None or holder is main else holder["frames"] + main["frames"]
        frames = tuple(Frame(x["filename"], x["line"], x["name"].rpartition(".")[2]) for x in shown[:MAX_FRAMES])
        is_dumping = any(
            x["owns_gil"] and x["thread_name"] == HOOK_THREAD and x["frames"][0]["filename"].endswith("recorder.py")
            for x in threads
        )
        return OutsideStack(frames, holder is not None, is_dumping)
    except (ValueError, LookupError, TypeError):
        why = printable(errors.decode(errors="replace").strip().partition("\n")[0], 200)
        raise Unavailable(f"py-spy failed: {why}") from None


class _VerifiedConnector(aiohttp.UnixConnector):
    """The rank chooses the descriptor, so it could lead anywhere. Nothing is sent unless it leads to the rank."""

    def __init__(self, path: str, pid: int) -> None:
        super().__init__(path, force_close=True)
        self._pid = pid

    async def connect(self, *arguments: object, **keywords: object) -> aiohttp.connector.Connection:
        connection = await super().connect(*arguments, **keywords)  # type: ignore[arg-type]
        if connection.transport is None or peer_of(connection.transport.get_extra_info("socket"))[0] != self._pid:
            connection.close()
            raise Unavailable("the socket that the rank named is not its own")
        return connection


async def ask_worker_server(process: Process, descriptor: int, handler: str) -> bytes:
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
