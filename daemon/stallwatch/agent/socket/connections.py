"""Connections to the node's socket, which every job may open: who is at the other end, and how much they may cost."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from stallwatch.agent.inspection.pyspy import peer_of
from stallwatch.agent.ranks.process import Process
from stallwatch.wire.throttle import Throttle

MAX_PER_PROCESS = 8
MAX_PER_USER = 1024
BUSY_SHARE = 0.05  # of the agent's time that one process may take up, after a first second
READS_PER_S = 2000
CONNECTION_COST_S = 0.001
_READ_BYTES = 32 << 10  # even as thousands of tiny HTTP/2 frames, this is soon read
_UNREAD_BYTES = 8 << 20  # more than flow control lets us send
_MAX_THROTTLES = 4096


class Throttles:
    """They outlast connections, so that connecting again gains nothing."""

    def __init__(self, per_s: float, busy_share: float) -> None:
        self._rates = per_s, busy_share
        self._recent: dict[Hashable, Throttle] = {}

    def charge(self, sender: Hashable, cpu_s: float) -> float:
        throttle = self._recent.pop(sender) if sender in self._recent else Throttle(*self._rates)
        self._recent[sender] = throttle
        if len(self._recent) > _MAX_THROTTLES:
            del self._recent[next(iter(self._recent))]
        return throttle.charge(time.monotonic(), cpu_s)


class Gate:
    def __init__(self) -> None:
        self.open: Counter[tuple[str, int]] = Counter()
        self.throttles = Throttles(READS_PER_S, BUSY_SHARE)
        self.buffer = memoryview(bytearray(_READ_BYTES))


class Connection(asyncio.BufferedProtocol):
    """Stands in front of grpclib's protocol, which it makes only for a peer that is within the limits."""

    def __init__(self, gate: Gate, make_protocol: Callable[[], asyncio.Protocol]) -> None:
        self._gate, self._make_protocol = gate, make_protocol
        self._inner = asyncio.Protocol()
        self._transport: Any = None
        self._counted: list[tuple[str, int]] = []
        self.pid = self.uid = 0
        self._process = ""

    def is_same_process(self) -> bool:
        """A socket can outlive the process that connected it, whose pid may then go to a stranger."""
        return self._process == _process_key(self.pid, self.uid) != ""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, gate = transport, self._gate
        self.pid, self.uid = peer_of(transport.get_extra_info("socket"))
        self._counted = [("pid", self.pid), ("uid", self.uid)]
        gate.open.update(self._counted)
        # Every process outside our pid namespace is 0, and should live to hear why it is refused.
        if (self.pid and gate.open["pid", self.pid] > MAX_PER_PROCESS) or gate.open["uid", self.uid] > MAX_PER_USER:
            self._transport.abort()
            return
        self._transport.set_write_buffer_limits(_UNREAD_BYTES)
        self._process = _process_key(self.pid, self.uid)
        self._inner = self._make_protocol()
        self._inner.connection_made(transport)
        self._charge(CONNECTION_COST_S)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._gate.buffer

    def buffer_updated(self, nbytes: int) -> None:
        started = time.thread_time()
        self._inner.data_received(bytes(self._gate.buffer[:nbytes]))
        self._charge(time.thread_time() - started)

    def pause_writing(self) -> None:
        self._transport.abort()  # it has left _UNREAD_BYTES unread, and replies to pings would pile up without end

    def connection_lost(self, exc: Exception | None) -> None:
        self._gate.open -= Counter(self._counted)
        self._inner.connection_lost(exc)

    def _charge(self, cpu_s: float) -> None:
        if pause_s := self._gate.throttles.charge(self.pid, cpu_s):
            self._transport.pause_reading()
            asyncio.get_running_loop().call_later(pause_s, self._transport.resume_reading)


def _process_key(pid: int, uid: int) -> str:
    with contextlib.suppress(OSError), contextlib.closing(Process(pid, uid)) as process:
        return process.key
    return ""
