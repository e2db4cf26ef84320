"""How many more threads, and how much more address space, this process may use.

stallwatch shares these limits with the job. Running into one can abort a process from inside a C++ thread, where no
`except` helps, so whatever is optional asks here first.
"""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stallwatch.runtime.proc import read_text

MAX_SHARE = 0.1  # of what is free: the rest is left for the job, which has only just started
_AMPLE_THREADS = 100_000
_MEMORY_LIMITS = ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData"))
_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Need:
    """What some part of stallwatch would use."""

    threads: int  # in all processes of this node together, as they share the limit
    address_space: int  # bytes, in this process
    memory: int = 0  # bytes, in all processes of this cgroup together

    def shortage(self) -> str:
        """Which limit is too tight for this need, and how to raise it. Empty if there is room."""
        if self.threads > MAX_SHARE * (free := free_threads()):
            return (
                f"only {max(free, 0):,.0f} more threads may be started here. "
                f"Raise `ulimit -u` or the cgroup's pids.max by {math.ceil(self.threads / MAX_SHARE - free):,}"
            )
        if self.address_space > MAX_SHARE * (free := free_address_space()):
            return (
                f"only {max(free, 0) / 1e6:,.0f} MB of address space are left. "
                f"Raise `ulimit -v` or `ulimit -d` by {math.ceil((self.address_space / MAX_SHARE - free) / 1e6):,} MB"
            )
        if self.memory and self.memory > MAX_SHARE * (limit := memory_limit()):
            return (
                f"the cgroup may use only {limit / 1e6:,.0f} MB of memory. "
                f"Raise its limit to {math.ceil(self.memory / MAX_SHARE / 1e6):,} MB"
            )
        return ""


def free_threads() -> float:
    """How many more threads or processes may be started, by `ulimit -u` and by the cgroups."""
    return min(_free_by_ulimit(), free_in_cgroups())


def free_address_space() -> float:
    """How many more bytes this process may map, by `ulimit -v` and `ulimit -d`."""
    free = math.inf
    for kind, field in _MEMORY_LIMITS:
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free = min(free, limit - 1024 * _status("self").get(field, 0))
    return free


def free_in_cgroups(cgroups: Path = _CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> float:
    """The free process ids of the tightest cgroup that this process is in."""
    free = math.inf
    for folder in _cgroup_folders("pids", cgroups, membership):
        with contextlib.suppress(ValueError):  # "max", or no such file
            free = min(free, int(read_text(folder / "pids.max")) - int(read_text(folder / "pids.current")))
    return free


def memory_limit(cgroups: Path = _CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> float:
    """The bytes that the tightest cgroup may use. What it uses now says little, as that includes the page cache."""
    folders = _cgroup_folders("memory", cgroups, membership)
    limits = (
        read_text(folder / name).strip() for folder in folders for name in ("memory.max", "memory.limit_in_bytes")
    )
    return min((int(limit) for limit in limits if limit.isdecimal()), default=math.inf)


def _cgroup_folders(controller: str, cgroups: Path, membership: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, in both versions of cgroups."""
    for _, controllers, path in (line.split(":", 2) for line in read_text(membership).splitlines()):
        if controllers in ("", controller):
            own = Path(path.lstrip("/"))
            yield from (cgroups / controllers / part for part in (own, *own.parents))


def _free_by_ulimit() -> float:
    limit, _ = resource.getrlimit(resource.RLIMIT_NPROC)
    is_host_root = os.getuid() == 0 and read_text("/proc/self/uid_map").split()[:2] == ["0", "0"]
    if limit == resource.RLIM_INFINITY or is_host_root:
        return math.inf
    # The limit is on all threads of the user. Counting them is slow, and needless if the limit is far away.
    if limit > _AMPLE_THREADS:
        return limit
    return limit - sum(x.get("Threads", 0) for x in _all_statuses() if x.get("Uid") == os.getuid())


def _all_statuses() -> Iterator[dict[str, int]]:
    with contextlib.suppress(OSError):
        yield from (_status(name) for name in os.listdir("/proc") if name.isdecimal())


def _status(pid: str) -> dict[str, int]:
    """The first number on each line of a process's status file."""
    lines = (line.split() for line in read_text(Path("/proc", pid, "status")).splitlines())
    return {words[0].rstrip(":"): int(words[1]) for words in lines if len(words) > 1 and words[1].isdecimal()}
