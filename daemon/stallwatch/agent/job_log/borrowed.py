"""The agent's own way into a job's log, for when no rank can write: it borrows a process's standard error."""

import contextlib
import os
import stat
from collections.abc import Iterable

from stallwatch.agent.kernel.held import HeldDescriptor
from stallwatch.agent.ranks import pidfd
from stallwatch.runtime.job_log import write_message

_STDERR = 2


def name_of_stderr(pid: int) -> str:
    """Such as '/logs/job.err' or 'pipe:[1234]'. Empty if the agent may not look."""
    try:
        return os.readlink(f"/proc/{pid}/fd/{_STDERR}")
    except OSError:
        return ""


class BorrowedStderr(HeldDescriptor):
    """A copy of a job's descriptor. It shares the job's position in the file, and has only the job's rights to it.

    The reader of a pipe sees its end only once every copy is closed, so this must be kept for seconds at most.
    """

    def __init__(self, pids: Iterable[int], uid: int, name: str) -> None:
        """Takes it from the first of the user's processes whose standard error has that name. It may block."""
        for pid in pids:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(os.close, process := pidfd.open_process(pid))
                if name and name_of_stderr(pid) == name and os.stat(f"/proc/{pid}").st_uid == uid:
                    self._descriptor = pidfd.copy_descriptor(process, _STDERR)
                    if _is_a_log(self._descriptor):
                        return
                    self.close()

    def write(self, text: str) -> bool:
        return self._descriptor >= 0 and write_message(self._descriptor, text)


def _is_a_log(descriptor: int) -> bool:
    """A socket or a device might trust what comes from root."""
    mode = os.fstat(descriptor).st_mode
    is_plain_file = stat.S_ISREG(mode) and not mode & (stat.S_ISUID | stat.S_ISGID)
    return is_plain_file or stat.S_ISFIFO(mode) or os.isatty(descriptor)
