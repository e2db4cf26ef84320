"""A log's events indexed by rank and by time, and the phrases that the rules for logs share."""

from collections.abc import Iterable

from stallwatch.model.collectives import UNKNOWN, numbered
from stallwatch.model.frames import Frame
from stallwatch.model.job_log import WAITING, Event, EventKind, JobLog, LogLine
from stallwatch.model.text import duration
from stallwatch.model.verdict import Quote

CLOCK_ERROR_S = 2.0
_MAX_HOSTS = 5


class LogView:
    """What each rank reported first."""

    def __init__(self, log: JobLog, world_size: int) -> None:
        self.log, self.world_size = log, world_size
        self.counts: dict[int, Event] = {}  # what each rank had done in the default group when it heard of a timeout
        self.waits: list[Event] = []
        has_waited = set()
        for event in log.of(EventKind.DUMP_SIGNAL, *WAITING):
            counts = self.counts.get(event.rank)
            if event.kind is EventKind.DUMP_SIGNAL:
                if event.rank != UNKNOWN and (counts is None or counts.enqueued == UNKNOWN):
                    self.counts[event.rank] = event
            elif event.rank in has_waited or not (counts and _came_afterwards(event, counts)):
                self.waits.append(event)
                has_waited.add(event.rank)
        self.waiting = first_by_rank(self.waits)
        # Ranks that the launcher ended, and did not find dead.
        self.closed = {x.rank for x in log.of(EventKind.CLOSED)} - {UNKNOWN}
        self.exits = first_by_rank(log.of(EventKind.EXIT))
        self.first_timeout = earliest(log.of(EventKind.TIMEOUT))
        self.first_wait = earliest(self.waits)

    def hosts_of(self, *kinds: EventKind) -> set[str]:
        return {event.host for event in self.log.of(*kinds)} - {""}


def _came_afterwards(wait: Event, counts: Event) -> bool:
    """Whether a rank had nothing to wait for at the first timeout, and failed only when it came and found nobody."""
    if counts.is_signaller or counts.enqueued != counts.completed or counts.enqueued == UNKNOWN:
        return False
    return is_after(wait, counts, wait.waited_s + CLOCK_ERROR_S)


def first_by_rank(events: Iterable[Event]) -> dict[int, Event]:
    found: dict[int, Event] = {}
    for event in events:
        if event.rank != UNKNOWN:
            found.setdefault(event.rank, event)
    return found


def earliest(events: Iterable[Event]) -> Event | None:
    """The first by its time, or else the first that was read."""
    return min(events, key=lambda event: (event.time_s is None, event.time_s or 0.0), default=None)


def is_after(event: Event, other: Event | None, by_s: float = CLOCK_ERROR_S) -> bool:
    """Whether the times show that `event` came later. Without them, that is not known."""
    return (
        other is not None
        and event.time_s is not None
        and other.time_s is not None
        and event.time_s > other.time_s + by_s
    )


def is_before(event: Event, other: Event) -> bool:
    """By their times, or else by their order in one file. Tracebacks and most of NCCL's lines have no time."""
    if event.time_s is not None and other.time_s is not None:
        return is_after(other, event)
    return event.line.file == other.line.file and event.line.number < other.line.number


def quote(claim: str, line: LogLine) -> Quote:
    return Quote(claim, Frame(line.file, line.number, ""), line.text)


def who(event: Event) -> str:
    """Such as 'rank 3 on node-a', or as much of that as is known."""
    if event.rank != UNKNOWN:
        name = f"rank {event.rank}"
    elif event.local_rank != UNKNOWN:
        name = f"local rank {event.local_rank}"
    else:
        name = "a process"
    return f"{name} on {event.host}" if event.host else name


def what_it_did(wait: Event) -> str:
    """Such as 'timed out in all_reduce #51'."""
    verb = {EventKind.TIMEOUT: "timed out", EventKind.MISMATCH: "found a mismatch"}.get(wait.kind, "lost a connection")
    group = wait.description if wait.description not in ("", "undefined") else wait.group
    where = f" in {numbered(wait.operation, wait.position)}" if wait.operation else ""
    return verb + where + (f"{' of' if where else ' in'} group {group}" if wait.group not in ("", "0") else "")


def when_it_began(wait: Event) -> str:
    """A sentence on when the wait began, or nothing if the log does not show that."""
    if not wait.waited_s:
        return ""
    clock = ""
    if wait.time_s is not None:
        minutes, seconds = divmod(round(wait.time_s - wait.waited_s) % 86400, 60)
        clock = f", at about {minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    return f"The job stopped {duration(wait.waited_s)} before the first error{clock}."


def name_nodes(hosts: Iterable[str]) -> str:
    names = sorted(set(hosts))
    more = f" and {len(names) - _MAX_HOSTS:,} more" if len(names) > _MAX_HOSTS else ""
    return f"{'node' if len(names) == 1 else 'nodes'} {', '.join(names[:_MAX_HOSTS])}{more}"
