"""Asks the kernel which process is at the other end of a Unix socket."""

import socket
import struct


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The peer's pid and uid. The pid is 0 if the peer is outside our pid namespace."""
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid
