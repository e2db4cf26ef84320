"""Tells whether a rank that issues no collectives is still working, and whether it is waiting for other processes."""

import contextlib
import ctypes
import io
import logging
import opcode
import re
import sys
import threading
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

from stallwatch.hook import loaders
from stallwatch.hook.stacks import user_place, walk
from stallwatch.hook.threads import Training
from stallwatch.hook.variables import attributes_of
from stallwatch.hook.waits import may_wait_for_device
from stallwatch.model.blockers import Activity
from stallwatch.model.frames import is_standard_file
from stallwatch.model.thread_usage import ThreadUsage
from stallwatch.model.vocabulary import Awaits

MAX_HELPERS = 64
MAX_LOG_HANDLERS = 64
SMALL_TRANSFER_RATE = 4 << 10  # bytes in a second
_TASKS = Path("/proc/self/task")
_LOADER = ("/utils/data/dataloader.py", "/torchdata/")
_CHILDREN = (
    "/subprocess.py",
    "/multiprocessing/",
    "/multiprocess/",
    "/concurrent/futures/",
    "/torch/_inductor/",
    "/triton/",
    "/joblib/",
)
_CHILD_CALLS = frozenset({"system", "waitpid", "poll", "is_alive"})  # names in code that waits for a child natively
_THREAD_WAITS = (
    "/threading.py",
    "/queue.py",
    "/concurrent/futures/",
    "/multiprocessing/pool.py",
    "/asyncio/",
    "/selectors.py",
    "/torch/futures/",
)
_JOINS = ("/concurrent/futures/", "/torch/futures/", "/multiprocessing/pool.py", "/s3transfer/", "/fsspec/")


class _InterpreterProbe:
    """Tells whether the main thread has run any bytecode.

    A loop that spends its time in one native call looks the same at every sample as a call that never returns.
    Python runs a pending call only between bytecodes, and this one touches nothing but a semaphore.
    """

    def __init__(self) -> None:
        self._libc = ctypes.PyDLL(None)
        self._libc.calloc.restype = ctypes.c_void_p
        self._semaphore = ctypes.c_void_p(self._libc.calloc(1, 256))  # never freed: the call may run at exit
        self._libc.sem_init(self._semaphore, 0, 0)
        self._pending = False

    def has_run(self) -> bool:
        ran = self._pending and self._libc.sem_trywait(self._semaphore) == 0
        if ran or not self._pending:
            self._pending = ctypes.pythonapi.Py_AddPendingCall(self._libc.sem_post, self._semaphore) == 0
        return ran


class ActivityTracker:
    """Counts signs of work in the training thread and in the threads that it waits for. Heartbeats carry the counts."""

    def __init__(self) -> None:
        self.stack_moves = 0
        self.helper_work = 0
        self.awaits = Awaits.NOBODY
        self.activity: Activity | None = None
        self._probe = _InterpreterProbe()
        self._position = self._own_work = self._small_transfers = 0
        self._helpers: dict[int, tuple[ThreadUsage, int]] = {}
        self._backward: ThreadUsage | None = None
        self._blocks: dict[Path, int] = {}

    def observe(self, training: Training, uses_device: bool = False) -> None:
        thread, frames = training.thread, training.frames
        is_main = thread == threading.main_thread().ident
        position = position_of(frames)
        autograd = _autograd_tasks() if training.in_backward else []
        if training.backward_thread:
            has_run = self._has_blocked(autograd)
        elif is_main:
            has_run = self._probe.has_run()
        else:
            has_run = self._has_blocked([_task(x.native_id) for x in threading.enumerate() if x.ident == thread])
        has_moved = position != self._position or (has_run and not _spins_in_place(frames))
        self.stack_moves += has_moved
        self._observe_backward(autograd, has_moved)
        is_native = position == self._position and not has_run
        self._position = position
        files = [frame.f_code.co_filename for frame in frames]
        if any(part in file for file in files for part in _LOADER):
            self.awaits = Awaits.LOADER
        elif any(part in file for file in files[:6] for part in _CHILDREN) or (
            frames and not _CHILD_CALLS.isdisjoint(frames[0].f_code.co_names)
        ):
            self.awaits = Awaits.CHILDREN
        else:
            self.awaits = Awaits.NOBODY
        waits_for_threads = any(part in file for file in files[:1] for part in _THREAD_WAITS)
        joins = waits_for_threads and any(
            x.f_code.co_name == "join" or any(part in x.f_code.co_filename for part in _JOINS) for x in frames[:4]
        )
        self._observe_helpers(thread, is_main, has_moved, waits_for_threads, joins)
        self.activity = Activity(
            thread=next((x.native_id or 0 for x in threading.enumerate() if x.ident == thread), 0),
            site=_site_of(frames),
            in_native_call=is_native and not (uses_device and may_wait_for_device(frames)),
            fetch_is_overdue=loaders.fetch_is_overdue(),
            log_descriptors=_log_descriptors(),
            own_work=self._own_work,
            small_transfers=self._small_transfers,
        )

    def _has_blocked(self, tasks: Sequence[Path]) -> bool:
        """Whether any of these threads has run Python code. The probe can tell that only for the main thread.

        A thread that runs Python blocks each time the hook takes the GIL. One that spins in a native call never does.
        """
        before, self._blocks = self._blocks, {task: _times_blocked(task) for task in tasks}
        return any(count != before.get(task, count) for task, count in self._blocks.items())

    def _observe_backward(self, tasks: Sequence[Path], has_moved: bool) -> None:
        """Counts the work of autograd's threads, such as compiling. Spinning in a wait for the GPU is not work."""
        usages = [usage for task in tasks if (usage := _usage_of(task))]
        earlier, self._backward = self._backward, ThreadUsage.total(time.monotonic(), usages) if usages else None
        if earlier and (usage := self._backward):
            self.helper_work += (
                has_moved and usage.was_busy_since(earlier)
            ) or usage.moved_bytes != earlier.moved_bytes

    def _observe_helpers(self, training: int, is_main: bool, has_moved: bool, waits: bool, joins: bool) -> None:
        """Counts other threads' work, but only while the training thread waits for one. A logger's must not count."""
        threads = [
            x
            for x in threading.enumerate()
            if x is not threading.current_thread() and (not is_main if x.ident == training else waits)
        ]
        stacks = sys._current_frames() if threads else {}
        stacks.pop(threading.get_ident(), None)  # our own frame would make a cycle that keeps the job's tensors alive
        before, self._helpers = self._helpers, {}
        for thread in threads[:MAX_HELPERS]:
            usage = _usage_of(_task(thread.native_id))
            if usage is None or thread.ident is None:
                continue
            position = position_of(list(walk(stacks.get(thread.ident))))
            self._helpers[thread.ident] = usage, position
            if thread.ident in before:
                earlier, earlier_position = before[thread.ident]
                moves = has_moved if thread.ident == training else position != earlier_position
                computes = usage.was_busy_since(earlier) and (joins or moves)
                if computes or ((joins or thread.ident == training) and usage.moved_bytes != earlier.moved_bytes):
                    self.helper_work += 1
                    self._own_work += thread.ident == training
                    is_small = usage.moved_bytes - earlier.moved_bytes < SMALL_TRANSFER_RATE * (usage.at - earlier.at)
                    self._small_transfers += is_small and not computes and thread.ident != training


def position_of(frames: Sequence[FrameType]) -> int:
    """A number that changes when any of the frames moves to another line."""
    return hash(tuple((id(frame.f_code), frame.f_lineno) for frame in frames))


def _site_of(frames: Sequence[FrameType]) -> int:
    """The user's line alone is not enough: under a framework, it is `trainer.train()` all the time."""
    inner = next((frame for frame in frames if not is_standard_file(frame.f_code.co_filename)), None)
    return zlib.crc32(ascii((user_place(frames), inner and (inner.f_code.co_name, inner.f_lineno))).encode())


def _log_descriptors() -> tuple[int, ...]:
    descriptors = set()
    for reference in logging._handlerList[:MAX_LOG_HANDLERS]:  # type: ignore[attr-defined]
        stream = attributes_of(reference()).get("stream")
        if type(stream) is io.TextIOWrapper:
            with contextlib.suppress(OSError, ValueError):
                descriptors.add(stream.fileno())
    return tuple(sorted(descriptors))


def _spins_in_place(frames: Sequence[FrameType]) -> bool:
    return not frames or "JUMP" in opcode.opname[frames[0].f_code.co_code[frames[0].f_lasti]]


def _task(thread_id: int | None) -> Path:
    return _TASKS / str(thread_id)


def _autograd_tasks() -> list[Path]:
    tasks = []
    for task in _TASKS.iterdir():
        with contextlib.suppress(OSError):
            if (task / "comm").read_text().startswith("pt_autograd"):
                tasks.append(task)
    return tasks


def _times_blocked(task: Path) -> int:
    try:
        match = re.search(rb"^voluntary_ctxt_switches:\s+(\d+)", (task / "status").read_bytes(), re.MULTILINE)
    except OSError:
        return 0
    return int(match[1]) if match else 0


def _usage_of(task: Path) -> ThreadUsage | None:
    try:
        return ThreadUsage.parse(time.monotonic(), (task / "schedstat").read_text(), (task / "io").read_text())
    except OSError:
        return None
