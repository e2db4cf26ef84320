"""Tells a job that wants to be watched that its Python has not loaded the hook, which it cannot say itself.

With a shared hook, that happens to a Python which does not search the folder, and to a job that started on a new node
before the agent did.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import psutil

from stallwatch.agent.extension import Extension
from stallwatch.agent.job_log.borrowed import BorrowedStderr, name_of_stderr
from stallwatch.model.spelling import parse_switch
from stallwatch.runtime.worker import Worker, WorkerBusy
from stallwatch.wire.endpoints import ENABLE_VARIABLE

log = logging.getLogger(__name__)

SCAN_S = 60.0
SCANS_NEEDED = 3  # `import torch` can take minutes on a slow disk
_HOOK_THREAD = "stallwatch"
_MESSAGE = (
    "stallwatch: this job is not watched: its Python has not loaded the hook. Put the agent's folder, usually "
    "/run/stallwatch, on its PYTHONPATH. If it is there, the job started before the node's agent."
)


class MissingHooks(Extension):
    """Looks for containers, or other cgroups, in which ranks run and none of them has the hook."""

    name = "missing_hooks"

    def __init__(self) -> None:
        self._scans: dict[tuple[int, float], int] = {}  # by pid and start time: how many in a row have found it

    async def run(self) -> None:
        reader = Worker("missing_hooks")  # reading a process's environment can block
        while True:
            await asyncio.sleep(SCAN_S)
            with contextlib.suppress(WorkerBusy):
                await reader.run(lambda: self.scan(psutil.pids()))

    def scan(self, pids: list[int]) -> None:
        first: dict[str, psutil.Process] = {}
        hooked = set()
        for process, cgroup, has_hook in _ranks(sorted(pids)):
            first.setdefault(cgroup, process)
            if has_hook:
                hooked.add(cgroup)
        found = {(x.pid, x.create_time()): x for cgroup, x in first.items() if cgroup not in hooked}
        self._scans = {key: self._scans.get(key, 0) + 1 for key in found}
        for key, process in found.items():
            if self._scans[key] == SCANS_NEEDED:
                _tell(process)


def _ranks(pids: list[int]) -> Iterator[tuple[psutil.Process, str, bool]]:
    """The processes that a launcher has started as ranks, that want to be watched, and that have loaded torch."""
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError, ValueError):
            process, folder = psutil.Process(pid), Path(f"/proc/{pid}")
            variables = process.environ()
            is_rank = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= variables.keys()
            if is_rank and parse_switch(variables.get(ENABLE_VARIABLE, "0")) and _has_torch(folder):
                names = (file.read_text(errors="replace").strip() for file in folder.glob("task/*/comm"))
                yield process, (folder / "cgroup").read_text(errors="replace"), _HOOK_THREAD in names


def _has_torch(folder: Path) -> bool:
    with (folder / "maps").open("rb") as maps:
        return any(b"/libtorch_python" in line for line in maps)


def _tell(process: psutil.Process) -> None:
    log.warning("process %d is a rank that wants to be watched, but its Python has not loaded the hook", process.pid)
    with contextlib.suppress(psutil.Error):
        stderr = BorrowedStderr([process.pid], process.uids().effective, name_of_stderr(process.pid))
        with contextlib.closing(stderr):
            stderr.write(_MESSAGE)
