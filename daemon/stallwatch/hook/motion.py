"""What only the inside can tell of a rank whose counters stand still: whether it moves, and whom it waits for."""

import contextlib
import ctypes
import opcode
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

from stallwatch.hook.stacks import walk
from stallwatch.model.effort import Effort
from stallwatch.model.vocabulary import Awaits

MAX_HELPERS = 64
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


class Motion:
    def __init__(self) -> None:
        self.stack_moves = 0
        self.helper_work = 0
        self.awaits = Awaits.NOBODY
        self._probe = _InterpreterProbe()
        self._position = 0
        self._helpers: dict[int, tuple[Effort, int]] = {}
        self._backward: Effort | None = None

    def observe(self, thread: int, frames: Sequence[FrameType], in_backward: bool = False) -> None:
        is_main = thread == threading.main_thread().ident
        position = position_of(frames)
        if position != self._position or (is_main and self._probe.has_run() and not _spins_in_place(frames)):
            self.stack_moves += 1
        self._observe_backward(in_backward, has_moved=position != self._position)
        self._position = position
        files = [frame.f_code.co_filename for frame in frames]
        if any(part in file for file in files for part in _LOADER):
            self.awaits = Awaits.LOADER
        elif any(part in file for file in files[:6] for part in _CHILDREN) or (
            frames and "system" in frames[0].f_code.co_names
        ):
            self.awaits = Awaits.CHILDREN
        else:
            self.awaits = Awaits.NOBODY
        waits_for_threads = any(part in file for file in files[:1] for part in _THREAD_WAITS)
        joins = waits_for_threads and any(
            x.f_code.co_name == "join" or any(part in x.f_code.co_filename for part in _JOINS) for x in frames[:4]
        )
        self._observe_helpers(thread, is_main, waits_for_threads, joins)

    def _observe_backward(self, in_backward: bool, has_moved: bool) -> None:
        """Autograd's threads compile, tune and offload. One that only spins, waiting for the GPU, is not at work."""
        earlier, self._backward = self._backward, _autograd_effort() if in_backward else None
        if earlier and (effort := self._backward):
            self.helper_work += (
                has_moved and effort.was_busy_since(earlier)
            ) or effort.moved_bytes != earlier.moved_bytes

    def _observe_helpers(self, training: int, is_main: bool, waits: bool, joins: bool) -> None:
        """Other threads count only while the training thread waits for one: a logger's upload is no work."""
        threads = [
            x
            for x in threading.enumerate()
            if x is not threading.current_thread() and (not is_main if x.ident == training else waits)
        ]
        stacks = sys._current_frames() if threads else {}
        stacks.pop(threading.get_ident(), None)  # our own frame would make a cycle that keeps the job's tensors alive
        before, self._helpers = self._helpers, {}
        for thread in threads[:MAX_HELPERS]:
            effort = _effort(thread.native_id)
            if effort is None or thread.ident is None:
                continue
            position = position_of(list(walk(stacks.get(thread.ident))))
            self._helpers[thread.ident] = effort, position
            if thread.ident in before:
                earlier, earlier_position = before[thread.ident]
                computes = effort.was_busy_since(earlier) and (joins or position != earlier_position)
                if computes or ((joins or thread.ident == training) and effort.moved_bytes != earlier.moved_bytes):
                    self.helper_work += 1


def position_of(frames: Sequence[FrameType]) -> int:
    """A number that changes when any of the frames moves to another line."""
    return hash(tuple((id(frame.f_code), frame.f_lineno) for frame in frames))


def _spins_in_place(frames: Sequence[FrameType]) -> bool:
    return not frames or "JUMP" in opcode.opname[frames[0].f_code.co_code[frames[0].f_lasti]]


def _autograd_effort() -> Effort | None:
    efforts = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if (task / "comm").read_text().startswith("pt_autograd") and (effort := _effort(int(task.name))):
                efforts.append(effort)
    return Effort.total(time.monotonic(), efforts) if efforts else None


def _effort(thread_id: int | None) -> Effort | None:
    task = Path(f"/proc/self/task/{thread_id}")
    try:
        return Effort.parse(time.monotonic(), (task / "schedstat").read_text(), (task / "io").read_text())
    except OSError:
        return None
