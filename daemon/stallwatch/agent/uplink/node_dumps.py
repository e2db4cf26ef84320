"""Dumps that stay on the node that made them, in the state folder's node-dumps/<id>/trace_<rank>."""

import asyncio
import contextlib
import logging
import time

from stallwatch.agent.blocking import run_unless_hung
from stallwatch.incidents.files import NODE_DUMPS, Store, dump_name, dumps_in
from stallwatch.model.cluster import Dump
from stallwatch.runtime.supervisor import Supervisor
from stallwatch.runtime.worker import Worker, WorkerBusy

log = logging.getLogger(__name__)

PRUNE_EVERY_S = 600.0
WRITE_DEADLINE_S = 120.0
READ_DEADLINE_S = 20.0  # shorter than the coordinator waits for dumps
FLUSH_DEADLINE_S = 10.0
MAX_QUEUED_CALLS = 64  # each waiting save holds its dumps in memory


class NodeDumps:
    """Saves, loads and prunes this node's dumps. The state folder may hang, so a thread of its own does the I/O.

    A name comes from the coordinator. If it is not an incident id, nothing is saved or found under it.
    """

    def __init__(self, store: Store, supervisor: Supervisor) -> None:
        self._store = store
        self._disk = supervisor.add_worker(Worker("node_dump_disk", max_queued=MAX_QUEUED_CALLS))

    async def save(self, name: str, dumps: list[Dump]) -> None:
        try:
            await self._disk.run(lambda: self._write(name, dumps), WRITE_DEADLINE_S)
        except (OSError, ValueError) as error:
            log.warning("cannot save dumps in %s: %s", self._store.root, getattr(error, "strerror", None) or error)

    async def load(self, name: str, ranks: tuple[int, ...]) -> list[Dump]:
        try:
            return await run_unless_hung(self._disk, lambda: self._read(name, ranks), READ_DEADLINE_S)
        except WorkerBusy as error:
            return [Dump(rank, problem=f"its node cannot read its state folder: {error}") for rank in ranks]

    async def ranks(self, name: str) -> tuple[int, ...]:
        """The ranks that have a dump under this name."""
        try:
            return await run_unless_hung(self._disk, lambda: self._list(name), READ_DEADLINE_S)
        except WorkerBusy as error:
            log.warning("cannot list dumps in %s: %s", self._store.root, error)
            return ()

    async def keep_pruning(self) -> None:
        while True:
            try:
                await self._disk.run(self._prune, WRITE_DEADLINE_S)
            except WorkerBusy as error:
                log.warning("cannot remove old dumps from %s: %s", self._store.root, error)
            await asyncio.sleep(PRUNE_EVERY_S)

    async def flush(self) -> None:
        """Waits a limited time for the saves in progress, because the process is about to exit."""
        try:
            await run_unless_hung(self._disk, lambda: None, FLUSH_DEADLINE_S)
        except WorkerBusy as error:
            log.warning("stopping without waiting for %s, so recent dumps may be missing: %s", self._store.root, error)

    def _write(self, name: str, dumps: list[Dump]) -> None:
        try:
            for dump in dumps:
                if dump.data:
                    self._store.write(NODE_DUMPS, name, dump_name(dump.rank), dump.data)
        finally:
            self._prune(keep=name)

    def _prune(self, keep: str = "") -> None:
        # A coordinator may share the state folder, and only it knows which incidents are still open.
        self._store.prune(time.time(), frozenset({keep}), kinds=(NODE_DUMPS,))

    def _read(self, name: str, ranks: tuple[int, ...]) -> list[Dump]:
        dumps = []
        for rank in sorted(set(ranks).intersection(self._list(name))):
            try:
                dumps.append(Dump(rank, (self._store.folder(NODE_DUMPS, name) / dump_name(rank)).read_bytes()))
            except OSError as error:
                dumps.append(Dump(rank, problem=f"its node cannot read it: {error.strerror}"))
        return dumps

    def _list(self, name: str) -> tuple[int, ...]:
        with contextlib.suppress(OSError, ValueError):
            return tuple(sorted(dumps_in(self._store.folder(NODE_DUMPS, name))))
        return ()
