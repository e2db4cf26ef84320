"""Runs the readings of this package on worker threads, so that a rank which hangs in the kernel blocks no other."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from stallwatch.agent.kernel import sockets
from stallwatch.agent.kernel.blockers import read_waits
from stallwatch.agent.kernel.traffic import Children, TrafficSample, take_sample
from stallwatch.agent.ranks.process import Process
from stallwatch.model.blockers import Activity, Blocker
from stallwatch.runtime.supervisor import Supervisor
from stallwatch.runtime.worker import Worker, WorkerBusy

log = logging.getLogger(__name__)

THREADS = 4
DEADLINE_S = 2.0
REUSE_CONNECTIONS_S = 0.3

T = TypeVar("T")


class KernelReader:
    """Reads ranks through /proc. A reading that fails or takes too long gives None."""

    def __init__(self, supervisor: Supervisor, name: str) -> None:
        self._worker = supervisor.add_worker(Worker(name, threads=THREADS))
        self._connections: tuple[float, dict[int, sockets.Connection]] | None = None
        self._running: set[int] = set()  # so that one hung process takes only one thread

    async def traffic(self, process: Process, activity: Activity, children: Children) -> TrafficSample | None:
        def read() -> TrafficSample | None:
            thread = process.thread_id(activity.thread)
            return take_sample(process.pid, thread, activity, children, self._local_connections)

        return await self._run(process.pid, read)

    async def waits(
        self, process: Process, thread: int, seen: Blocker | None, children: Sequence[int]
    ) -> tuple[Blocker | None, tuple[str, ...]]:
        """What the thread waits for, and the file locks that its process holds."""
        found = await self._run(process.pid, lambda: read_waits(process.pid, process.thread_id(thread), seen, children))
        return found or (seen, ())

    async def blocker_of_worker(self, pid: int) -> Blocker | None:
        return await self._run(pid, lambda: read_waits(pid, pid, None, ())[0])

    async def _run(self, pid: int, read: Callable[[], T]) -> T | None:
        def call() -> T:
            self._running.add(pid)
            try:
                return read()
            finally:
                self._running.discard(pid)

        try:
            return None if pid in self._running else await self._worker.run(call, DEADLINE_S)
        except WorkerBusy as error:
            log.debug("cannot read process %d: %s", pid, error)
            return None

    def _local_connections(self) -> dict[int, sockets.Connection]:
        """One listing serves all ranks of a tick."""
        known = self._connections
        if known is None or time.monotonic() - known[0] > REUSE_CONNECTIONS_S:
            known = self._connections = time.monotonic(), sockets.of_this_namespace()
        return known[1]
