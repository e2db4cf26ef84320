"""Copies Python frames and exceptions into model values. A frame is never kept, as that keeps its tensors alive."""

import re
import sys
import threading
from collections.abc import Container, Iterable, Iterator
from itertools import islice
from types import FrameType

from stallwatch.model.evidence import Failure, Thread
from stallwatch.model.frames import Frame, Stack, is_user_file

MAX_FRAMES = 128
MAX_THREADS = 32
_PEER_ERROR = re.compile(
    r"gloo/transport|(?<!Errno 104\] )Connection (closed|reset) by peer|Timed out waiting|"
    r"failed to pass monitoredBarrier|"
    r"remote process exited|NCCL communicator was aborted|Watchdog caught collective|NCCL operation timed out|"
    r"is setting up NCCL communicator and retrieving ncclUniqueId|ncclRemoteError"
)
_PEER_ERROR_TYPES = frozenset({"DistNetworkError", "DistStoreError"})
_COMMUNICATES = re.compile(
    r"i?send.*|i?recv.*|batch_isend_irecv|all_(reduce|gather|to_all).*|reduce.*|broadcast.*|barrier|gather.*|scatter.*"
)


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _frame(frame: FrameType, line: int | None) -> Frame:
    return Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name)


def stack_of(frames: Iterable[FrameType]) -> Stack:
    theirs = (each for each in frames if "/stallwatch/hook/" not in each.f_code.co_filename)
    return tuple(_frame(each, each.f_lineno) for each in islice(theirs, MAX_FRAMES))


def user_place(frames: Iterable[FrameType]) -> Frame | None:
    return next((_frame(each, each.f_lineno) for each in frames if is_user_file(each.f_code.co_filename)), None)


def other_threads(leave_out: Container[int]) -> tuple[Thread, ...]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    others = [x for x in sys._current_frames().items() if x[0] not in leave_out and x[0] != threading.get_ident()]
    threads = [
        Thread(names.get(ident, str(ident)), stack_of(walk(frame)), _may_communicate(frame)) for ident, frame in others
    ]
    return tuple(sorted(threads, key=lambda thread: not thread.communicates)[:MAX_THREADS])


def _may_communicate(innermost: FrameType) -> bool:
    for frame in walk(innermost):
        file = frame.f_code.co_filename
        if "/torch/distributed/" in file and "/elastic/" not in file:
            return True
        if is_user_file(file) and any(map(_COMMUNICATES.fullmatch, frame.f_code.co_names)):
            return True
    return False


def raising_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """Innermost first."""
    frames, entry = [], error.__traceback__
    while entry is not None:
        frames.append((entry.tb_frame, entry.tb_lineno))
        entry = entry.tb_next
    return frames[::-1]


def failure_of(error: BaseException | None, uncaught: bool) -> Failure | None:
    if not isinstance(error, Exception):
        return None
    frames = tuple(_frame(frame, line) for frame, line in raising_frames(error)[:MAX_FRAMES])
    if not uncaught and not any(is_user_file(frame.file) for frame in frames):
        return None  # a library handles it internally
    from_peer = any(map(_is_peer_error, islice(_chain(error), 10)))
    return Failure(type(error).__name__, _message(error), frames, uncaught, from_peer)


def handled_by(thread: int) -> Failure | None:
    """The exception whose `except`, `finally` or `with` block the thread is in."""
    info = sys._current_exceptions().get(thread)  # type: ignore[attr-defined, unused-ignore]
    return failure_of(info[1] if isinstance(info, tuple) else info, uncaught=False)


def _is_peer_error(error: BaseException) -> bool:
    """Whether the backend reports a lost or late peer. A reset by an object store reads alike, but is not that."""
    has_text = isinstance(error, RuntimeError) and _PEER_ERROR.search(_message(error))
    return bool(has_text) or type(error).__name__ in _PEER_ERROR_TYPES


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _message(error: BaseException) -> str:
    try:
        return str(error)[:4000]
    except Exception:
        return ""
