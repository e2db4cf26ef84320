"""One verified process, seen from outside. A pidfd pins it, so a recycled pid is never mistaken for it."""

import contextlib
import errno
import fcntl
import os
import signal
import struct
import time
from functools import cache
from pathlib import Path

import psutil

from stallwatch.agent.ranks import pidfd
from stallwatch.model.collectives import UNKNOWN
from stallwatch.model.evidence import Exit
from stallwatch.model.thread_usage import ThreadUsage

LOADER_WORKER_NAME = "pt_data_worker"
_PIDFD_GET_INFO = 0xC040FF0B  # Linux 6.15 keeps the exit status there, even after the parent has collected it
_PIDFD_INFO_EXIT = 8
_STATE, _START_TICKS, _EXIT_STATUS = 0, 19, 49  # fields of /proc/<pid>/stat, after the name


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def effort_of(task: Path, now: float) -> ThreadUsage | None:
    schedstat = _read(task / "schedstat")
    return ThreadUsage.parse(now, schedstat, _read(task / "io")) if schedstat else None


class Process:
    """Raises OSError if the process is gone."""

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
        self.key = f"{boot_id()[:8]}-{pid}-{self._start_ticks}"

    @property
    def age_s(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - int(self._start_ticks) / os.sysconf("SC_CLK_TCK")

    def own_pid(self) -> int:
        """Its pid in its own namespace."""
        lines = [line for line in _read(self._folder / "status").splitlines() if line.startswith("NSpid:")]
        return int(lines[0].split()[-1]) if lines else self.pid

    def network_namespace(self) -> str:
        """Anyone may read this inode, whereas /proc/<pid>/ns needs the right to trace."""
        return str((self._folder / "net/dev").stat().st_ino)

    def cgroup(self) -> str:
        return _read(self._folder / "cgroup")

    def descriptor_path(self, descriptor: int) -> str:
        return str(self._folder / "fd" / str(descriptor))

    def is_alive(self) -> bool:
        stat = self._stat()
        return bool(stat) and stat[_START_TICKS] == self._start_ticks and stat[_STATE] not in "ZX"

    def is_stopped(self) -> bool:
        stat = self._stat()
        return bool(stat) and stat[_STATE] in "Tt"

    def main_effort(self, now: float) -> ThreadUsage | None:
        return effort_of(self._folder / "task" / str(self.pid), now)

    def backend_cpu_s(self) -> float:
        """CPU time of the main thread and of gloo's."""
        with contextlib.suppress(OSError, IndexError):
            tasks = [
                x for x in (self._folder / "task").iterdir() if x.name == str(self.pid) or "gloo" in _read(x / "comm")
            ]
            return sum(int(_read(task / "schedstat").split()[0]) for task in tasks) / 1e9
        return 0.0

    def unnamed_wakeups(self) -> int | None:
        """How often the threads without a name of their own have run, the main one aside."""
        with contextlib.suppress(OSError, IndexError):
            name = _read(self._folder / "comm")
            tasks = [x for x in (self._folder / "task").iterdir() if x.name != str(self.pid)]
            return sum(int(_read(x / "schedstat").split()[2]) for x in tasks if _read(x / "comm") == name)
        return None

    def descendants(self, loaders_only: bool) -> list[int]:
        try:
            children = psutil.Process(self.pid).children()
            named = [child for child in children if loaders_only and child.name() == LOADER_WORKER_NAME]
            return [each.pid for child in named or children for each in (child, *child.children(recursive=True))]
        except psutil.Error:
            return []

    def exit(self) -> Exit:
        """Best called at once: on older kernels the status can be read only until the parent collects it."""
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

    def send_signal(self, number: signal.Signals) -> None:
        """Raises PermissionError where the agent may not."""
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
        return _read(self._folder / "stat").rpartition(")")[2].split()
