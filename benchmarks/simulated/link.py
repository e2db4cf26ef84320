"""The least HTTP/2 that carries one gRPC stream over TLS.

With grpcio, thousands of nodes would take more CPU time than the coordinator. As grpcio does, it sends keepalive pings.
"""

import asyncio
import socket
import ssl
import struct
import time
from collections.abc import Callable

import hpack

from stallwatch.wire.endpoints import JOIN
from stallwatch.wire.remote import KEEPALIVE_S

DATA, HEADERS, RESET, SETTINGS, PING, GO_AWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
ACK, END_STREAM, END_HEADERS, INITIAL_WINDOW = 1, 1, 4, 4
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DEFAULT_WINDOW, OWN_WINDOW, MAX_FRAME = 65_535, 1 << 30, 16_384


def frame(kind: int, flags: int, stream: int, body: bytes = b"") -> bytes:
    return struct.pack(">IBI", len(body) << 8 | kind, flags, stream) + body


class Link:
    """One node's connection. It calls `on_message` with each message from the coordinator."""

    def __init__(self, on_message: Callable[[bytes], None]) -> None:
        self.is_broken = False
        self._on_message, self._loop = on_message, asyncio.get_running_loop()
        self._frames = self._messages = self._unsent = self._unwritten = b""
        self._windows, self._initial_window = [DEFAULT_WINDOW, DEFAULT_WINDOW], DEFAULT_WINDOW  # by stream
        self._heard_at = time.monotonic()

    async def open(self, port: int, context: ssl.SSLContext, token: str) -> None:
        plain = socket.socket()
        plain.setblocking(False)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await self._loop.sock_connect(plain, ("127.0.0.1", port))
        self._socket = context.wrap_socket(plain, server_hostname="127.0.0.1", do_handshake_on_connect=False)
        readable = asyncio.Event()
        self._loop.add_reader(self._socket, readable.set)
        while True:
            try:
                self._socket.do_handshake()
                break
            except ssl.SSLWantReadError:
                readable.clear()
                await readable.wait()
        self._loop.add_reader(self._socket, self._read)
        headers = {":method": "POST", ":scheme": "https", ":path": JOIN, ":authority": "127.0.0.1", "te": "trailers"}
        headers |= {"content-type": "application/grpc", "authorization": f"Bearer {token}"}
        self._write(
            PREFACE
            + frame(SETTINGS, 0, 0, struct.pack(">HI", INITIAL_WINDOW, OWN_WINDOW))
            + frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", OWN_WINDOW))
            + frame(HEADERS, END_HEADERS, 1, hpack.Encoder().encode(headers, huffman=False))
        )
        self._keep_alive()

    def close(self) -> None:
        if not self.is_broken:
            self.is_broken = True
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._socket.close()

    def send(self, message: bytes) -> None:
        self._unsent += struct.pack(">BI", 0, len(message)) + message
        self._send_what_fits()

    def _keep_alive(self) -> None:
        if (now := time.monotonic()) >= self._heard_at + KEEPALIVE_S:
            self._heard_at = now
            self._write(frame(PING, 0, 0, bytes(8)))
        self._loop.call_later(self._heard_at + KEEPALIVE_S - now, self._keep_alive)

    def _send_what_fits(self) -> None:
        while (size := min(len(self._unsent), MAX_FRAME, *self._windows)) > 0:
            self._write(frame(DATA, 0, 1, self._unsent[:size]))
            self._unsent, self._windows = self._unsent[size:], [each - size for each in self._windows]

    def _write(self, data: bytes = b"") -> None:
        if self.is_broken:
            return
        self._unwritten += data
        try:
            while self._unwritten:
                self._unwritten = self._unwritten[self._socket.send(self._unwritten) :]
        except ssl.SSLWantWriteError:
            self._loop.add_writer(self._socket, self._write)
        except OSError:
            self.close()
        else:
            if not data:
                self._loop.remove_writer(self._socket)

    def _read(self) -> None:
        try:
            data = self._socket.recv(MAX_FRAME)  # one whole TLS record
        except ssl.SSLWantReadError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
            return
        self._heard_at, self._frames = time.monotonic(), self._frames + data
        while len(self._frames) >= (end := 9 + int.from_bytes(self._frames[:3], "big")):
            (kind, flags, stream), body = struct.unpack_from(">BBI", self._frames, 3), self._frames[9:end]
            self._frames = self._frames[end:]
            self._on_frame(kind, flags, stream, body)

    def _on_frame(self, kind: int, flags: int, stream: int, body: bytes) -> None:
        if kind == DATA:
            self._messages += body
            while len(self._messages) >= (end := 5 + int.from_bytes(self._messages[1:5], "big")):
                message, self._messages = self._messages[5:end], self._messages[end:]
                self._on_message(message)
        elif kind == PING and not flags & ACK:
            self._write(frame(PING, ACK, 0, body))
        elif kind == WINDOW_UPDATE:
            self._windows[stream] += int.from_bytes(body, "big")
            self._send_what_fits()
        elif kind == SETTINGS and not flags & ACK:
            window = dict(struct.iter_unpack(">HI", body)).get(INITIAL_WINDOW, self._initial_window)
            self._windows[1], self._initial_window = self._windows[1] + window - self._initial_window, window
            self._write(frame(SETTINGS, ACK, 0))
            self._send_what_fits()
        elif kind in (RESET, GO_AWAY) or (kind == HEADERS and flags & END_STREAM):
            self.close()
