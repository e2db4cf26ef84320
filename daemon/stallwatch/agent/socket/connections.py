"""Identifies the process behind each connection to the node's socket, and limits what it may cost the agent.

Every job on the node may connect, so one job must not be able to keep the agent from watching the others.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from stallwatch.agent.ranks.process import Process
from stallwatch.agent.socket.peer import peer_of
from stallwatch.wire.throttle import Throttle

log = logging.getLogger(__name__)

MAX_PER_PROCESS = 8
MAX_PER_USER = 1024
BUSY_SHARE = 0.05  # the share of the agent's time that one process may use, after a first free second
READS_PER_S = 2000
CONNECTION_COST_S = 0.001
_READ_BYTES = 32 << 10  # small enough to parse quickly, even if it holds thousands of tiny HTTP/2 frames
_UNREAD_BYTES = 8 << 20  # more than flow control lets us send
_MAX_THROTTLES = 4096


class Throttles:
    """One Throttle for each recent sender. They outlast connections, so that reconnecting does not reset a limit."""

    def __init__(self, per_s: float, busy_share: float) -> None:
        self._rates = per_s, busy_share
        self._recent: dict[Hashable, Throttle] = {}

    def charge(self, sender: Hashable, cpu_s: float) -> float:
        """Counts one message. Returns the seconds to wait before reading the sender's next message."""
        throttle = self._recent.pop(sender) if sender in self._recent else Throttle(*self._rates)
        self._recent[sender] = throttle
        if len(self._recent) > _MAX_THROTTLES:
            del self._recent[next(iter(self._recent))]
        return throttle.charge(time.monotonic(), cpu_s)


class SharedLimits:
    """What all connections share: the counts of open connections, the throttles and the read buffer."""

    def __init__(self) -> None:
        self.open: Counter[tuple[str, int]] = Counter()
        self.throttles = Throttles(READS_PER_S, BUSY_SHARE)
        self.buffer = memoryview(bytearray(_READ_BYTES))


class Connection(asyncio.BufferedProtocol):
    """One connection to the socket. It passes data on to grpclib's protocol only while the peer is within limits."""

    def __init__(self, limits: SharedLimits, make_protocol: Callable[[], asyncio.Protocol]) -> None:
        self._limits, self._make_protocol = limits, make_protocol
        self._inner = asyncio.Protocol()
        self._transport: Any = None
        self._counted: list[tuple[str, int]] = []
        self.pid = self.uid = 0
        self._process = ""

    def is_same_process(self) -> bool:
        """Whether the process that connected still exists. A socket can outlive it, and its pid can be reused."""
        return self._process == _process_key(self.pid, self.uid) != ""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, limits = transport, self._limits
        self.pid, self.uid = peer_of(transport.get_extra_info("socket"))
        self._counted = [("pid", self.pid), ("uid", self.uid)]
        limits.open.update(self._counted)
        # All processes outside our pid namespace have pid 0. They are let through, to be told why they are refused.
        if (self.pid and limits.open["pid", self.pid] > MAX_PER_PROCESS) or limits.open["uid", self.uid] > MAX_PER_USER:
            log.debug("refused a connection from pid %d: it or its user has too many open", self.pid)
            self._transport.abort()
            return
        self._transport.set_write_buffer_limits(_UNREAD_BYTES)
        self._process = _process_key(self.pid, self.uid)
        self._inner = self._make_protocol()
        self._inner.connection_made(transport)
        self._charge(CONNECTION_COST_S)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._limits.buffer

    def buffer_updated(self, nbytes: int) -> None:
        started = time.thread_time()
        self._inner.data_received(bytes(self._limits.buffer[:nbytes]))
        self._charge(time.thread_time() - started)

    def pause_writing(self) -> None:
        # The peer has left _UNREAD_BYTES unread. Replies to its pings would pile up without end.
        self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._limits.open -= Counter(self._counted)
        self._inner.connection_lost(exc)

    def _charge(self, cpu_s: float) -> None:
        if pause_s := self._limits.throttles.charge(self.pid, cpu_s):
            self._transport.pause_reading()
            asyncio.get_running_loop().call_later(pause_s, self._transport.resume_reading)


def _process_key(pid: int, uid: int) -> str:
    with contextlib.suppress(OSError), contextlib.closing(Process(pid, uid)) as process:
        return process.key
    return ""
