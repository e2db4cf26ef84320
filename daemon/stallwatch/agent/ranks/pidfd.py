"""Opens and signals pidfds: the kernel's handles on processes, which stay valid even if a pid is reused.

It makes the system calls itself, because conda's Python is built without `os.pidfd_open`.
"""

import ctypes
import os

_SEND_SIGNAL, _OPEN, _GET_FD = 424, 434, 438  # the same on x86, Arm, POWER and RISC-V
_libc = ctypes.CDLL(None, use_errno=True)


def open_process(pid: int) -> int:
    return _call(_OPEN, pid, 0)


def send_signal(descriptor: int, number: int) -> None:
    _call(_SEND_SIGNAL, descriptor, number, 0, 0)


def copy_descriptor(descriptor: int, number: int) -> int:
    """Duplicates one of the process's descriptors. It needs Linux 5.6, and the right to trace the process."""
    return _call(_GET_FD, descriptor, number, 0)


def _call(*arguments: int) -> int:
    """Makes one system call. Raises OSError."""
    result: int = _libc.syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
