"""Reads why torch's watchdog aborted a rank, from the rank's standard error.

After a CUDA error the watchdog's thread usually ends the process before Python has raised anything, so the log is the
only place that names the error. It can be read only where it is a file.
"""

import contextlib
import os
import re
import stat

from stallwatch.model.evidence import Failure

TAIL_BYTES = 256 << 10
# Only these few words leave the file, which the agent may be allowed to read where the job is not.
_CUDA_ERROR = rb"\[rank%d\]:\[E[^\n]{0,300}terminated with exception: (CUDA error: [A-Za-z ,-]{1,100})"


class ErrorLog:
    """One rank's standard error. Its methods may block, as the file may be on a network."""

    def __init__(self, descriptor_path: str) -> None:
        self._descriptor, self._start = -1, 0
        with contextlib.suppress(OSError):
            self._descriptor = os.open(descriptor_path, os.O_PATH | os.O_CLOEXEC)  # no reader or writer of a pipe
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

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def __del__(self) -> None:
        self.close()
