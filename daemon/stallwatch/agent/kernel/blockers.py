"""Names what a training thread waits for, from its system call and from what its hook saw in its frames."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from stallwatch.agent.kernel import descriptors, sockets
from stallwatch.agent.kernel.system_calls import CallKind, SystemCall, blocked_in
from stallwatch.agent.kernel.traffic import MAX_CHILDREN, MAX_FILES, connections_of
from stallwatch.model.blockers import Blocker, BlockerKind
from stallwatch.runtime.proc import read_text

MAX_LOCKS = 16
_LOCK_NAME = re.compile(r"(^|[/._-])lock$")


def read_waits(
    pid: int, thread: int, seen: Blocker | None, children: Sequence[int]
) -> tuple[Blocker | None, tuple[str, ...]]:
    """What the thread waits for, and the paths of the process's file locks. `seen` is from the hook."""
    opened = descriptors.targets(pid)
    named = [each for each in opened.items() if descriptors.is_file(each[1])][-MAX_FILES:]
    files = [(target, descriptors.open_file(pid, number)) for number, target in named]
    blocker = _combined(seen, pid, blocked_in(pid, thread), opened, children)
    holders = descriptors.lock_holders()
    if blocker and blocker.kind is BlockerKind.SLEEP:
        # A loop that tries a lock and sleeps keeps the file open, while another process holds the lock.
        tried = (path for path, file in files if not file.is_locked and holders.get(file.inode, pid) != pid)
        blocker = next((Blocker(BlockerKind.FILE_LOCK, path) for path in tried if not _is_database(path)), blocker)
    if blocker and blocker.kind is BlockerKind.FILE_LOCK:
        blocker = _with_holder(blocker, pid, holders)
    if blocker and blocker.kind in (BlockerKind.FILE, BlockerKind.FILE_LOCK):
        mount, is_shared = descriptors.mount_of(pid, blocker.name)
        blocker = replace(blocker, mount=mount, is_shared=is_shared)
    # Some locks are only a file that their holder has created and keeps open.
    held = (path for path, file in files if file.is_locked or _LOCK_NAME.search(path))
    return blocker, tuple(dict.fromkeys(path for path in held if not (blocker and blocker.name == path)))[:MAX_LOCKS]


def _combined(
    seen: Blocker | None, pid: int, call: SystemCall, opened: Mapping[int, str], children: Sequence[int]
) -> Blocker | None:
    """The hook knows which lock, queue or key it is. The kernel knows whether the thread is really waiting for one."""
    is_elsewhere = call.kind not in (CallKind.FUTEX, CallKind.UNKNOWN)
    if seen and not (seen.kind is BlockerKind.LOCK and is_elsewhere):
        return seen
    found = _from_call(pid, call, opened)
    if call.kind is CallKind.CHILD or (children and found and found.kind is BlockerKind.PIPE):
        return _child(call, found, children) or found
    return found


def _from_call(pid: int, call: SystemCall, opened: Mapping[int, str]) -> Blocker | None:
    awaited = {number: opened[number] for number in call.descriptors if number in opened}
    if call.kind is CallKind.SLEEP:
        return Blocker(BlockerKind.SLEEP)
    if call.kind is CallKind.PATH and call.path:
        with contextlib.suppress(OSError):
            return Blocker(BlockerKind.FILE, os.path.join(os.readlink(f"/proc/{pid}/cwd"), call.path))
    if call.kind is CallKind.FILE_LOCK and awaited:
        return Blocker(BlockerKind.FILE_LOCK, next(iter(awaited.values())))
    if 0 in awaited:
        return Blocker(BlockerKind.STDIN)
    if connections := connections_of(pid, awaited, sockets.of_this_namespace):
        newest = min(connections.values(), key=lambda each: each.waited_s)
        return Blocker(BlockerKind.SOCKET, newest.peer, quiet_s=newest.quiet_s, is_connecting=newest.is_connecting)
    for target in awaited.values():
        if target.startswith(("/dev/tty", "/dev/pts/")):
            return Blocker(BlockerKind.STDIN if target == opened.get(0) else BlockerKind.PIPE, target)
        if target.startswith("pipe:"):
            is_output = target in (opened.get(1), opened.get(2))
            return Blocker(BlockerKind.PIPE, "its standard output or error" if is_output else target)
        if descriptors.is_file(target):
            return Blocker(BlockerKind.FILE, target)
    # An event loop with nothing to do waits for a socket of its own.
    is_socket = len(awaited) == 1 and call.timeout_s > 1 and descriptors.socket_inode(next(iter(awaited.values())))
    return Blocker(BlockerKind.SOCKET) if is_socket else None


def _child(call: SystemCall, found: Blocker | None, children: Sequence[int]) -> Blocker | None:
    """The child that the thread waits for: by its pid, or as the other end of a pipe, or because it is the only one."""
    candidates = list(children[:MAX_CHILDREN])
    if found and found.kind is BlockerKind.PIPE:
        candidates = [child for child in candidates if found.name in descriptors.targets(child).values()]
    elif call.child:
        candidates = [child for child in candidates if _own_pid(child) == call.child]
    if len(candidates) != 1 and not (candidates and found):
        return Blocker(BlockerKind.CHILD) if call.kind is CallKind.CHILD else None
    child = candidates[0]
    inner = _from_call(child, blocked_in(child, child), descriptors.targets(child))
    is_named = inner and inner.kind in (BlockerKind.SOCKET, BlockerKind.FILE, BlockerKind.STDIN, BlockerKind.FILE_LOCK)
    waits_for = (inner.name or "input") if inner and is_named else ""
    return Blocker(BlockerKind.CHILD, _process_name(child), child_waits_for=waits_for)


def _with_holder(blocker: Blocker, pid: int, holders: Mapping[int, int]) -> Blocker:
    """The path is resolved as /proc shows paths, so that it can be compared with the locks of other ranks."""
    with contextlib.suppress(OSError, ValueError):
        file = os.open(f"/proc/{pid}/root{blocker.name}", os.O_PATH | os.O_CLOEXEC)
        try:
            holder, path = holders.get(os.fstat(file).st_ino), os.readlink(f"/proc/self/fd/{file}")
        finally:
            os.close(file)
        return replace(blocker, name=path, holder=_process_name(holder) if holder else "")
    return blocker


def _is_database(path: str) -> bool:
    """Its readers hold shared locks all the time, and wait for none."""
    return path.endswith((".mdb", ".db", ".sqlite", "-shm", ".h5", ".hdf5"))


def _process_name(pid: int) -> str:
    """Its arguments are left out, because they may hold secrets."""
    return f"{read_text(f'/proc/{pid}/comm').strip() or 'process'} (pid {pid})"


def _own_pid(pid: int) -> int:
    found = re.search(r"^NSpid:.*\s(\d+)$", read_text(f"/proc/{pid}/status"), re.MULTILINE)
    return int(found[1]) if found else pid
