"""Finds out from the kernel which local user has sent a request, and keeps the answer for the request's handler."""

import contextlib
import ipaddress
import logging
import os
import struct
from collections.abc import Iterator
from contextvars import ContextVar

from stallwatch.model.queries import Caller, Query
from stallwatch.model.text import printable

# The HTTP server sets it for each request. By default a caller sees nothing.
CALLER: ContextVar[Caller] = ContextVar("caller", default=Caller())  # noqa: B039 (it is frozen)

_TCP_TABLES = ("/proc/net/tcp", "/proc/net/tcp6")
_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def local_caller(uid: int) -> Caller:
    """Root and the user who runs this process see all."""
    return Caller(uid, sees_all=uid in (0, os.geteuid()))


def log_dump(log: logging.Logger, query: Query, job: str, node: str = "") -> None:
    """Says who wants a dump. It gives no user name, as looking one up can wait for a directory service."""
    caller = query.caller
    who = f"a client at {printable(caller.address, 64)}" if caller.uid is None else f"uid {caller.uid}"
    who += f", through the agent on {node}," if node else ""
    if query.force:
        log.warning("%s forced a dump of job %s", who, job)
    else:
        log.info("%s asked for a dump of job %s", who, job)


def tcp_client_uid(client: tuple[str, int], server_port: int, server_host: str | None = None) -> int | None:
    """The user who owns the client's end of a TCP connection, or None if no local process clearly does. It blocks."""
    client_host, server = plain_address(client[0]), plain_address(server_host) if server_host else None
    # The kernel writes its tables in pieces, and can skip a row while other sockets come and go.
    for _ in range(3):
        owners = {
            uid
            for local, remote, uid in _tcp_sockets(client[1], server_port)
            if local == client_host and server in (None, remote)
        }
        if owners:
            return owners.pop() if len(owners) == 1 else None
    return None


def plain_address(host: str) -> _Address:
    """The address, with IPv4 taken out of its IPv6 form. Raises ValueError."""
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address


def _tcp_sockets(local_port: int, remote_port: int) -> Iterator[tuple[_Address, _Address, int | None]]:
    """The two addresses and the owner of each socket with these ports."""
    local_end, remote_end = f":{local_port:04X}", f":{remote_port:04X}"
    for table in _TCP_TABLES:
        with contextlib.suppress(OSError), open(table, encoding="ascii") as rows:
            for row in rows:
                if local_end in row:
                    _, local, remote, _, _, _, _, uid, _, inode, *_ = row.split()
                    if local.endswith(local_end) and remote.endswith(remote_end):
                        # A socket that its process has closed has no inode, and is listed as root's.
                        yield _address_in(local), _address_in(remote), None if inode == "0" else int(uid)


def _address_in(field: str) -> _Address:
    """The kernel prints an address as 32-bit words in the machine's byte order."""
    words = bytes.fromhex(field.partition(":")[0])
    packed = b"".join(struct.pack("=I", word) for (word,) in struct.iter_unpack(">I", words))
    return plain_address(str(ipaddress.ip_address(packed)))
