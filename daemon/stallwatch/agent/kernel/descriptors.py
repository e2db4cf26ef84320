"""A process's open files and their locks and mounts. Only /proc is read, so a hung file system cannot block it."""

import contextlib
import os
import re
from typing import NamedTuple

from stallwatch.runtime.proc import read_text

MAX_DESCRIPTORS = 4096
_NETWORK_FILE_SYSTEMS = re.compile(r"nfs|lustre|gpfs|ceph|cifs|smb|beegfs|wekafs|panfs|fuse\.")
_NOT_FILES = ("/dev/", "/proc/", "/sys/", "/memfd:")


class OpenFile(NamedTuple):
    """What /proc/<pid>/fdinfo says of one descriptor."""

    position: int = 0
    flags: int = 0
    inode: int = 0
    is_locked: bool = False  # this process holds a lock on it
    watched: tuple[int, ...] = ()  # for epoll, the descriptors that it waits for


def targets(pid: int) -> dict[int, str]:
    """Where each descriptor leads: a path, or a text such as 'socket:[123]'."""
    found = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd")[:MAX_DESCRIPTORS]:
            with contextlib.suppress(OSError):
                found[int(name)] = os.readlink(f"/proc/{pid}/fd/{name}")
    return found


def is_file(target: str) -> bool:
    return target.startswith("/") and (target.startswith("/dev/shm/") or not target.startswith(_NOT_FILES))


def socket_inode(target: str) -> int:
    """0 if it is no socket."""
    return int(target[8:-1]) if re.fullmatch(r"socket:\[\d+\]", target) else 0


def open_file(pid: int, descriptor: int) -> OpenFile:
    text = read_text(f"/proc/{pid}/fdinfo/{descriptor}")
    fields = dict(re.findall(r"^(pos|flags|ino):\s+(\d+)", text, re.MULTILINE))
    return OpenFile(
        int(fields.get("pos", "0")),
        int(fields.get("flags", "0"), 8),
        int(fields.get("ino", "0")),
        "\nlock:" in text,
        tuple(map(int, re.findall(r"^tfd:\s+(\d+)", text, re.MULTILINE))),
    )


def lock_holders() -> dict[int, int]:
    """For the inode of each locked file on this node, the pid that holds the lock."""
    held = re.findall(r"^\d+: (?:FLOCK|POSIX) +\S+ +\S+ +(\d+) \w+:\w+:(\d+)", read_text("/proc/locks"), re.MULTILINE)
    return {int(inode): int(pid) for pid, inode in held}


def mount_of(pid: int, path: str) -> tuple[str, bool]:
    """The mount of a path, such as '/data (nfs4, server:/export)', and whether other nodes may share it."""
    best = ("", "", "")
    for line in read_text(f"/proc/{pid}/mounts").splitlines():
        source, point, kind, *_ = (*(each.replace("\\040", " ") for each in line.split()), "", "", "")
        if f"{path}/".startswith(f"{point.rstrip('/')}/") and len(point) >= len(best[0]):
            best = point, kind, source
    return f"{best[0]} ({best[1]}, {best[2]})" if best[0] else "", bool(_NETWORK_FILE_SYSTEMS.match(best[1]))
