"""Reads from the training thread's frames what it waits for, where the kernel would show only a sleep or a futex."""

import os
import re
import sys
import threading
from collections.abc import Sequence
from itertools import takewhile
from pathlib import PurePath
from types import FrameType
from typing import Any

from stallwatch.hook import stacks
from stallwatch.hook.variables import attributes_of, line_of, locals_of, named_on_line, value_of
from stallwatch.model.blockers import Blocker, BlockerKind
from stallwatch.model.frames import is_standard_file, is_user_file

_DEBUGGERS = ("/bdb.py", "/pdb.py", "/ipdb/", "/pudb/", "/remote_pdb.py")
_DEBUGGER_WAITS = frozenset({"do_wait_suspend", "wait_for_client", "wait_for_attach"})  # of debugpy and PyCharm
_QUEUES = ("/queue.py", "/multiprocessing/queues.py")
_THREAD_WAITS = ("/threading.py", "/concurrent/futures/_base.py")
_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))
_LOCK_CLASS = re.compile(r"Lock|Baton")
_PATH_ATTRIBUTE = re.compile(r"lock_?file|path|filename")
_STORE_CALL = re.compile(r"""\.(?:get|wait|check|add|multi_get)\(\s*\[?\s*(?:(f?)(["'])(.*?)\2|([\w.]+))""")
_FIELD = re.compile(r"\{([\w.]+)\}")
_MAX_LIBRARY_FRAMES = 6


def blocker_of(frames: Sequence[FrameType]) -> tuple[Blocker | None, int]:
    """What the thread with these frames waits for, and the id of that queue, event or lock, or 0."""
    if any(_is_debugger(frame) for frame in frames):
        return Blocker(BlockerKind.DEBUGGER), 0
    standard = list(takewhile(lambda frame: is_standard_file(frame.f_code.co_filename), frames))
    if standard:
        return _standard_wait(standard)
    library = list(takewhile(lambda frame: not is_user_file(frame.f_code.co_filename), frames))
    for frame in library[:_MAX_LIBRARY_FRAMES]:
        if path := _lock_file(locals_of(frame).get("self")):
            return Blocker(BlockerKind.FILE_LOCK, path), 0
    return _named_wait(frames[0]) if frames else (None, 0)


def _is_debugger(frame: FrameType) -> bool:
    """Under `python -m pdb` the whole job runs below pdb's frames, so only its prompt counts."""
    file, function = frame.f_code.co_filename, frame.f_code.co_name
    if function == "interaction":
        return any(part in file for part in _DEBUGGERS)
    return function in _DEBUGGER_WAITS and ("pydev" in file or "debugpy" in file)


def _standard_wait(frames: Sequence[FrameType]) -> tuple[Blocker | None, int]:
    """The outermost frame tells what was called: a queue waits in an event, and that in a lock."""
    frame = frames[-1]
    file, awaited = frame.f_code.co_filename, locals_of(frame).get("self")
    if file.endswith(_QUEUES):
        return Blocker(BlockerKind.QUEUE), id(awaited)
    if file.endswith(_THREAD_WAITS):
        is_thread = issubclass(type(awaited), threading.Thread)
        place = _place_of(awaited.ident) if awaited and is_thread else None
        return Blocker(BlockerKind.THREAD, awaited.name if awaited and is_thread else "", "", place), id(awaited)
    if file.endswith("/multiprocessing/pool.py") and "ThreadPool" not in type(_pool_of(awaited)).__name__:
        return Blocker(BlockerKind.CHILD, "a multiprocessing pool"), 0
    if file.endswith("/logging/__init__.py") and frames[0].f_code.co_name in ("acquire", "handle"):
        return _lock("the lock of a logging handler", attributes_of(locals_of(frames[0]).get("self")).get("lock"))
    return None, 0


def _pool_of(awaited: Any) -> Any:
    return attributes_of(awaited).get("_pool")


def _lock_file(lock: Any) -> str:
    """The path of a library's file lock, such as filelock's or torch's FileBaton. They poll, with the file closed."""
    if not _LOCK_CLASS.search(type(lock).__name__):
        return ""
    own = attributes_of(lock)
    for name, value in (*own.items(), *attributes_of(own.get("_context")).items()):
        if _PATH_ATTRIBUTE.search(name) and issubclass(type(value), (str, bytes, PurePath)):
            return os.path.abspath(os.fsdecode(value))
    # Filelock keeps its state for each thread apart, where another thread cannot read it.
    return next((os.path.abspath(x) for x in _constructor_paths(own.get("_context"))), "")


def _constructor_paths(context: Any) -> list[str]:
    """The lock's path as this thread sees it: a threading.local is built again from the same arguments."""
    is_local = issubclass(type(context), threading.local) and type(context).__module__.startswith("filelock")
    path = getattr(context, "lock_file", None) if is_local else None
    return [path] if isinstance(path, str) else []


def _named_wait(frame: FrameType) -> tuple[Blocker | None, int]:
    """A native call has no frame of its own, but its object is named on the caller's line."""
    variables, line = locals_of(frame), line_of(frame)
    for name, value in named_on_line(frame, variables):
        kind = type(value)
        if kind in _LOCK_TYPES and "unlocked" not in repr(value):
            return _lock(name, value)
        if kind.__name__ == "SimpleQueue" and kind.__module__ == "_queue":
            return Blocker(BlockerKind.QUEUE), id(value)
        is_store = kind.__name__.endswith("Store") and kind.__module__.startswith("torch.")
        if is_store and (call := _STORE_CALL.search(line)):
            return Blocker(BlockerKind.STORE, _key(call, frame, variables)), 0
    return None, 0


def _key(call: re.Match[str], frame: FrameType, variables: dict[str, Any]) -> str:
    def text(name: str, unknown: str) -> str:
        value = value_of(name, frame, variables)
        values = value[:4] if type(value) in (list, tuple) else [value]
        return ", ".join(map(str, values)) if all(type(each) in (str, int) for each in values) else unknown

    is_formatted, _, literal, name = call.groups()
    if name:
        return text(name, "")
    return _FIELD.sub(lambda field: text(field[1], field[0]), literal) if is_formatted else literal


def _lock(name: str, lock: Any) -> tuple[Blocker, int]:
    """Only an RLock knows its owner. That of a plain lock is taken to be the one other thread whose code names it."""
    owner = re.search(r"owner=(\d+)", repr(lock)) if type(lock) in _LOCK_TYPES else None
    users = [int(owner[1])] if owner else _threads_that_hold(lock, name.rpartition(".")[2])
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    if len(users) != 1:
        return Blocker(BlockerKind.LOCK, name), id(lock)
    holder = f"thread {names[users[0]]}" if users[0] in names else "a thread that has ended"
    return Blocker(BlockerKind.LOCK, name, holder if owner else f"{holder}, probably", _place_of(users[0])), id(lock)


def _threads_that_hold(lock: Any, name: str) -> list[int]:
    """The threads that are inside a function which names the lock, and are not waiting for it themselves."""
    found = []
    for ident, innermost in _other_stacks().items():
        codes = (x.f_code for x in stacks.walk(innermost) if not is_standard_file(x.f_code.co_filename))
        names_it = any(name in (*code.co_names, *code.co_varnames, *code.co_freevars) for code in codes)
        if names_it and not any(value is lock for _, value in named_on_line(innermost, locals_of(innermost))):
            found.append(ident)
    return found


def _place_of(thread: int | None) -> Any:
    return stacks.user_place(stacks.walk(_other_stacks().get(thread or 0)))


def _other_stacks() -> dict[int, FrameType]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # our own frame would make a cycle that keeps the job's tensors alive
    return frames
