"""Finds the frames that stand for the training loop, which is not always on the thread that joined the group."""

import sys
import threading
from collections.abc import Mapping
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

from stallwatch.hook.stacks import walk
from stallwatch.model.frames import is_standard_file, is_user_file

MAX_CANDIDATES = 64
_TRAINING_CODE = ("/torch/nn/", "/torch/autograd/", "/torch/optim/", "/data/dataloader.py")
# A barrier or a broadcast may be part of the set-up.
_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "batch_isend", "isend", "irecv")
_STEPS = frozenset({"_call_impl", "forward", "backward", "step", "__next__"})
_BACKWARD = ("_engine_run_backward", "backward")


class Training(NamedTuple):
    """Where the training loop is. Its frames must not be kept, or they would keep their tensors alive."""

    thread: int
    frames: list[FrameType]  # innermost first
    in_backward: bool = False
    backward_thread: int = 0  # autograd's thread, where its frames are on top


class ThreadFinder:
    """Finds the thread that runs the training loop.

    Ray Train joins the group on one thread and trains on another. On a GPU, backward has a thread of its own.
    """

    def __init__(self) -> None:
        self._home = threading.main_thread()
        self._seen_training: set[int] = set()

    def note_init(self) -> None:
        self._home, self._seen_training = threading.current_thread(), set()

    def find(self) -> Training:
        stacks = sys._current_frames()
        del stacks[threading.get_ident()]  # our own frame would make a cycle that keeps the job's tensors alive
        thread = (self._home if self._home.is_alive() else threading.main_thread()).ident or 0
        frames = list(walk(stacks.get(thread)))
        if not self._is_seen_training(thread, frames) and _is_idle(frames) and not _names_a_step(frames):
            thread = self._trainer(stacks) or thread
            frames = list(walk(stacks.get(thread)))
        if not _is_in_backward(frames):
            return Training(thread, frames)
        ours = {each.ident for each in threading.enumerate() if type(each).__name__ != "_DummyThread"}
        native = next((ident for ident in stacks if ident not in ours and ident != thread), 0)
        return Training(thread, [*walk(stacks.get(native)), *frames], True, native)

    def _trainer(self, stacks: Mapping[int, FrameType]) -> int:
        """The oldest thread that trains, or 0. Younger ones may be its helpers, which save checkpoints, say."""
        self._seen_training.intersection_update(stacks)
        for thread in [each.ident or 0 for each in threading.enumerate()[:MAX_CANDIDATES]]:
            frames = list(walk(stacks.get(thread)))
            if any(is_user_file(frame.f_code.co_filename) for frame in frames) and (
                self._is_seen_training(thread, frames) or _names_a_step(frames)
            ):
                return thread
        return 0

    def _is_seen_training(self, thread: int, frames: list[FrameType]) -> bool:
        if thread not in self._seen_training and any(map(_is_training_frame, frames)):
            self._seen_training.add(thread)
        return thread in self._seen_training


def _names_a_step(frames: list[FrameType]) -> bool:
    """Whether the user's functions mention backward or a collective. Heartbeats can miss the calls themselves."""
    codes = (frame.f_code for frame in frames if is_user_file(frame.f_code.co_filename))
    return any(name.startswith((*_COLLECTIVES, "backward")) for code in codes for name in code.co_names)


def _is_training_frame(frame: FrameType) -> bool:
    code = frame.f_code
    return _is_training_code(code.co_filename, code.co_name)


@lru_cache(maxsize=1024)
def _is_training_code(file: str, function: str) -> bool:
    if file.endswith("/distributed_c10d.py"):
        return function.startswith(_COLLECTIVES)
    return any(part in file for part in _TRAINING_CODE) and function in _STEPS


def _is_idle(frames: list[FrameType]) -> bool:
    """Whether the thread waits in the standard library, or runs none of the job's own code."""
    files = [frame.f_code.co_filename for frame in frames]
    return not any(map(is_user_file, files)) or is_standard_file(files[0])


def _is_in_backward(frames: list[FrameType]) -> bool:
    return bool(frames) and frames[0].f_code.co_name in _BACKWARD and "/torch/autograd/" in frames[0].f_code.co_filename
