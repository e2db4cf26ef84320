"""Finds the child processes of ranks, such as DataLoader workers, and measures how much they work.

The only portable way to find a process's children is to read the parent of every process in /proc. On a large node
that is slow, so it runs on a thread, all ranks share one scan, and each process is read only once.
"""

import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from stallwatch.agent.blocking import run_unless_hung
from stallwatch.agent.ranks.process import name_and_parent, thread_usage
from stallwatch.model.thread_usage import ThreadUsage
from stallwatch.model.vocabulary import Awaits
from stallwatch.runtime.supervisor import Supervisor
from stallwatch.runtime.worker import Worker, WorkerBusy

log = logging.getLogger(__name__)

LOADER_WORKER_NAME = "pt_data_worker"
MAX_CHILDREN = 256  # that are measured for one rank
SCAN_DEADLINE_S = 3.0
REUSE_SCAN_S = 0.5

T = TypeVar("T")
UsageByPid = Mapping[int, ThreadUsage]


class ProcessTree:
    """The parent of every process. Its methods block."""

    def __init__(self) -> None:
        self._parents: dict[tuple[str, int], int] = {}  # by name and inode in /proc, as pids are used again
        self._children: defaultdict[int, list[int]] = defaultdict(list)
        self.scanned_at = -math.inf

    def scan(self) -> None:
        """Reads only the processes that are new since the last scan."""
        with os.scandir("/proc") as entries:
            listed = {(entry.name, entry.inode()) for entry in entries if entry.name.isdecimal()}
        for key in self._parents.keys() - listed:
            parent = self._parents.pop(key)
            self._children[parent].remove(int(key[0]))
            if not self._children[parent]:
                del self._children[parent]
        for key in listed - self._parents.keys():
            if found := name_and_parent(int(key[0])):
                self._parents[key] = found[1]
                self._children[found[1]].append(int(key[0]))
        self.scanned_at = time.monotonic()

    def descendants(self, pid: int, prefer_loaders: bool) -> list[int]:
        """With `prefer_loaders`, only the DataLoader workers and their descendants, if the process has any."""
        children = self._named_children(pid)
        loaders = [child for child, name in children.items() if prefer_loaders and name == LOADER_WORKER_NAME]
        found: dict[int, None] = {}
        pending = (loaders or list(children))[::-1]
        while pending:
            child = pending.pop()
            if child != pid and child not in found:  # a pid that is reused during the scan can make a cycle
                found[child] = None
                pending += reversed(self._named_children(child))
        return list(found)

    def _named_children(self, pid: int) -> dict[int, str]:
        """They are read again, as a process can change its name, and gets another parent if its own ends."""
        read = ((child, name_and_parent(child)) for child in sorted(self._children.get(pid, ())))
        return {child: found[0] for child, found in read if found and found[1] == pid}


class ProcessScanner:
    """Answers questions about child processes from a thread. If /proc does not answer in time, the result is empty."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._worker = supervisor.add_worker(Worker("process_scan"))
        self._tree = ProcessTree()  # used only on the worker's thread

    async def loader_workers(self, pid: int) -> list[int]:
        """The DataLoader workers of a process, or all its descendants if none has a worker's name."""
        return await self._with_tree(lambda tree: tree.descendants(pid, prefer_loaders=True)) or []

    async def descendants(self, pids: list[int]) -> list[int]:
        """All descendants of these processes, from a new scan."""

        def scan() -> list[int]:
            tree = ProcessTree()
            tree.scan()
            return [child for pid in pids for child in tree.descendants(pid, prefer_loaders=False)]

        return await self._run(scan) or []

    async def children_usage(self, awaited: Mapping[int, Awaits]) -> dict[int, UsageByPid]:
        """For each pid, the usage so far of the children that the process waits for."""

        def measure(tree: ProcessTree) -> dict[int, UsageByPid]:
            return {pid: _usage_of(tree.descendants(pid, what is Awaits.LOADER)) for pid, what in awaited.items()}

        return (await self._with_tree(measure) or {}) if awaited else {}

    async def _with_tree(self, use: Callable[[ProcessTree], T]) -> T | None:
        def call() -> T:
            if time.monotonic() - self._tree.scanned_at > REUSE_SCAN_S:
                self._tree.scan()
            return use(self._tree)

        return await self._run(call)

    async def _run(self, call: Callable[[], T]) -> T | None:
        try:
            return await run_unless_hung(self._worker, call, SCAN_DEADLINE_S)
        except WorkerBusy as error:
            log.debug("cannot list child processes: %s", error)
            return None


def _usage_of(pids: list[int]) -> UsageByPid:
    """The usage of each process, summed over its threads."""
    usages = {}
    for pid in pids[:MAX_CHILDREN]:
        now = time.monotonic()
        try:
            threads = list(Path(f"/proc/{pid}/task").iterdir())
        except OSError:
            continue  # it has ended
        usages[pid] = ThreadUsage.total(now, [usage for each in threads if (usage := thread_usage(each, now))])
    return usages
