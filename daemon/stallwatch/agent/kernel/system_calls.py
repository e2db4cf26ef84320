"""The system call that a thread is blocked in. Reading it needs the right to trace the process, as py-spy does."""

import math
import os
import platform
import struct
from enum import Enum, auto
from typing import NamedTuple

from stallwatch.agent.kernel.descriptors import open_file
from stallwatch.runtime.proc import read_text

MAX_POLLED = 64
_LOCK_WAITS = (7, 38)  # fcntl's F_SETLKW and F_OFD_SETLKW


class CallKind(Enum):
    """What a system call waits for."""

    UNKNOWN = auto()  # also a thread that is running
    DESCRIPTORS = auto()
    PATH = auto()
    FILE_LOCK = auto()
    CHILD = auto()
    FUTEX = auto()
    SLEEP = auto()


class SystemCall(NamedTuple):
    """A system call that has not returned."""

    kind: CallKind = CallKind.UNKNOWN
    descriptors: tuple[int, ...] = ()
    path: str = ""
    child: int = 0  # its pid in the process's own namespace, or 0 for any child
    timeout_s: float = math.inf


# Calls with the same arguments share a name. The numbers are those of x86-64 and of arm64.
_NUMBERS: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    # read, write and their variants, close, fstat, sendfile, connect, accept, send, recv, fsync, getdents
    "io": (
        (0, 1, 3, 5, 17, 18, 19, 20, 40, 42, 43, 44, 45, 46, 47, 74, 75, 217, 288),
        (57, 61, 63, 64, 65, 66, 67, 68, 71, 80, 82, 83, 202, 203, 206, 207, 211, 212, 242),
    ),
    "open": ((2, 4, 6, 21, 82, 83, 87), ()),  # also stat, access, rename, mkdir and unlink
    "openat": ((257, 262, 332), (34, 35, 38, 48, 56, 79, 291)),
    "poll": ((7,), ()),
    "ppoll": ((271,), (73,)),
    "select": ((23, 270), (72,)),
    "epoll_wait": ((232, 281), (22,)),
    "flock": ((73,), (32,)),
    "fcntl": ((72,), (25,)),
    "wait4": ((61,), (260,)),
    "waitid": ((247,), (95,)),
    "futex": ((202,), (98,)),
    "nanosleep": ((35, 230), (101, 115)),
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
_NAMES = {str(x): name for name, numbers in _NUMBERS.items() if _COLUMN is not None for x in numbers[_COLUMN]}


def blocked_in(pid: int, thread: int) -> SystemCall:
    number, *fields = read_text(f"/proc/{pid}/task/{thread}/syscall").split() or [""]
    if number not in _NAMES or len(fields) < 4:
        return SystemCall()
    first, second, third, _ = arguments = [int(field, 16) for field in fields[:4]]
    match _NAMES[number]:
        case "io":
            return SystemCall(CallKind.DESCRIPTORS, (_signed(first),))
        case "open" | "openat" as name:
            path = _memory(pid, arguments[name == "openat"], 1024).partition(b"\0")[0]
            return SystemCall(CallKind.PATH, path=os.fsdecode(path))
        case "poll":
            return _polling(_polled(pid, first, second), _milliseconds(third))
        case "ppoll":
            left = _memory(pid, third, 16)
            seconds, nanoseconds = struct.unpack("qq", left) if len(left) == 16 else (math.inf, 0)
            return _polling(_polled(pid, first, second), seconds + nanoseconds / 1e9)
        case "select":  # its first argument is one more than the highest descriptor
            return _polling((_signed(first) - 1,) if _signed(first) else (), math.inf)
        case "epoll_wait":
            return _polling(open_file(pid, _signed(first)).watched[:MAX_POLLED], _milliseconds(arguments[3]))
        case "flock" | "fcntl" as name if name == "flock" or second in _LOCK_WAITS:
            return SystemCall(CallKind.FILE_LOCK, (_signed(first),))
        case "wait4" | "waitid" as name:
            return SystemCall(CallKind.CHILD, child=max(0, _signed(arguments[name == "waitid"])))
        case "futex":
            return SystemCall(CallKind.FUTEX)
        case "nanosleep":
            return SystemCall(CallKind.SLEEP)
    return SystemCall()


def _polling(descriptors: tuple[int, ...], timeout_s: float) -> SystemCall:
    return SystemCall(CallKind.DESCRIPTORS if descriptors else CallKind.SLEEP, descriptors, timeout_s=timeout_s)


def _polled(pid: int, address: int, count: int) -> tuple[int, ...]:
    data = _memory(pid, address, 8 * min(count, MAX_POLLED))
    return tuple(descriptor for (descriptor,) in struct.iter_unpack("i4x", data[: len(data) // 8 * 8]))


def _signed(register: int) -> int:
    return (register + (1 << 31)) % (1 << 32) - (1 << 31)


def _milliseconds(register: int) -> float:
    return _signed(register) / 1000 if _signed(register) >= 0 else math.inf


def _memory(pid: int, address: int, size: int) -> bytes:
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)
    except (OSError, OverflowError):
        return b""
