"""Keeps the coordinator's part of the state folder within its size and age, in the background."""

import asyncio
import time
from collections.abc import Callable, Collection
from functools import partial

from stallwatch.incidents.files import COORDINATOR_KINDS
from stallwatch.incidents.repository import MAX_RECORDS, IncidentRepository
from stallwatch.runtime.worker import Worker

PRUNE_EVERY_S = 600.0
MIN_GAP_S = 5.0  # pruning walks the whole folder, so a burst of incidents shares one pass


class Retention:
    """Deletes the oldest incidents and snapshots. Those that `in_use` names are kept."""

    def __init__(self, repository: IncidentRepository, disk: Worker, in_use: Callable[[], Collection[str]]) -> None:
        self._repository, self._disk, self._in_use = repository, disk, in_use
        self._wanted = asyncio.Event()

    def prune_soon(self) -> None:
        self._wanted.set()

    async def run(self) -> None:
        while True:
            self._wanted.clear()
            await self.prune()
            await asyncio.sleep(MIN_GAP_S)
            timer = asyncio.get_running_loop().call_later(PRUNE_EVERY_S, self._wanted.set)
            await self._wanted.wait()
            timer.cancel()

    async def prune(self) -> None:
        repository = self._repository
        keep = frozenset(self._in_use())
        removed = await self._disk.run(partial(repository.store.prune, time.time(), keep, COORDINATOR_KINDS))
        in_use = self._in_use()
        repository.forget([name for name in (*removed, *list(repository.records)[:-MAX_RECORDS]) if name not in in_use])
        repository.retry_failed_writes()
