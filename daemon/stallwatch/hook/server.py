"""Starts torch's _WorkerServer, which gives the agent a dump while the GIL is held."""

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from stallwatch.hook import identity, job_settings
from stallwatch.runtime.headroom import Need

_ADDRESS_SPACE_PER_THREAD = 72 << 20  # a stack, and a malloc arena
_ONLY_ERRORS = 2


def start(bindings: Any) -> int:
    """Returns a descriptor that leads to its socket, or -1.

    The server has no authentication, so the socket's name is removed: only a process that may inspect this one
    can reach it, through /proc/<pid>/fd.
    """
    is_wanted = job_settings.read().worker_server
    if is_wanted is False or not hasattr(bindings, "_WorkerServer") or (is_wanted is None and _need().shortage()):
        return -1
    try:
        with tempfile.TemporaryDirectory(dir="/tmp" if os.access("/tmp", os.W_OK) else None) as folder, _quietly():
            path = os.path.join(folder, "stallwatch")
            # Never destroyed: that would log three more lines, and would wait for missing threads in a forked child.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(bindings._WorkerServer(path)))
            # Its number is low like the server's own, so that a job that closes one closes both.
            return os.open(path, os.O_PATH | os.O_CLOEXEC)
    except (OSError, RuntimeError):
        return -1


def _need() -> Need:
    threads = max(9, os.cpu_count() or 1)
    return Need(threads * identity.ranks_on_node(), threads * _ADDRESS_SPACE_PER_THREAD)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The server announces itself with a warning. Torch has no function that sets the level of its C++ log."""
    try:
        level = ctypes.c_int.in_dll(ctypes.CDLL("libc10.so", os.RTLD_NOLOAD), "FLAGS_caffe2_log_level")
    except (OSError, ValueError):
        level = ctypes.c_int()
    before, level.value = level.value, max(level.value, _ONLY_ERRORS)
    try:
        yield
    finally:
        level.value = before
