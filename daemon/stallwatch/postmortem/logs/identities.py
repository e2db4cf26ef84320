"""Works out which rank and host each event is about. One line gives a pid, another its rank, and a third the host."""

import re
import signal
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from stallwatch.model.collectives import UNKNOWN
from stallwatch.model.job_log import WAITING, Event
from stallwatch.model.job_log import EventKind as Kind
from stallwatch.postmortem.logs.exceptions import NATIVE

_NEAR_LINES = 1000  # between a traceback and the launcher's report of the exit
_MAX_LOCAL_RANKS = 256
_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value", bound=Hashable)


def identify(events: Sequence[Event]) -> tuple[list[Event], dict[int, str]]:
    """The events with their ranks and hosts, and the host of each rank for which that is known."""
    placed = _ranks_from_groups(events)
    placed = _ranks_from_tasks(placed)
    placed = _hosts_from_labels(placed)
    placed = _ranks_from_processes(placed)
    hosts = _hosts_of_ranks(placed)
    placed = _ranks_of_tracebacks(placed)
    addresses = _unique((x.address, x.host) for x in placed if x.kind is Kind.START and x.address)
    named = {*hosts.values(), *(x.host for x in placed)} - {""}
    return [
        x._replace(host=x.host or hosts.get(x.rank) or _host_in_name(x, named), peer=addresses.get(x.peer, x.peer))
        for x in placed
    ], hosts


def _stream(event: Event) -> tuple[str, str]:
    return event.line.file, event.label


def _unique(pairs: Iterable[tuple[_Key, _Value]]) -> dict[_Key, _Value]:
    """The keys that have only one value."""
    values = defaultdict(set)
    for key, value in pairs:
        values[key].add(value)
    return {key: found.pop() for key, found in values.items() if len(found) == 1}


def _ranks_from_groups(events: Sequence[Event]) -> list[Event]:
    """`[Rank 1]` is a rank within a group. It is taken as the global rank only if nothing points to a second group."""
    waits = [x for x in events if x.kind in WAITING]
    seen = {(x.group_rank, x.position) for x in waits if x.rank != UNKNOWN}
    # The watchdog repeats its message as it aborts, without the prefix.
    events = [x for x in events if x.rank != UNKNOWN or x.kind not in WAITING or not _is_repeat(x, seen)]
    first_reports = Counter((x.group_rank, x.position) for x in waits if x.rank == UNKNOWN and _is_first_report(x))
    places = _unique((x.group_rank, _stream(x)) for x in waits if x.group_rank != UNKNOWN)
    has_subgroups = max(first_reports.values(), default=0) > 1 or any(
        x.group_rank not in places or x.rank not in (UNKNOWN, x.group_rank) for x in waits if x.group_rank != UNKNOWN
    )
    world_size = max((max(x.rank + 1, x.world_size) for x in events), default=0)

    def is_global(event: Event) -> bool:
        if event.kind is Kind.IDENTITY:
            return event.world_size == world_size
        return not (has_subgroups or event.group)

    return [
        x._replace(rank=x.group_rank) if x.rank == UNKNOWN and x.group_rank != UNKNOWN and is_global(x) else x
        for x in events
    ]


def _is_repeat(event: Event, seen: set[tuple[int, int]]) -> bool:
    return event.group_rank != UNKNOWN and (event.group_rank, event.position) in seen


def _is_first_report(event: Event) -> bool:
    return bool(event.position) and not event.error


def _ranks_from_tasks(events: list[Event]) -> list[Event]:
    """A task of srun is a rank, unless it is a launcher. Only the first to fail did so by itself."""
    has_launcher = any(x.launcher != UNKNOWN for x in events)
    labelled = {(x.label, x.rank) for x in events if x.label.isdecimal() and x.rank != UNKNOWN}
    tasks = {int(x.label) for x in events if x.kind is Kind.TASK_EXIT}
    ranks = {x.rank for x in events if x.kind in WAITING}
    agree = all(int(label) == rank for label, rank in labelled) if labelled else bool(ranks) and ranks <= tasks
    first = next((x.line for x in events if x.kind is Kind.TASK_EXIT), None)
    placed = []
    for event in events:
        if agree and not has_launcher and event.rank == UNKNOWN and event.label.isdecimal():
            event = event._replace(rank=int(event.label))
        if event.kind is Kind.TASK_EXIT:
            is_own = event.line == first and (not has_launcher or (event.status or 0) < 0)
            event = event._replace(kind=Kind.EXIT if is_own else Kind.IDENTITY)
        placed.append(event)
    return placed


def _hosts_from_labels(events: list[Event]) -> list[Event]:
    hosts = _unique((_stream(x), x.host) for x in events if x.label and x.host)
    return [x if x.host else x._replace(host=hosts.get(_stream(x), "")) for x in events]


def _ranks_from_processes(events: list[Event]) -> list[Event]:
    """A pid or a local rank is that of the rank which another line of the same stream or host gives with it."""
    known = [x for x in events if x.rank != UNKNOWN]
    by_pid = _unique(((place, x.pid), (x.rank, x.host)) for x in known for place in (_stream(x), x.host, None))
    by_gpu = _unique(((x.host, x.address), x.rank) for x in known if x.address)
    first_ranks = _first_ranks(events)
    placed = []
    for event in events:
        if event.rank == UNKNOWN and event.pid != UNKNOWN:
            # In a file from NCCL or the kernel that names no host, a pid that only one rank has is enough.
            places = (event.host,) if event.host else (_stream(event), None)
            rank, host = next((by_pid[x, event.pid] for x in places if (x, event.pid) in by_pid), (UNKNOWN, ""))
            event = event._replace(rank=rank, host=event.host or host)
        if event.rank == UNKNOWN and event.local_rank != UNKNOWN and _stream(event) in first_ranks:
            event = event._replace(rank=first_ranks[_stream(event)] + event.local_rank)
        if event.rank == UNKNOWN and event.fault:
            event = event._replace(rank=by_gpu.get((event.host, event.address), UNKNOWN))
        placed.append(event)
    return placed


def _first_ranks(events: Sequence[Event]) -> dict[tuple[str, str], int]:
    """The rank of local rank 0, for each stream that is from one launcher."""
    given = [(_stream(x), x.rank - x.local_rank) for x in events if UNKNOWN not in (x.rank, x.local_rank)]
    first_ranks = _unique(given)
    counts = processes_by_stream(events)
    speakers = defaultdict(set)
    for event in events:
        if event.rank != UNKNOWN and event.kind is not Kind.NAMED_LATE:
            speakers[_stream(event)].add(event.rank)
    for stream in counts.keys() - {stream for stream, _ in given}:
        if len(blocks := {rank // counts[stream] for rank in speakers[stream]}) == 1:
            first_ranks[stream] = blocks.pop() * counts[stream]
    reports = Counter(_stream(x) for x in events if x.kind is Kind.EXIT and x.launcher != UNKNOWN)
    for stream in reports.keys() - counts.keys() - first_ranks.keys():  # mp.spawn gives no pids
        if 0 in speakers[stream]:
            first_ranks[stream] = 0
    return {stream: rank for stream, rank in first_ranks.items() if rank >= 0 and reports[stream] <= 1}


def processes_by_stream(events: Sequence[Event]) -> dict[tuple[str, str], int]:
    """How many ranks the launchers in each stream had, at least."""
    pids = defaultdict(set)
    highest: Counter[tuple[str, str]] = Counter()
    for event in events:
        if event.kind in (Kind.EXIT, Kind.CLOSED) and event.pid != UNKNOWN:
            pids[_stream(event)].add(event.pid)
            highest[_stream(event)] = max(highest[_stream(event)], event.local_rank + 1)
    return {stream: max(len(pids[stream]), highest[stream]) for stream in pids}


def _hosts_of_ranks(events: Sequence[Event]) -> dict[int, str]:
    hosts = {x.rank: x.host for x in events if x.host and x.rank != UNKNOWN}
    counts, first_ranks = processes_by_stream(events), _first_ranks(events)
    launched: dict[tuple[str, int], int] = defaultdict(int)
    for event in events:
        if event.kind is Kind.EXIT and event.host and 0 <= event.local_rank <= event.rank:
            count = counts.get(_stream(event), 0) if _stream(event) in first_ranks else 0
            key = event.host, event.rank - event.local_rank
            launched[key] = max(launched[key], event.local_rank + 1, count)
    for (host, first), count in launched.items():
        for rank in range(first, first + min(count, _MAX_LOCAL_RANKS)):
            hosts.setdefault(rank, host)
    return hosts


def _ranks_of_tracebacks(events: list[Event]) -> list[Event]:
    """A traceback without torch's prefix may only have been logged. The exit that follows shows that it was fatal.

    If it has no rank either, it is that of the failed process, unless another traceback could be.
    """
    explained = {x.rank for x in events if x.is_fatal or (x.kind in WAITING and not x.error)} - {UNKNOWN}
    pending: dict[tuple[str, str], list[int]] = defaultdict(list)
    placed = list(events)
    for index, event in enumerate(events):
        if event.error and event.launcher == UNKNOWN and not (event.is_fatal and event.rank != UNKNOWN):
            pending[_stream(event)].append(index)
        elif event.kind is Kind.EXIT and event.status in (1, -signal.SIGABRT) and event.rank not in explained:
            near = [at for at in pending.pop(_stream(event), ()) if _may_have_ended(events[at], event)]
            is_only = len(near) == 1
            for at in near:
                rank = event.rank if is_only else events[at].rank
                placed[at] = events[at]._replace(is_fatal=True, rank=rank, host=events[at].host or event.host)
    return placed


def _may_have_ended(raised: Event, end: Event) -> bool:
    """A Python exception ends a process with status 1, and a C++ exception aborts it."""
    is_near = raised.line.number + _NEAR_LINES > end.line.number
    return is_near and raised.rank in (UNKNOWN, end.rank) and (raised.error == NATIVE) == (end.status != 1)


def _host_in_name(event: Event, hosts: set[str]) -> str:
    """The host in the name of a file from the kernel, such as dmesg-node7.txt, whose lines do not give it."""
    if event.kind not in (Kind.NODE_FAULT, Kind.OUT_OF_MEMORY):
        return ""
    words = re.split(r"[/_.-]", event.line.file)[-12:]
    names = {glue.join(words[start:end]) for glue in "-_" for end in range(len(words) + 1) for start in range(end)}
    return max(names & hosts, key=len, default="")
