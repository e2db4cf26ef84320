"""What the log of a failed job says, as events. `postmortem/logs/` reads them, and the diagnosis judges them."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from stallwatch.model.collectives import UNKNOWN
from stallwatch.model.frames import Stack
from stallwatch.model.hardware import Fault


class EventKind(Enum):
    """What a line of a log reports."""

    # A rank says:
    TIMEOUT = auto()  # it waited for other ranks until its timeout
    PEER_ERROR = auto()  # it lost another rank, or the network
    MISMATCH = auto()  # the backend noticed that the ranks' calls differ
    COUNTS = auto()  # how much work it has enqueued and completed in a group
    DUMP_SIGNAL = auto()  # it heard that some rank has timed out
    DUMPED = auto()  # it is writing a dump, to the file in `message` if that is known
    WATCHDOG_STUCK = auto()
    EXCEPTION = auto()  # of its own
    NAMED_LATE = auto()  # another rank has found that this one did not come
    # NCCL or the kernel says:
    LINK_ERROR = auto()  # `host` got no answer from `peer`
    LINK_CLOSED = auto()  # `peer` closed a connection to `host`
    NODE_FAULT = auto()
    OUT_OF_MEMORY = auto()  # the kernel killed a process
    # A launcher or a scheduler says:
    EXIT = auto()
    TASK_EXIT = auto()  # of a task of srun, which is a rank or a launcher
    CLOSED = auto()  # it is ending a process that was still alive
    TOLD_TO_END = auto()  # it was itself told to end
    NODE_LOST = auto()
    # stallwatch says:
    INCIDENT_SAVED = auto()  # in the folder in `message`
    # These only help to place the others:
    START = auto()
    IDENTITY = auto()  # ties a host, an address, a process and a rank together, or gives the size of the job


WAITING = (EventKind.TIMEOUT, EventKind.PEER_ERROR, EventKind.MISMATCH)


class LogLine(NamedTuple):
    """A line of a log, without colour codes. Lines are counted from 1, as `grep -n` does."""

    file: str
    number: int
    text: str


class Event(NamedTuple):
    """One thing that a log reports. Each field that the log does not give is UNKNOWN, empty or None."""

    kind: EventKind
    line: LogLine
    time_s: float | None = None  # by the writer's clock, since the start of the year: most lines give no year
    # Who it is about.
    rank: int = UNKNOWN  # global
    host: str = ""
    label: str = ""  # that srun, kubectl or the like put before the line
    pid: int = UNKNOWN
    local_rank: int = UNKNOWN
    address: str = ""  # of the host, or of the GPU on its PCI bus
    world_size: int = 0  # the job has at least this many ranks
    # The operation.
    group: str = ""  # its name; the default group is "0"
    description: str = ""  # of the group
    group_rank: int = UNKNOWN
    operation: str = ""
    position: int = 0
    elements: int = UNKNOWN
    waited_s: float = 0.0
    enqueued: int = UNKNOWN
    completed: int = UNKNOWN
    is_signaller: bool = False  # the dump signal came from this rank
    peer: str = ""  # a host or its address
    # The end.
    error: str = ""  # the type of an exception
    message: str = ""  # of an exception, or the reason that a scheduler gives
    frames: Stack = ()
    is_fatal: bool = False  # the exception is known to have ended the rank, and was not only logged
    status: int | None = None  # the exit status, or minus the signal
    launcher: int = UNKNOWN  # the pid of the launcher that reports it
    is_root_cause: bool = False  # according to torchrun
    fault: Fault | None = None


@dataclass(frozen=True)
class JobLog:
    """The events of one attempt of a job, in the order in which they were read."""

    events: tuple[Event, ...]
    # Why a rank may have printed an error that is not here. If this is empty, a rank's silence is evidence.
    incomplete_because: str = ""
    last_output: LogLine | None = None  # the line before the first timeout
    launched: int = 0  # how many ranks the launchers reported as failed, or as alive until they ended them

    def of(self, *kinds: EventKind) -> Iterator[Event]:
        return (event for event in self.events if event.kind in kinds)
