"""Tells a flow of data from logging, polling and retries, by two samples of a rank's files and sockets."""

import os
import re
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from stallwatch.agent.kernel import descriptors, sockets
from stallwatch.agent.kernel.sockets import Connection
from stallwatch.agent.kernel.system_calls import CallKind, SystemCall, blocked_in

# Bytes in a second. A retry loop that logs a traceback, or polls a store, stays below these.
BULK_RATE = 32 << 10
READ_RATE = 4 << 10
STREAM_RATE = 512  # on a socket that only receives, or only sends
ANSWER_BYTES = 32  # more than a keep-alive
MAX_FILES = 256
MAX_CHILDREN = 32
_LOG_NAME = re.compile(r"\.(log|out|err)$")


@dataclass(frozen=True)
class TrafficSample:
    """The counters of a rank's training thread, and of the files and sockets that it may be using."""

    at: float
    thread: Mapping[str, int] = field(default_factory=dict)  # the lines of its file `io`
    children_bytes: Mapping[int, int] = field(default_factory=dict)
    call: SystemCall = field(default_factory=SystemCall)
    awaited: frozenset[str] = frozenset()  # the files and sockets that the call is about
    files: Mapping[tuple[int, str], int] = field(default_factory=dict)  # the position in each, except in logs
    logged_bytes: int = 0  # in those logs that are files
    connections: Mapping[str, Connection] = field(default_factory=dict)  # its children's too


def take_sample(
    pid: int,
    thread: int,
    log_descriptors: Collection[int],
    children: Collection[int],
    local_connections: Callable[[], Mapping[int, Connection]],
) -> TrafficSample | None:
    """None if the agent may not read the process."""
    call, counts, opened = blocked_in(pid, thread), _io(f"/proc/{pid}/task/{thread}/io"), descriptors.targets(pid)
    if not (counts and opened):
        return None
    logs = {opened.get(number) for number in (1, 2, *log_descriptors)}
    files, logged = {}, {}
    for number, target in [each for each in opened.items() if descriptors.is_file(each[1])][-MAX_FILES:]:
        position = descriptors.open_file(pid, number).position
        if target in logs or _LOG_NAME.search(target):
            logged[number] = position
        else:
            files[number, target] = position
    connections, children_bytes = connections_of(pid, opened, local_connections), {}
    for child in list(children)[:MAX_CHILDREN]:
        own = {number: x for number, x in descriptors.targets(child).items() if x not in connections}
        connections |= connections_of(child, own, local_connections)
        children_bytes[child] = sum(_io(f"/proc/{child}/io").get(name, 0) for name in ("rchar", "read_bytes"))
    awaited = frozenset(filter(None, (call.path, *map(opened.get, call.descriptors))))
    return TrafficSample(
        time.monotonic(), counts, children_bytes, call, awaited, files, sum(logged.values()), connections
    )


def connections_of(
    pid: int, opened: Mapping[int, str], local_connections: Callable[[], Mapping[int, Connection]]
) -> dict[str, Connection]:
    """The TCP connections among these descriptors, by their targets."""
    numbers = {inode: number for number, target in opened.items() if (inode := descriptors.socket_inode(target))}
    if not numbers:
        return {}
    found = local_connections() if _shares_our_network(pid) else sockets.borrowed(pid, numbers)
    return {opened[number]: found[inode] for inode, number in numbers.items() if inode in found}


def data_has_moved(before: TrafficSample, now: TrafficSample) -> bool:
    """Whether the rank has moved real data between the samples."""
    seconds = max(now.at - before.at, 0.5)
    read_by_children = sum(count - before.children_bytes.get(pid, 0) for pid, count in now.children_bytes.items())
    return (
        read_by_children >= BULK_RATE * seconds
        or _files_moved(before, now, seconds)
        or _sockets_moved(before, now, seconds)
        or _was_answered(before, now, seconds)
    )


def _files_moved(before: TrafficSample, now: TrafficSample, seconds: float) -> bool:
    def rise(name: str) -> int:
        return now.thread.get(name, 0) - before.thread.get(name, 0)

    written = rise("wchar") - max(0, now.logged_bytes - before.logged_bytes)
    if rise("read_bytes") > 0 or rise("rchar") >= READ_RATE * seconds or written >= BULK_RATE * seconds:
        return True
    # A few bytes count if they went to or from a file that is not a log. A pipe or a terminal gives neither sign.
    has_advanced = any(position != before.files.get(file, 0) for file, position in now.files.items())
    return (has_advanced and rise("rchar") + rise("wchar") > 0) or (written > 0 and rise("write_bytes") > 0)


def _sockets_moved(before: TrafficSample, now: TrafficSample, seconds: float) -> bool:
    """A retry sends about as much as it receives. A download or an upload goes one way, however slowly."""
    total = 0
    for target, connection in now.connections.items():
        earlier = before.connections.get(target)
        sent = connection.sent - (earlier.sent if earlier else 0)
        received = connection.received - (earlier.received if earlier else 0)
        if earlier and not (sent and received) and sent + received >= STREAM_RATE * seconds:
            return True
        total += sent + received
    return total >= BULK_RATE * seconds


def _was_answered(before: TrafficSample, now: TrafficSample, seconds: float) -> bool:
    """Whether the thread spends its time on requests that get answers, and not on sleeping between them."""
    if now.call.kind is CallKind.SLEEP or before.call.kind not in (CallKind.DESCRIPTORS, CallKind.PATH):
        return False
    if before.call.kind is CallKind.PATH or any(map(descriptors.is_file, before.awaited)):
        return before.awaited != now.awaited
    for target in before.awaited & before.connections.keys():
        earlier, connection = before.connections[target], now.connections.get(target)
        if connection and connection.received - earlier.received >= ANSWER_BYTES:
            return True
        # The connection has been closed since. It was answered, unless its timeout has run out.
        if not (connection or earlier.is_connecting) and earlier.waited_s + seconds < before.call.timeout_s:
            return True
    return False


def _io(path: str) -> dict[str, int]:
    return {name: int(count) for name, count in re.findall(r"(\w+): (\d+)", descriptors.read_text(path))}


def _shares_our_network(pid: int) -> bool:
    try:
        return os.stat(f"/proc/{pid}/net/dev").st_ino == os.stat("/proc/self/net/dev").st_ino
    except OSError:
        return True
