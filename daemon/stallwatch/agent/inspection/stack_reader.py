"""Decides when py-spy runs: at most once at a time for each rank, and less often while it fails."""

import asyncio
import logging
from collections.abc import Callable

from stallwatch.agent.inspection import pyspy
from stallwatch.agent.inspection.cache import InspectionCache
from stallwatch.agent.inspection.errors import Unavailable
from stallwatch.agent.ranks.state import Rank
from stallwatch.agent.tasks import BackgroundTasks
from stallwatch.runtime.supervisor import Supervisor
from stallwatch.runtime.worker import Worker, WorkerBusy

log = logging.getLogger(__name__)

REUSE_STACK_S = 2.0
FIRST_RETRY_S, LAST_RETRY_S = 0.5, 30.0
MAX_AT_ONCE = 4
DEADLINE_S = 2 * pyspy.DEADLINE_S  # includes the wait for a free thread


class StackReader:
    """Reads stacks with py-spy on worker threads, and keeps each rank's latest stack in the rank's cache."""

    def __init__(self, supervisor: Supervisor, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._worker = supervisor.add_worker(Worker("py_spy", threads=MAX_AT_ONCE))
        self._tasks = BackgroundTasks(supervisor)

    async def close(self) -> None:
        await self._tasks.cancel()

    async def read(self, pid: int) -> pyspy.PySpyStack:
        """Reads the stack of any process. Raises Unavailable."""
        try:
            return await self._worker.run(lambda: pyspy.read_stack(pid), DEADLINE_S)
        except WorkerBusy:
            raise Unavailable("py-spy did not answer in time") from None

    async def refresh(self, rank: Rank, cache: InspectionCache) -> str:
        """Brings the cached stack up to date. Returns why it could not, or an empty string."""
        # Shielded, because others may be waiting for the same task.
        return "" if self._is_recent(cache) else await asyncio.shield(self._task(rank, cache))

    def refresh_in_background(self, rank: Rank, cache: InspectionCache) -> None:
        if not self._is_recent(cache) and self._clock() >= cache.pyspy_retry_at:
            self._task(rank, cache)

    def _is_recent(self, cache: InspectionCache) -> bool:
        return cache.pyspy_stack is not None and self._clock() - cache.pyspy_started_at < REUSE_STACK_S

    def _task(self, rank: Rank, cache: InspectionCache) -> asyncio.Task[str]:
        if cache.pyspy_task is None:
            cache.pyspy_started_at = self._clock()
            cache.pyspy_task = self._tasks.start("stack_reading", self._read_into(cache, rank))
        return cache.pyspy_task

    async def _read_into(self, cache: InspectionCache, rank: Rank) -> str:
        try:
            if rank.process.is_alive():
                cache.store_pyspy_stack(await self.read(rank.process.pid))
            cache.pyspy_pause_s = 0.0
            return ""
        except Unavailable as error:
            cache.pyspy_pause_s = min(max(2 * cache.pyspy_pause_s, FIRST_RETRY_S), LAST_RETRY_S)
            log.debug("cannot read the stack of %s: %s", rank, error)
            return f"no stack from outside: {error}"
        finally:
            cache.pyspy_task, cache.pyspy_retry_at = None, self._clock() + cache.pyspy_pause_s
