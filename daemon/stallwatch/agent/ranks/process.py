"""Reads the state of one process from /proc, and signals it."""

import contextlib
import errno
import fcntl
import os
import struct
import time
from functools import cache
from pathlib import Path

from stallwatch.agent.ranks import pidfd
from stallwatch.model.collectives import UNKNOWN
from stallwatch.model.evidence import Exit
from stallwatch.model.thread_usage import ThreadUsage
from stallwatch.runtime.proc import read_text

_MAX_ANCESTORS = 256
_PIDFD_GET_INFO = 0xC040FF0B  # since Linux 6.15 it gives the exit status, even after the parent has reaped it
_PIDFD_INFO_EXIT = 8
_STATE, _START_TICKS, _EXIT_STATUS = 0, 19, 49  # fields of /proc/<pid>/stat, after the name


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def name_and_parent(pid: int) -> tuple[str, int] | None:
    """The name of any process and the pid of its parent, or None if it is gone."""
    head, _, tail = read_text(Path(f"/proc/{pid}/stat")).rpartition(")")
    return (head.partition("(")[2], int(tail.split()[1])) if head else None


def _own_id(folder: Path) -> int:
    lines = [line for line in read_text(folder / "status").splitlines() if line.startswith("NSpid:")]
    return int(lines[0].split()[-1] if lines else folder.name)


def thread_usage(task: Path, now: float) -> ThreadUsage | None:
    """The usage of the thread whose folder in /proc is `task`."""
    schedstat = read_text(task / "schedstat")
    return ThreadUsage.parse(now, schedstat, read_text(task / "io")) if schedstat else None


class Process:
    """One process, seen from outside. Creating it raises OSError if the process is gone.

    It holds a pidfd and knows the start time, so another process that gets the same pid is never mistaken for it.
    """

    def __init__(self, pid: int, uid: int) -> None:
        self.pid, self.uid = pid, uid
        self._folder = Path(f"/proc/{pid}")
        try:
            self.pidfd: int | None = pidfd.open_process(pid)
        except OSError as error:
            if error.errno == errno.ESRCH:
                raise
            self.pidfd = None  # before Linux 5.3, or in a sandbox
        stat = self._stat()
        if not stat:
            self.close()
            raise ProcessLookupError(pid)
        self._start_ticks = stat[_START_TICKS]
        self._thread_ids = (0, pid)  # the last that was looked up: in its own namespace, and in ours
        self.key = f"{boot_id()[:8]}-{pid}-{self._start_ticks}"

    @property
    def age_s(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - int(self._start_ticks) / os.sysconf("SC_CLK_TCK")

    def own_pid(self) -> int:
        """Its pid in its own namespace."""
        return _own_id(self._folder)

    def thread_id(self, own_id: int) -> int:
        """Our id for the thread that has this id in the process's own namespace. The main thread's, if none has."""
        if own_id and own_id != self._thread_ids[0]:
            with contextlib.suppress(OSError):
                tasks = (int(task.name) for task in (self._folder / "task").iterdir() if _own_id(task) == own_id)
                self._thread_ids = own_id, next(tasks, self.pid)
        return self._thread_ids[1] if own_id == self._thread_ids[0] else self.pid

    def network_namespace(self) -> str:
        """An id of its network namespace. Anyone may read this inode, but /proc/<pid>/ns needs ptrace rights."""
        return str((self._folder / "net/dev").stat().st_ino)

    def cgroup(self) -> str:
        return read_text(self._folder / "cgroup")

    def descriptor_path(self, descriptor: int) -> str:
        return str(self._folder / "fd" / str(descriptor))

    def is_alive(self) -> bool:
        stat = self._stat()
        return bool(stat) and stat[_START_TICKS] == self._start_ticks and stat[_STATE] not in "ZX"

    def is_stopped(self) -> bool:
        stat = self._stat()
        return bool(stat) and stat[_STATE] in "Tt"

    def is_held_by_debugger(self) -> bool:
        return self._stat()[:1] == ["t"]

    def main_thread_usage(self, now: float) -> ThreadUsage | None:
        return thread_usage(self._folder / "task" / str(self.pid), now)

    def usage_of(self, own_id: int, now: float) -> ThreadUsage | None:
        return thread_usage(self._folder / "task" / str(self.thread_id(own_id)), now)

    def backend_cpu_s(self) -> float:
        """The CPU time of the main thread and of gloo's threads."""
        with contextlib.suppress(OSError, IndexError):
            tasks = [
                x
                for x in (self._folder / "task").iterdir()
                if x.name == str(self.pid) or "gloo" in read_text(x / "comm")
            ]
            return sum(int(read_text(task / "schedstat").split()[0]) for task in tasks) / 1e9
        return 0.0

    def unnamed_wakeups(self) -> int | None:
        """How often its threads that have no name of their own have run, not counting the main thread."""
        with contextlib.suppress(OSError, IndexError):
            name = read_text(self._folder / "comm")
            tasks = [x for x in (self._folder / "task").iterdir() if x.name != str(self.pid)]
            return sum(int(read_text(x / "schedstat").split()[2]) for x in tasks if read_text(x / "comm") == name)
        return None

    def descends_from(self, ancestor: int) -> bool:
        pid = self.pid
        for _ in range(_MAX_ANCESTORS):
            if (found := name_and_parent(pid)) is None:
                return False
            if (pid := found[1]) == ancestor:
                return True
        return False

    def exit(self) -> Exit:
        """How it ended. Call this early: on older kernels the status is lost once the parent has reaped it."""
        stat = self._stat()
        is_zombie = len(stat) > _EXIT_STATUS and stat[_START_TICKS] == self._start_ticks and stat[_STATE] == "Z"
        # Without the right to trace it, the field reads 0.
        status = (int(stat[_EXIT_STATUS]) or None) if is_zombie else None
        if status is None and self.pidfd is not None:
            info = bytearray(struct.pack("Q56x", _PIDFD_INFO_EXIT))
            with contextlib.suppress(OSError):
                fcntl.ioctl(self.pidfd, _PIDFD_GET_INFO, info)
                if struct.unpack_from("Q", info)[0] & _PIDFD_INFO_EXIT:
                    status = struct.unpack_from("i", info, 60)[0]
        if status is None and is_zombie and os.geteuid() == self.uid:
            status = 0
        if status is None:
            return Exit()
        return Exit(UNKNOWN, os.WTERMSIG(status)) if os.WIFSIGNALED(status) else Exit(os.WEXITSTATUS(status), 0)

    def send_signal(self, number: int) -> None:
        """Signals the process if it still exists. Raises PermissionError if the agent is not permitted to."""
        with contextlib.suppress(ProcessLookupError):
            if self.pidfd is not None:
                pidfd.send_signal(self.pidfd, number)
            elif self.is_alive():
                os.kill(self.pid, number)

    def close(self) -> None:
        if self.pidfd is not None:
            os.close(self.pidfd)
            self.pidfd = None

    def _stat(self) -> list[str]:
        return read_text(self._folder / "stat").rpartition(")")[2].split()
