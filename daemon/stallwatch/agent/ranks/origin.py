"""Finds out from the kernel what has started a rank: its launcher, and its Slurm job."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from stallwatch.agent.ranks.process import Process
from stallwatch.model.launchers import is_launcher

# Anchored at the root, because users can make cgroups of any name inside their own systemd slice.
_SLURM_CGROUP = re.compile(
    r"^\d+:[^:]*:/(?:slurm(?:_[^/]+)?/uid_\d+|system\.slice/(?:[^/]+_)?slurmstepd\.scope)/job_(\d{1,10})(?:/|$)", re.M
)
_SLURM_STEP = re.compile(r"slurmstepd: \[(\d{1,10})\.")


class Launcher(NamedTuple):
    """The torchrun or similar process that would start a rank again."""

    pid: int
    key: str  # as `Process.key`, so that a later process with its pid is not taken for it


def command_line(pid: int) -> list[str]:
    try:
        return psutil.Process(pid).cmdline()
    except psutil.Error:
        return []


def find_launcher(process: Process) -> Launcher | None:
    """The nearest ancestor that is a known launcher and belongs to the rank's user."""
    for ancestor, uid in _ancestors(process):
        if uid == process.uid and is_launcher(command_line(ancestor)):
            with contextlib.suppress(OSError), contextlib.closing(Process(ancestor, uid)) as launcher:
                return Launcher(ancestor, launcher.key)
    return None


def find_slurm_job(process: Process) -> str:
    """The id of the Slurm job that the process runs in, or ''. The rank's own variables are never asked.

    Not every Slurm puts the id into the cgroup's name. Then it comes from the slurmstepd above the process, which must
    belong to root, since anybody can give a process that name.
    """
    if job := slurm_job_in(process.cgroup()):
        return job
    titles = (" ".join(command_line(ancestor)) for ancestor, uid in _ancestors(process) if uid == 0)
    steps = [found[1] for title in titles if (found := _SLURM_STEP.match(title))]
    return steps[-1] if steps else ""


def slurm_job_in(cgroup: str) -> str:
    found = _SLURM_CGROUP.search(cgroup)
    return found[1] if found else ""


def _ancestors(process: Process) -> Iterator[tuple[int, int]]:
    """The pid and the real user id of each, nearest first."""
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process(process.pid).parents():
            if parent.pid != os.getpid():
                yield parent.pid, parent.uids().real
