"""Keeps the events that were read from logs."""

from collections import deque

from stallwatch.model.collectives import UNKNOWN
from stallwatch.model.job_log import Event, LogLine
from stallwatch.model.job_log import EventKind as Kind

MAX_EVENT_BYTES = 48 << 20  # of memory. Beyond it, the oldest events are dropped.
_EVENT_BYTES, _FRAME_BYTES = 900, 400  # each at its largest
_MAX_RECENT = 20_000
_MAX_LOGGED = 64  # exceptions in a row that ended no rank


class EventStore:
    """The events of all logs, without repeats, in a bounded amount of memory."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        self.has_dropped = self.is_cut_short = False
        self.folded: set[str] = set()  # the files in which Ray has folded the lines of several ranks into one
        self.files: list[str] = []
        self.last_output: dict[LogLine, LogLine] = {}  # the line before the first wait in each file
        self._recent: set[int] = set()
        self._bytes = self._logged = 0

    def add(self, event: Event) -> None:
        is_counted = event.kind is Kind.EXCEPTION or (event.kind is Kind.TIMEOUT and event.rank == UNKNOWN)
        minute = event.time_s and event.time_s // 60
        key = hash(event._replace(line=event.line._replace(number=0, text=""), time_s=minute))
        if event.kind in (Kind.EXIT, Kind.TASK_EXIT) or len(self._recent) > _MAX_RECENT:
            self._recent.clear()  # the next attempt may repeat a line of this one
        if key in self._recent and not is_counted:
            return
        self._recent.add(key)
        self._logged = self._logged + 1 if event.kind is Kind.EXCEPTION and not event.is_fatal else 0
        if min(self._logged, len(self.events)) > _MAX_LOGGED:
            self._bytes -= _size(self.events[-_MAX_LOGGED])
            del self.events[-_MAX_LOGGED]
        self.events.append(event)
        self._bytes += _size(event)
        while self._bytes > MAX_EVENT_BYTES:
            self._bytes -= _size(self.events.popleft())
            self.has_dropped = True


def _size(event: Event) -> int:
    return _EVENT_BYTES + _FRAME_BYTES * len(event.frames) + 2 * len(event.message)
