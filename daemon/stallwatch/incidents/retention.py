"""Keeps the coordinator's part of the state folder within its size and age, in the background."""

import asyncio
import time
from collections.abc import Callable, Collection
from functools import partial

from stallwatch.incidents.files import COORDINATOR_KINDS
from stallwatch.incidents.pruned import drop_oldest_days, remove_keeping_row
from stallwatch.incidents.repository import MAX_RECORDS, IncidentRepository
from stallwatch.runtime.worker import Worker

PRUNE_EVERY_S = 600.0
MIN_GAP_S = 5.0  # pruning walks the whole folder, so a burst of incidents shares one pass


class Retention:
    """Deletes the oldest incidents and snapshots. Those that `in_use` names are kept.

    It also has the records written again that a full disk has refused, since space may have returned.
    """

    def __init__(self, repository: IncidentRepository, disk: Worker, in_use: Callable[[], Collection[str]]) -> None:
        self._repository, self._disk, self._in_use = repository, disk, in_use
        self._wanted = False

    def prune_soon(self) -> None:
        self._wanted = True

    async def run(self) -> None:
        while True:
            self._wanted = False
            await self.prune()
            for _ in range(round(PRUNE_EVERY_S / MIN_GAP_S)):
                await asyncio.sleep(MIN_GAP_S)
                self._repository.retry_failed_writes()
                if self._wanted:
                    break

    async def prune(self) -> None:
        repository = self._repository
        keep = frozenset(self._in_use())
        remove = partial(remove_keeping_row, repository.store)
        removed = await self._disk.run(partial(repository.store.prune, time.time(), keep, COORDINATOR_KINDS, remove))
        if removed:
            await self._disk.run(partial(drop_oldest_days, repository.store))
        in_use = self._in_use()
        repository.forget([name for name in (*removed, *list(repository.records)[:-MAX_RECORDS]) if name not in in_use])
        repository.retry_failed_writes()
