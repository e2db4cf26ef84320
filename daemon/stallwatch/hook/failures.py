"""Remembers failures that a rank lives through, because one of them may be why it hangs later.

Nothing is traced. Each wrapper here runs only when something has already failed, and then calls what it wraps.
"""

import concurrent.futures
import contextlib
import functools
import multiprocessing.popen_fork
import multiprocessing.process
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

from stallwatch.hook import problems, stacks
from stallwatch.hook.variables import attributes_of, locals_of
from stallwatch.model.collectives import UNKNOWN
from stallwatch.model.evidence import Exit, FailedChild, Failure

MAX_KEPT = 4
MAX_FRAMES_SEARCHED = 16
_WAITABLE = ("queue", "_queue", "threading", "_thread", "multiprocessing.queues", "concurrent.futures._base")


class _Earlier(NamedTuple):
    failure: Failure
    at: float
    used: frozenset[int] = frozenset()  # the ids of the queues, events and locks that its frames could reach


_of_threads: deque[_Earlier] = deque(maxlen=MAX_KEPT)
_of_futures: deque[_Earlier] = deque(maxlen=MAX_KEPT)
_caught: deque[_Earlier] = deque(maxlen=1)
_children: deque[tuple[FailedChild, float]] = deque(maxlen=1)


@functools.cache
def watch(torch: Any) -> None:
    _watch_threads()
    _watch_futures()
    _watch_children()
    _watch_tracebacks()
    with contextlib.suppress(AttributeError, TypeError):  # before torch 2.5 it has another name
        _watch_out_of_memory(torch.OutOfMemoryError)
    os.register_at_fork(after_in_child=_forget)


def earlier(awaited: int) -> tuple[Failure, ...]:
    """The newest first. `awaited` is the id of the object that the training thread waits for."""
    now, found = time.monotonic(), [*tuple(_of_threads), *tuple(_caught)]
    found += [each for each in tuple(_of_futures) if awaited in each.used]  # any other was probably handled
    found.sort(key=lambda each: -each.at)
    return tuple(replace(each.failure, age_s=now - each.at, is_awaited=awaited in each.used) for each in found)


def note_caught(failure: Failure | None) -> None:
    if failure and not failure.from_peer and failure.type != "StopIteration":
        _caught.append(_Earlier(failure, time.monotonic()))


def failed_child() -> FailedChild | None:
    """The last process of `multiprocessing` that has failed, whether or not the job has noticed."""
    for child in tuple(multiprocessing.process._children):  # type: ignore[attr-defined]
        with contextlib.suppress(OSError, ValueError, TypeError):
            end = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # it reaps nothing
            if end and (found := _failed(child.pid, end.si_status * (1 if end.si_code == os.CLD_EXITED else -1))):
                return found
    for found, at in tuple(_children):
        return replace(found, exit=found.exit and replace(found.exit, age_s=time.monotonic() - at))
    return None


def _failed(pid: int, code: int) -> FailedChild | None:
    """SIGTERM is how a pool ends its workers."""
    end = Exit(code, 0) if code > 0 else Exit(UNKNOWN, -code)
    return FailedChild(f"pid {pid}", end) if code not in (0, -signal.SIGTERM) else None


def _forget() -> None:
    for kept in (_of_threads, _of_futures, _caught, _children):
        kept.clear()


def _note_ended(kept: deque[_Earlier], error: BaseException | None, thread: str) -> None:
    with problems.reported("noting a thread's exception"):
        if error is not None and (failure := stacks.failure_of(error, uncaught=True)):
            frames = [frame for frame, _ in stacks.raising_frames(error)[-MAX_FRAMES_SEARCHED:]]
            used = frozenset(each for frame in frames for each in _waitable_ids(frame))
            kept.append(_Earlier(replace(failure, thread=thread), time.monotonic(), used))


def _waitable_ids(frame: FrameType) -> list[int]:
    variables = locals_of(frame)
    values = [*variables.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
    values += attributes_of(variables.get("self")).values()
    return [id(value) for value in values if any(kind.__module__ in _WAITABLE for kind in type(value).__mro__)]


def _watch_threads() -> None:
    report = threading.excepthook

    def excepthook(ended: Any) -> object:
        _note_ended(_of_threads, ended.exc_value, ended.thread.name if ended.thread else "unnamed")
        return report(ended)

    threading.excepthook = excepthook


def _watch_futures() -> None:
    """An executor keeps its task's exception in a future, which prints nothing unless somebody asks it."""
    set_exception = concurrent.futures.Future.set_exception

    @functools.wraps(set_exception)
    def noting(future: Any, exception: BaseException | None) -> None:
        _note_ended(_of_futures, exception, threading.current_thread().name)
        set_exception(future, exception)

    concurrent.futures.Future.set_exception = noting  # type: ignore[method-assign, assignment]


def _watch_children() -> None:
    """A pool replaces a killed worker without a word, and then waits for ever for that worker's task."""
    poll = multiprocessing.popen_fork.Popen.poll

    @functools.wraps(poll)
    def noting(child: Any, *arguments: Any, **keywords: Any) -> int | None:
        was_running, code = child.returncode is None, poll(child, *arguments, **keywords)
        if was_running and code and (found := _failed(child.pid, code)):
            _children.append((found, time.monotonic()))
        return code

    multiprocessing.popen_fork.Popen.poll = noting  # type: ignore[method-assign, assignment]


def _watch_tracebacks() -> None:
    """Code that catches an exception often prints or logs its traceback, and then goes on."""
    initialise = traceback.TracebackException.__init__

    @functools.wraps(initialise)
    def noting(*arguments: Any, **keywords: Any) -> None:
        initialise(*arguments, **keywords)
        with problems.reported("noting an exception"):
            note_caught(stacks.failure_of(sys.exc_info()[1], uncaught=False))

    traceback.TracebackException.__init__ = noting  # type: ignore[method-assign]


def _watch_out_of_memory(kind: Any) -> None:
    """Jobs often catch this error and skip the batch, too quickly for a heartbeat to see it."""
    initialise = kind.__init__

    def __init__(error: BaseException, *arguments: Any, **keywords: Any) -> None:
        initialise(error, *arguments, **keywords)
        with problems.reported("noting an exception"):
            frames = stacks.stack_of(stacks.walk(sys._getframe().f_back))
            note_caught(Failure(type(error).__name__, stacks.message_of(error), frames, uncaught=False))

    kind.__init__ = __init__
