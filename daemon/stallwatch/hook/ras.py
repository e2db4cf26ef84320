"""Asks NCCL's RAS subsystem for the state of all communicators of the job.

The hook does this, because the port is in the job's network namespace. Each rank listens on the same port, and the
kernel gives a connection to any of them. A query makes every rank of that job answer, and has harmed running jobs. So
it is made only if this process is one of the listeners, and there are no more of them than the job has ranks here.
"""

import asyncio
import contextlib
import os
import re
import socket
import struct
from pathlib import Path
from typing import NamedTuple

from stallwatch.hook.descriptors import OwnSocket
from stallwatch.hook.identity import ranks_on_node
from stallwatch.model.ras import MAX_RAS_BYTES, RAS_DEADLINE_S, RAS_TIMEOUT_S, RasStatus

DEFAULT_PORT = "28028"
_LISTENING = "0A"


class _Listener(NamedTuple):
    family: socket.AddressFamily
    host: str
    name: str  # as a link in /proc/self/fd gives it


async def ask() -> RasStatus:
    try:
        port = int(os.environ.get("NCCL_RAS_ADDR", "").rpartition(":")[2] or DEFAULT_PORT)
        listeners, own_files = _listeners(port), _own_files()
        own = next((each for each in listeners if each.name in own_files), None)
        if own is None:
            return RasStatus(problem=f"this rank has no RAS port {port}; NCCL has one from 2.24, once it has started")
        if sum(each.host == own.host for each in listeners) > ranks_on_node():
            return RasStatus(problem=f"another job shares port {port}; give each job its own NCCL_RAS_ADDR")
        return await asyncio.wait_for(_query(own, port), RAS_DEADLINE_S)
    except asyncio.TimeoutError:
        return RasStatus(problem=f"it did not answer within {RAS_DEADLINE_S:g} s")
    except (OSError, ValueError) as error:
        return RasStatus(problem=f"the query failed: {error}")


async def _query(listener: _Listener, port: int) -> RasStatus:
    loop = asyncio.get_running_loop()
    with OwnSocket(socket.socket(listener.family)) as connection:
        await loop.sock_connect(connection, (listener.host, port))
        # One at a time, so that an NCCL which has no JSON is not asked for its status.
        for command in (f"TIMEOUT {RAS_TIMEOUT_S}", "SET FORMAT json"):
            await loop.sock_sendall(connection, f"{command}\n".encode())
            if (await loop.sock_recv(connection, 256)).strip() != b"OK":
                return RasStatus(problem=f"it refused `{command}`; this needs NCCL 2.28.7 or later")
        await loop.sock_sendall(connection, b"STATUS\n")
        data = bytearray()
        while chunk := await loop.sock_recv(connection, 1 << 16):
            data += chunk
            if len(data) > MAX_RAS_BYTES:
                return RasStatus(problem=f"its answer is over {MAX_RAS_BYTES >> 20} MB")
    # Without a launcher that counts the node's ranks, another job can still have answered.
    if not re.search(rb'"pid":\s*%d\b' % os.getpid(), data):
        return RasStatus(problem="its answer does not name this process; give each job its own NCCL_RAS_ADDR")
    return RasStatus(bytes(data))


def _listeners(port: int) -> list[_Listener]:
    found = []
    for family, table in ((socket.AF_INET, "tcp"), (socket.AF_INET6, "tcp6")):
        with contextlib.suppress(FileNotFoundError), Path("/proc/self/net", table).open() as rows:
            for fields in map(str.split, rows):
                address, _, row_port = fields[1].partition(":")
                if fields[3] == _LISTENING and int(row_port, 16) == port:
                    # The kernel prints an address as 32-bit words, each in the processor's byte order.
                    words = (struct.pack("=I", int(address[at : at + 8], 16)) for at in range(0, len(address), 8))
                    found.append(_Listener(family, socket.inet_ntop(family, b"".join(words)), f"socket:[{fields[9]}]"))
    return found


def _own_files() -> set[str]:
    names = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            names.add(os.readlink(f"/proc/self/fd/{number}"))
    return names
