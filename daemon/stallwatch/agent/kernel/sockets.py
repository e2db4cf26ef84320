"""The peers and byte counts of TCP sockets. A process's own I/O counters in /proc leave out send and recv."""

import contextlib
import ctypes
import os
import socket
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from stallwatch.agent.ranks import pidfd

MAX_BORROWED = 256
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, _INET_DIAG_INFO = 4, 20, 0x301, 2
_ESTABLISHED, _SYN_SENT, _CLOSE_WAIT = 1, 2, 8
_HEADER_BYTES, _MESSAGE_BYTES = 16, 72  # of nlmsghdr and inet_diag_msg
_TCP_INFO = struct.Struct("B43xI4xI64xQQ")  # state, ms since sent and since received, bytes sent and received
_libc = ctypes.CDLL(None)


class Connection(NamedTuple):
    """One TCP connection."""

    peer: str
    is_connecting: bool
    sent: int
    received: int
    quiet_s: float  # since data last arrived
    waited_s: float  # since data last went either way


def of_this_namespace() -> dict[int, Connection]:
    """Every connection in the agent's network namespace, by inode, as `ss` lists them. It needs no rights."""
    found: dict[int, Connection] = {}
    states = sum(1 << state for state in (_ESTABLISHED, _SYN_SENT, _CLOSE_WAIT))
    for family in (socket.AF_INET, socket.AF_INET6):
        request = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), states)
        header = struct.pack("IHH8x", _HEADER_BYTES + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST)
        with (
            contextlib.suppress(OSError, struct.error),
            socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel,
        ):
            kernel.settimeout(1.0)
            kernel.send(header + request)
            for message in _messages(kernel):
                peer = _address(family, message[24:40], message[6:8])
                if info := _attribute(message, _INET_DIAG_INFO):
                    found[struct.unpack_from("I", message, 68)[0]] = _connection(peer, info)
    return found


def borrowed(pid: int, descriptors: Mapping[int, int]) -> dict[int, Connection]:
    """The connections of a process in another namespace, such as a pod's. It needs the right to trace the process.

    `descriptors` maps inodes to descriptors. Python's sockets are not used, as they may change the blocking mode.
    """
    found: dict[int, Connection] = {}
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, process := pidfd.open_process(pid))
        for inode, descriptor in sorted(descriptors.items(), reverse=True)[:MAX_BORROWED]:  # the newest first
            with contextlib.suppress(OSError):
                copy = pidfd.copy_descriptor(process, descriptor)
                try:
                    found |= {inode: connection} if (connection := _ask(copy)) else {}
                finally:
                    os.close(copy)
    return found


def _ask(descriptor: int) -> Connection | None:
    info, address = ctypes.create_string_buffer(_TCP_INFO.size), ctypes.create_string_buffer(28)
    if _libc.getsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(ctypes.c_int(len(info)))):
        return None
    if _libc.getpeername(descriptor, address, ctypes.byref(ctypes.c_int(len(address)))):
        return _connection("", info.raw) if info.raw[0] == _SYN_SENT else None
    family = struct.unpack_from("H", address.raw)[0]
    host = address.raw[4:8] if family == socket.AF_INET else address.raw[8:24]
    return _connection(_address(family, host, address.raw[2:4]), info.raw)


def _messages(kernel: socket.socket) -> Iterator[bytes]:
    while data := kernel.recv(1 << 16):
        offset = 0
        while offset < len(data):
            length, kind = struct.unpack_from("IH", data, offset)
            if kind != _SOCK_DIAG_BY_FAMILY:
                return  # the end of the list, or an error
            yield data[offset + _HEADER_BYTES : offset + length]
            offset += (length + 3) & ~3


def _attribute(message: bytes, wanted: int) -> bytes:
    offset = _MESSAGE_BYTES
    while offset < len(message):
        length, kind = struct.unpack_from("HH", message, offset)
        if kind == wanted:
            return message[offset + 4 : offset + length]
        offset += max(4, (length + 3) & ~3)
    return b""


def _address(family: int, host: bytes, port: bytes) -> str:
    text = socket.inet_ntop(family, host[:4] if family == socket.AF_INET else host).removeprefix("::ffff:")
    return f"{f'[{text}]' if ':' in text else text}:{int.from_bytes(port, 'big')}"


def _connection(peer: str, info: bytes) -> Connection:
    state, since_sent, since_received, sent, received = _TCP_INFO.unpack_from(info.ljust(_TCP_INFO.size, b"\0"))
    if state == _SYN_SENT:
        return Connection(peer, True, 0, 0, 0.0, 0.0)
    return Connection(peer, False, sent, received, since_received / 1000, min(since_sent, since_received) / 1000)
