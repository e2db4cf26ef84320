"""Splits events into the attempts of a job, since a job that is restarted goes on in the same log."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from stallwatch.model.collectives import UNKNOWN
from stallwatch.model.job_log import WAITING, Event
from stallwatch.model.job_log import EventKind as Kind

# A wait that began this long after a failure is not its result.
_LATER_WAIT_S = 300.0
# Nor is anything else that comes this much later. It covers the longest default timeout, and the abort after it.
_LATER_S = 3600.0
_ATTEMPT_FOLDER = re.compile(r"(?:^|/)attempt_(\d{1,6})/")
_YEAR_S = 365 * 86400
_ENDS = (Kind.EXIT, Kind.TASK_EXIT, Kind.TOLD_TO_END, Kind.NODE_LOST)
_FAILURES = (*WAITING, *_ENDS, Kind.WATCHDOG_STUCK, Kind.DUMP_SIGNAL, Kind.LINK_ERROR, Kind.OUT_OF_MEMORY)


@dataclass
class _Attempt:
    """Events that belong together."""

    events: list[Event] = field(default_factory=list)
    first_failure: Event | None = None
    began_s: float | None = None  # when its first failure, or the wait for it, began
    last_s: float | None = None  # of its failures
    has_ended: bool = False
    ended_s: float | None = None
    launchers: set[Hashable] = field(default_factory=set)  # that have reported a failed rank
    pids: dict[int, int] = field(default_factory=dict)  # by rank
    root_causes: dict[str, int] = field(default_factory=dict)  # their pids, by host
    started: set[str] = field(default_factory=set)  # hosts
    timed_out: set[int] = field(default_factory=set)

    def add(self, event: Event) -> None:
        self.events.append(event)
        if event.kind is Kind.START and event.host:
            self.started.add(event.host)
        if not is_failure(event):
            return
        self.first_failure = self.first_failure or event
        if event.time_s is not None:
            began_s = event.time_s - event.waited_s
            self.began_s = began_s if self.began_s is None else min(self.began_s, began_s)
            self.last_s = max(self.last_s or 0.0, event.time_s)
        if event.kind in _ENDS:
            self.has_ended, self.ended_s = True, event.time_s or self.ended_s
        if event.kind is Kind.EXIT and event.launcher != UNKNOWN:
            self.launchers.add(_launcher(event))
        if event.kind is Kind.EXIT and event.rank != UNKNOWN:
            self.pids[event.rank] = event.pid
        if event.is_root_cause:
            self.root_causes[event.host] = event.pid
            self.launchers.clear()  # it has ended, so a launcher with its pid is in another container
        if event.kind is Kind.TIMEOUT and (event.rank != UNKNOWN or event.group_rank != UNKNOWN):
            self.timed_out.add(event.group_rank if event.rank == UNKNOWN else event.rank)

    def is_over_before(self, event: Event) -> bool:
        """Whether the event, which comes later in the same stream, must be of another attempt."""
        if event.kind is Kind.START:
            # The logs of two nodes may follow each other in one file. Then the time goes back, or the host is new.
            if event.time_s is not None and self.ended_s is not None:
                return event.time_s >= self.ended_s
            return self.has_ended and event.host in self.started
        if event.kind is Kind.TIMEOUT and event.time_s is None and not event.error:
            return self.has_ended and event.group_rank in self.timed_out
        if event.time_s is None or self.last_s is None or event.kind not in _FAILURES:
            return False
        if event.kind is Kind.TIMEOUT and event.waited_s:
            began_s = event.time_s - event.waited_s
            is_again = event.rank in self.timed_out and self.ended_s is not None and began_s > self.ended_s
            return is_again or began_s > self.last_s + _LATER_WAIT_S
        return event.time_s > self.last_s + _LATER_S

    def has_seen_exit(self, event: Event) -> bool:
        """Whether this launcher or this rank has already failed, which each does once in an attempt."""
        is_same_launcher = event.launcher != UNKNOWN and _launcher(event) in self.launchers
        is_same_host = event.is_root_cause and self.root_causes.get(event.host, event.pid) != event.pid
        is_same_rank = self.pids.get(event.rank, event.pid) != event.pid
        return event.kind is Kind.EXIT and (is_same_launcher or is_same_host or is_same_rank)


def is_failure(event: Event) -> bool:
    return event.kind in _FAILURES or event.is_fatal or (event.kind is Kind.NODE_FAULT and is_from_kernel(event))


def _launcher(event: Event) -> Hashable:
    """What identifies a launcher within a stream. Before torch 2.3 it logs no pid, and only a label can."""
    return event.launcher or event.label or event.line


@dataclass(frozen=True)
class Attempts:
    """The events of the last attempt that failed, and the first error of each earlier one."""

    events: list[Event]
    earlier: list[Event]
    was_restarted: bool  # a later attempt began, and shows no failure


def last_failed_attempt(events: Sequence[Event]) -> Attempts:
    """Each stream, which is one label of one file, is split by itself. The parts are then matched by their times."""
    events, in_earlier_folders = _by_folder(_across_new_year(events))
    streams: dict[tuple[str, str], list[Event]] = defaultdict(list)
    for event in events:
        if not is_from_kernel(event):
            streams[event.line.file, event.label].append(event)
    splits = [_split(stream) for stream in streams.values()]
    failed = [[attempt for attempt in split if attempt.first_failure] for split in splits]
    newest = max(failed, key=lambda split: (split[-1].last_s or 0.0, len(split)) if split else (-1.0, 0), default=[])
    kept = [event for event in events if is_from_kernel(event)]
    earlier = newest[:-1]
    for split, failures in zip(splits, failed, strict=True):
        if failures and _is_older(failures[-1], newest):
            earlier = earlier or failures[-1:]
            kept += split[-1].events if split[-1] is not failures[-1] else ()
        else:
            kept += (failures or split)[-1].events
    order = {id(event): index for index, event in enumerate(events)}
    return Attempts(
        sorted(kept, key=lambda event: order[id(event)]),
        [attempt.first_failure for attempt in earlier if attempt.first_failure] or in_earlier_folders,
        any(
            failures is newest and failures and split[-1] is not failures[-1]
            for split, failures in zip(splits, failed, strict=True)
        ),
    )


def _by_folder(events: Sequence[Event]) -> tuple[list[Event], list[Event]]:
    """torchrun's --log-dir has a folder for each attempt. Leaves out the earlier ones, and gives an error of each."""
    files = {event.line.file for event in events}
    numbers = {file: int(found[1]) for file in files if (found := _ATTEMPT_FOLDER.search(file))}
    failures = {numbers[x.line.file]: x for x in reversed(events) if x.line.file in numbers and is_failure(x)}
    last = max(failures, default=0)
    kept = [event for event in events if numbers.get(event.line.file, last) == last]
    return kept, [failures[number] for number in sorted(failures)[:-1]]


def is_from_kernel(event: Event) -> bool:
    """The kernel's log knows nothing of attempts, so its lines are matched to a failure by their time alone."""
    if event.kind is Kind.NODE_FAULT:
        return bool(event.address)
    return event.kind is Kind.OUT_OF_MEMORY and event.pid != UNKNOWN


def _split(events: Iterable[Event]) -> list[_Attempt]:
    attempts = [_Attempt()]
    for event in events:
        current = attempts[-1]
        if current.is_over_before(event) or current.has_seen_exit(event):
            # What came after the launcher's last report, such as a traceback, has no time but is of the new attempt.
            moved = _after_last_end(current.events, event) if current.has_ended and event.kind is not Kind.START else []
            attempts[-1:] = [_of(current.events[: len(current.events) - len(moved)]), _of(moved)]
            # An attempt that announces no start of its own runs where the last one did.
            if event.kind is not Kind.START:
                attempts[-1].events[:0] = [x for x in current.events if x.kind is Kind.IDENTITY and not x.host][:1]
        attempts[-1].add(event)
    return attempts


def _after_last_end(events: list[Event], next_event: Event) -> list[Event]:
    end = len(events)
    if next_event.kind is Kind.EXIT and next_event.launcher == UNKNOWN:
        # An entry of torchrun's list follows the line that reported the failure, so that line moves too.
        end = next(
            (at for at in reversed(range(end)) if events[at].launcher != UNKNOWN and events[at].kind is Kind.EXIT), end
        )
    last = next((at for at in reversed(range(end)) if events[at].kind in _ENDS), len(events))
    return events[last + 1 :]


def _of(events: Iterable[Event]) -> _Attempt:
    attempt = _Attempt()
    for event in events:
        attempt.add(event)
    return attempt


def _is_older(attempt: _Attempt, newest: Sequence[_Attempt]) -> bool:
    """Whether the last attempt of one stream is from before the last of the stream that has the newest failure."""
    last = newest[-1]
    if attempt is last or attempt.last_s is None or last.last_s is None or last.began_s is None:
        return False
    if any(last.pids.get(rank, pid) != pid for rank, pid in attempt.pids.items()):
        return True
    before_s = newest[-2].last_s if len(newest) > 1 else None
    if before_s is not None and abs(attempt.last_s - before_s) < abs(attempt.last_s - last.last_s):
        return True
    if attempt.timed_out & last.timed_out and last.began_s > attempt.last_s:
        return True
    return last.began_s > attempt.last_s + (_LATER_WAIT_S if last.timed_out else _LATER_S)


def _across_new_year(events: Sequence[Event]) -> Sequence[Event]:
    times = [event.time_s for event in events if event.time_s is not None and not is_from_kernel(event)]
    if not times or max(times) - min(times) < _YEAR_S * 0.9:
        return events
    return [x._replace(time_s=x.time_s + _YEAR_S) if x.time_s and x.time_s < _YEAR_S / 2 else x for x in events]
