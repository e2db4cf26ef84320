"""Copies Python frames and exceptions into model values. A frame is never kept, as that keeps its tensors alive."""

import linecache
import re
import sys
import threading
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice, takewhile
from types import FrameType

from stallwatch.model.evidence import Failure, FirstError, Thread
from stallwatch.model.frames import Frame, Stack, is_user_file, user_frame

MAX_FRAMES = 128
MAX_THREADS = 32
_PEER_ERROR = re.compile(
    r"gloo/transport|(?<!Errno 104\] )Connection (closed|reset) by peer|Timed out waiting|"
    r"failed to pass monitoredBarrier|"
    r"remote process exited|NCCL communicator was aborted|Watchdog caught collective|NCCL operation timed out|"
    r"is setting up NCCL communicator and retrieving ncclUniqueId|ncclRemoteError"
)
_PEER_ERROR_TYPES = frozenset({"DistNetworkError", "DistStoreError"})
_EXCEPT = re.compile(r"except\b")
_GIVES_UP = re.compile(r"raise\b|(sys\.|os\._)?exit\(")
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
    frames = _traceback(error)
    if not uncaught and not any(is_user_file(frame.file) for frame in frames):
        return None  # a library handles it internally
    chain = list(islice(_chain(error), 10))
    earlier = (FirstError(type(x).__name__, message_of(x), _traceback(x)) for x in chain[:0:-1] if _is_error(x))
    first = next((each for each in earlier if user_frame(each.frames)), None)
    return Failure(type(error).__name__, message_of(error), frames, uncaught, any(map(_is_peer_error, chain)), first)


def handled_by(thread: int) -> Failure | None:
    """The exception whose `except`, `finally` or `with` block the thread is in."""
    info = sys._current_exceptions().get(thread)  # type: ignore[attr-defined, unused-ignore]
    error = info[1] if isinstance(info, tuple) else info
    failure = failure_of(error, uncaught=False)
    if failure is None or error is None or error.__traceback__ is None:
        return failure
    handler = error.__traceback__.tb_frame
    return replace(failure, is_fatal=_does_not_recover(handler.f_code.co_filename, handler.f_lineno or 0))


@lru_cache(maxsize=64)
def _does_not_recover(file: str, line: int) -> bool:
    """Whether the line handles an exception only to pass it on: in `finally`, `with`, or an `except` that raises.

    It goes by indentation, because parsing a file here could print warnings into the job's log.
    """
    lines = [(len(text) - len(text.lstrip()), text.strip()) for text in linecache.getlines(file)]
    if not 0 < line <= len(lines):
        return False
    depth = lines[line - 1][0] + 1
    for number in range(line - 1, -1, -1):
        indent, text = lines[number]
        if text and not text.startswith(("#", ")")) and indent < depth:
            depth = indent
            if _EXCEPT.match(text):
                block = takewhile(lambda x, depth=depth: x[0] > depth or not x[1], lines[number + 1 :])  # type: ignore[misc]
                body = [each for each in block if each[1] and not each[1].startswith("#")]
                return any(_GIVES_UP.match(text) and indent == body[0][0] for indent, text in body)
            if text.startswith("finally"):
                return True
    return lines[line - 1][1].startswith(("with ", "async with "))


def _traceback(error: BaseException) -> Stack:
    return tuple(_frame(frame, line) for frame, line in raising_frames(error)[:MAX_FRAMES])


def _is_error(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, StopIteration) and not _is_peer_error(error)


def _is_peer_error(error: BaseException) -> bool:
    """Whether the backend reports a lost or late peer. A reset by an object store reads alike, but is not that."""
    has_text = isinstance(error, RuntimeError) and _PEER_ERROR.search(message_of(error))
    return bool(has_text) or type(error).__name__ in _PEER_ERROR_TYPES


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def message_of(error: BaseException) -> str:
    try:
        return str(error)[:4000]
    except Exception:
        return ""
