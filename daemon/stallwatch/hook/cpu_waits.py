"""Measures how long the training thread has waited for a CPU, and how much of that a cgroup's quota has caused."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

# For cgroup versions 2 and 1: the mount, the quota's file, and the name and unit of the throttled time in cpu.stat.
_VERSIONS = (("", "cpu.max", "throttled_usec", 1e-6), ("cpu", "cpu.cfs_quota_us", "throttled_time", 1e-9))
_NO_QUOTA = ("max", "-1")


class CpuWaits:
    """Running totals, which `update` brings up to date. They stay at zero where the kernel does not tell."""

    def __init__(self, proc: Path = Path("/proc/self"), cgroups: Path = Path("/sys/fs/cgroup")) -> None:
        self.waited_s = self.throttled_s = 0.0
        self._proc, self._cgroups = proc, cgroups
        self._quotas: list[tuple[Path, str, float]] = []
        self._last: tuple[int, float, float] | None = None

    @property
    def has_quota(self) -> bool:
        return bool(self._quotas)

    def find_quotas(self) -> None:
        quotas = []
        with contextlib.suppress(OSError, ValueError):
            quotas = list(self._limited_groups())
        if quotas != self._quotas:
            self._quotas, self._last = quotas, None

    def update(self, thread_id: int) -> None:
        """`thread_id` is the kernel's id of the training thread."""
        with contextlib.suppress(OSError, ValueError, LookupError):
            waited_s = int((self._proc / f"task/{thread_id}/schedstat").read_text().split()[1]) / 1e9
            throttled_s = sum(_figure(file, name) * unit for file, name, unit in self._quotas)
            last, self._last = self._last, (thread_id, waited_s, throttled_s)
            if last and last[0] == thread_id:
                self.waited_s += waited_s - last[1]
                # The cgroup's figure covers all its threads and CPUs, and the thread's own covers busy neighbours too.
                self.throttled_s += max(0.0, min(waited_s - last[1], throttled_s - last[2]))

    def _limited_groups(self) -> Iterator[tuple[Path, str, float]]:
        """The quota may be on a parent, such as a Slurm job or a pod. A container sees its own group as the root."""
        for line in (self._proc / "cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for mount, quota_file, name, unit in _VERSIONS:
                for group in (own, *own.parents) if mount in controllers.split(",") else ():
                    quota = self._cgroups / mount / group / quota_file
                    if quota.exists() and not quota.read_text().startswith(_NO_QUOTA):
                        yield quota.with_name("cpu.stat"), name, unit


def _figure(file: Path, name: str) -> int:
    return int(dict(line.split() for line in file.read_text().splitlines())[name])
