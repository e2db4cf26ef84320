"""Tells a flow of data from logging, polling and retries, by two samples of a rank's files and sockets."""

import os
import re
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stallwatch.agent.kernel import descriptors, sockets
from stallwatch.agent.kernel.sockets import Connection
from stallwatch.agent.kernel.system_calls import CallKind, SystemCall, blocked_in
from stallwatch.model.blockers import Activity
from stallwatch.runtime.proc import read_text

# Bytes in a second. A retry loop that logs a traceback, or polls a store, stays below these.
DISK_RATE = 256 << 10
BULK_RATE = 32 << 10
READ_RATE = 4 << 10
STREAM_RATE = 512  # on a socket that only receives, or only sends
ANSWER_BYTES = 32  # more than a keep-alive
MAX_FILES, MAX_FILES_OF_CHILD = 256, 16
MAX_CHILDREN = 32
_LOG_NAME = re.compile(r"\.(log|out|err)$|\blogs?\b[^/]*\.txt$")

LocalConnections = Callable[[], Mapping[int, Connection]]


class Children(NamedTuple):
    """The child processes of a rank that is being sampled."""

    pids: Collection[int] = ()
    are_awaited: bool = False  # otherwise the rank only sleeps, and may be polling for them


@dataclass(frozen=True)
class FileUse:
    """The counters of one thread or process, and the positions in its open files."""

    counts: Mapping[str, int] = field(default_factory=dict)  # the lines of its file `io`
    positions: Mapping[tuple[int, str], int] = field(default_factory=dict)  # except in logs
    logged_bytes: int = 0  # in those logs that are files

    def rise(self, before: "FileUse", *names: str) -> int:
        return sum(self.counts.get(name, 0) - before.counts.get(name, 0) for name in names)

    def written(self, before: "FileUse") -> int:
        return self.rise(before, "wchar") - max(0, self.logged_bytes - before.logged_bytes)


@dataclass(frozen=True)
class TrafficSample:
    """What a rank's training thread is blocked in, and the counters of the files and sockets that it may be using."""

    at: float
    call: SystemCall
    awaited: frozenset[str]  # the files and sockets that the call is about
    thread: FileUse
    process: FileUse
    children: Mapping[int, FileUse]
    awaited_children: frozenset[int]
    connections: Mapping[str, Connection]  # its children's too
    fetch_is_overdue: bool


def take_sample(
    pid: int, thread: int, activity: Activity, children: Children, local_connections: LocalConnections
) -> TrafficSample | None:
    """None if the agent may not read the process."""
    call, counts, opened = blocked_in(pid, thread), _io(f"/proc/{pid}/task/{thread}/io"), descriptors.targets(pid)
    if not (counts and opened):
        return None
    logs = {opened.get(number, "") for number in (1, 2, *activity.log_descriptors)}
    use = _file_use(pid, counts, opened, logs, MAX_FILES)
    whole = replace(use, counts=_io(f"/proc/{pid}/io"))
    connections, of_children = connections_of(pid, opened, local_connections), {}
    for child in list(children.pids)[:MAX_CHILDREN]:
        own = {number: x for number, x in descriptors.targets(child).items() if x not in connections}
        connections |= connections_of(child, own, local_connections)
        of_children[child] = _file_use(child, _io(f"/proc/{child}/io"), own, logs, MAX_FILES_OF_CHILD)
    return TrafficSample(
        at=time.monotonic(),
        call=call,
        awaited=frozenset(filter(None, (call.path, *map(opened.get, call.descriptors)))),
        thread=use,
        process=whole,
        children=of_children,
        awaited_children=frozenset(children.pids if children.are_awaited else ()),
        connections=connections,
        fetch_is_overdue=activity.fetch_is_overdue,
    )


def connections_of(pid: int, opened: Mapping[int, str], local_connections: LocalConnections) -> dict[str, Connection]:
    """The TCP connections among these descriptors, by their targets."""
    numbers = {inode: number for number, target in opened.items() if (inode := descriptors.socket_inode(target))}
    if not numbers:
        return {}
    found = local_connections() if _shares_our_network(pid) else sockets.borrowed(pid, numbers)
    return {opened[number]: found[inode] for inode, number in numbers.items() if inode in found}


def data_has_moved(before: TrafficSample, now: TrafficSample, helper_moved_bytes: bool = False) -> bool:
    """Whether the rank has moved real data between the samples.

    `helper_moved_bytes`: the hook has seen a few bytes of a thread that the training thread waits for.
    """
    seconds = max(now.at - before.at, 0.5)
    if helper_moved_bytes and _few_bytes_moved(before.process, now.process):
        return True
    if _files_moved(before.thread, now.thread, seconds) or _was_answered(before, now, seconds):
        return True
    if _waits_for_one_thing(before, now):
        return _sockets_moved(before, now, seconds, now.awaited)
    return _others_moved_files(before, now, seconds) or _sockets_moved(before, now, seconds, now.connections)


def _waits_for_one_thing(before: TrafficSample, now: TrafficSample) -> bool:
    """Whether the thread stays on one connection, file or lock. What its other threads move does not help it then."""
    is_named = all(x in now.connections or descriptors.is_file(x) for x in now.awaited)
    return bool(now.awaited) and now.awaited == before.awaited and is_named and not now.awaited_children


def _files_moved(before: FileUse, now: FileUse, seconds: float) -> bool:
    return (
        now.rise(before, "read_bytes") > 0
        or now.rise(before, "rchar") >= READ_RATE * seconds
        or now.written(before) >= BULK_RATE * seconds
        or now.rise(before, "write_bytes") >= DISK_RATE * seconds
        or _few_bytes_moved(before, now)
    )


def _few_bytes_moved(before: FileUse, now: FileUse) -> bool:
    """They count if they went to or from a file that is not a log. A pipe or a terminal gives neither sign."""
    has_written = now.written(before) > 0 and now.rise(before, "write_bytes") > 0
    has_advanced = any(position != before.positions.get(file, 0) for file, position in now.positions.items())
    return has_written or (has_advanced and now.rise(before, "rchar", "wchar") > 0)


def _reads_on(before: FileUse, now: FileUse) -> bool:
    """Whether most of what it has read is the next part of a file. A dataset that resamples seeks, or opens anew."""
    advance = sum(position - before.positions.get(file, position) for file, position in now.positions.items())
    return 0 < advance <= now.rise(before, "rchar") <= 2 * advance


def _others_moved_files(before: TrafficSample, now: TrafficSample, seconds: float) -> bool:
    """Other threads and child processes. Any data counts in a child that is awaited, and otherwise only a lot."""
    pairs = {pid: (before.children[pid], use) for pid, use in now.children.items() if pid in before.children}
    everyone = [(before.process, now.process), *pairs.values()]
    awaited = [pair for pid, pair in pairs.items() if pid in now.awaited_children]
    if now.fetch_is_overdue:
        is_bulk = sum(use.rise(earlier, "rchar", "read_bytes") for earlier, use in everyone) >= BULK_RATE * seconds
        return is_bulk or any(_reads_on(earlier, use) for earlier, use in awaited)
    if any(use.rise(earlier, "rchar") > 0 or _files_moved(earlier, use, seconds) for earlier, use in awaited):
        return True
    return sum(use.rise(earlier, "read_bytes", "write_bytes") for earlier, use in everyone) >= DISK_RATE * seconds


def _sockets_moved(before: TrafficSample, now: TrafficSample, seconds: float, targets: Collection[str]) -> bool:
    """A retry sends about as much as it receives. A download or an upload goes one way, however slowly.

    Beside a thread that sleeps, a slow upload is more likely to be a logger's, so there it takes a lot of data.
    """
    is_asleep = before.call.kind is now.call.kind is CallKind.SLEEP
    total = 0
    for target in now.connections.keys() & targets:
        earlier, connection = before.connections.get(target), now.connections[target]
        sent = connection.sent - (earlier.sent if earlier else 0)
        received = connection.received - (earlier.received if earlier else 0)
        if sent + received >= STREAM_RATE * seconds:  # a store's server answers thousands of small polls
            if earlier and not (sent and received) and (received or not is_asleep):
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


def _file_use(pid: int, counts: Mapping[str, int], opened: Mapping[int, str], logs: set[str], most: int) -> FileUse:
    """A file counts as a log by its name, by who writes to it, or because it was opened for appending."""
    files = [each for each in opened.items() if descriptors.is_file(each[1])]
    positions, logged = {}, 0
    for number, target in dict([*files[:2], *files[-most:]]).items():  # the first two may be its output
        file = descriptors.open_file(pid, number)
        if target in logs or _LOG_NAME.search(target) or file.flags & os.O_APPEND:
            logged += file.position
        else:
            positions[number, target] = file.position
    return FileUse(counts, positions, logged)


def _io(path: str) -> dict[str, int]:
    return {name: int(count) for name, count in re.findall(r"(\w+): (\d+)", read_text(path))}


def _shares_our_network(pid: int) -> bool:
    try:
        return os.stat(f"/proc/{pid}/net/dev").st_ino == os.stat("/proc/self/net/dev").st_ino
    except OSError:
        return True
