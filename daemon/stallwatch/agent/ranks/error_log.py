"""Reads why torch's watchdog aborted a rank, from the rank's standard error.

After a CUDA error the watchdog's thread usually ends the process before Python has raised anything, so the log is the
only place that names the error. It can be read only if it is a regular file.
"""

import contextlib
import logging
import os
import re
import stat

from stallwatch.agent.kernel.held import HeldDescriptor
from stallwatch.agent.ranks.state import Rank
from stallwatch.model.evidence import Failure
from stallwatch.runtime.supervisor import Supervisor
from stallwatch.runtime.worker import Worker, WorkerBusy

log = logging.getLogger(__name__)

TAIL_BYTES = 256 << 10
OPEN_DEADLINE_S = 30.0
READ_DEADLINE_S = 1.0  # the report of the rank's exit waits for it
# Only these few words are taken from the file, because the agent may have the right to read files that the job has not.
_CUDA_ERROR = rb"\[rank%d\]:\[E[^\n]{0,300}terminated with exception: (CUDA error: [A-Za-z ,-]{1,100})"


class ErrorLog(HeldDescriptor):
    """One rank's standard error. Its methods may block, because the file may be on a network file system."""

    def __init__(self, descriptor_path: str) -> None:
        self._start = 0
        with contextlib.suppress(OSError):
            # With O_PATH, a pipe does not gain a reader or a writer.
            self._descriptor = os.open(descriptor_path, os.O_PATH | os.O_CLOEXEC)
            found = os.fstat(self._descriptor)
            self._start = found.st_size
            if not stat.S_ISREG(found.st_mode):
                self.close()

    def cuda_error(self, rank: int) -> Failure | None:
        try:
            with open(f"/proc/self/fd/{self._descriptor}", "rb") as file:
                file.seek(max(self._start, file.seek(0, os.SEEK_END) - TAIL_BYTES))
                found = re.search(_CUDA_ERROR % rank, file.read(TAIL_BYTES))
        except OSError:
            return None
        return Failure("DistBackendError", found[1].decode()) if found else None


class ErrorLogs:
    """The error logs of all running ranks. Their disks may hang, so worker threads open, read and close them."""

    def __init__(self, supervisor: Supervisor) -> None:
        # Several threads, because the jobs of a node may log to different disks.
        self._disk = supervisor.add_worker(Worker("error_log_disk", threads=4))
        self._logs: dict[Rank, ErrorLog] = {}

    async def open(self, rank: Rank) -> None:
        """Opens the log while the process runs, because /proc no longer leads to the file afterwards."""
        path = rank.process.descriptor_path(2)
        try:
            self._logs[rank] = await self._disk.run(lambda: ErrorLog(path), OPEN_DEADLINE_S)
        except WorkerBusy as error:
            log.debug("cannot open the standard error of %s: %s", rank, error)
        if rank.exit:
            self.close(rank)

    async def cuda_error(self, rank: Rank) -> Failure | None:
        """The CUDA error for which the watchdog aborted the rank, if its log names one."""
        if error_log := self._logs.get(rank):
            try:
                return await self._disk.run(lambda: error_log.cuda_error(rank.identity.rank), READ_DEADLINE_S)
            except WorkerBusy as error:
                log.debug("cannot read the standard error of %s: %s", rank, error)
        return None

    def close(self, rank: Rank) -> None:
        if error_log := self._logs.pop(rank, None):
            with contextlib.suppress(WorkerBusy):  # it then closes itself when it is collected
                self._disk.submit(error_log.close)
