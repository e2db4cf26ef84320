"""The evidence: the state of a job and its ranks at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stallwatch.model.blockers import Blocker
from stallwatch.model.collectives import UNKNOWN, Entry, Group, GroupState
from stallwatch.model.frames import Stack
from stallwatch.model.hardware import Hardware
from stallwatch.model.job_log import JobLog
from stallwatch.model.vocabulary import Phase, Presence, WaitKind

MAX_LOOP_COUNTERS = 8
MAX_SOURCES = 16  # source files of one rank


@dataclass(frozen=True, slots=True)
class LoopCounter:
    """A variable of the training loop whose name suggests that it counts steps or epochs."""

    name: str
    value: int


@dataclass(frozen=True, slots=True)
class Transfer:
    """A send or a receive that a rank is waiting in."""

    operation: str  # send or recv
    peer: int  # global rank; UNKNOWN for a receive from any source
    tag: int = 0


@dataclass(frozen=True, slots=True)
class Wait:
    """The call into torch.distributed that a rank's training thread is inside."""

    kind: WaitKind
    group: Group | None = None
    transfers: tuple[Transfer, ...] = ()
    root: int = UNKNOWN
    reduce_op: str = ""
    timeout_s: float = 0.0
    observed: bool = False  # the hook saw the call itself; otherwise the wait is a guess, and proves nothing
    parent: Group | None = None  # the group that is being split, all of whose members must take part


@dataclass(frozen=True, slots=True)
class Thread:
    """The stack of a thread other than the training thread, or of a DataLoader worker."""

    name: str
    frames: Stack
    communicates: bool = False  # not the training thread, yet its code may issue collectives
    blocker: Blocker | None = None  # of a DataLoader worker


@dataclass(frozen=True, slots=True)
class FirstError:
    """The exception at the start of a chain: the later ones were raised while it was being handled."""

    type: str
    message: str
    frames: Stack = ()


@dataclass(frozen=True, slots=True)
class Failure:
    """An exception that ended the training code, or that it is handling now."""

    type: str
    message: str
    frames: Stack = ()
    uncaught: bool = True
    from_peer: bool = False  # it is the backend's error for another rank that is gone or late
    first: FirstError | None = None
    is_fatal: bool = False  # it is being handled by code that will raise it again or exit, such as a finally block
    thread: str = ""  # the name of the other thread that it ended
    is_awaited: bool = False  # that thread used the queue, event or lock that the training thread is waiting for
    age_s: float = 0.0  # of an earlier exception


@dataclass(frozen=True, slots=True)
class Exit:
    """How a process ended. The code and the signal are both UNKNOWN where the kernel did not say."""

    code: int = UNKNOWN
    signal: int = UNKNOWN
    age_s: float = 0.0


@dataclass(frozen=True, slots=True)
class FailedChild:
    """A worker process of a rank that was killed, or that ended with an error."""

    name: str
    exit: Exit | None = None


@dataclass(frozen=True, slots=True)
class LoaderPass:
    """One pass over a DataLoader, usually an epoch. `site` and `number` identify the same pass on every rank."""

    site: str
    number: int
    batches: int
    exhausted: bool = False
    age_s: float = 0.0  # since its last batch or its end
    length: int = UNKNOWN  # batches that it will give, for a training pass where that is safe to ask
    skipped: int = 0  # samples that the user's code said it dropped


@dataclass(frozen=True, slots=True)
class Source:
    """The text of one of the job's source files."""

    file: str
    content: str


@dataclass(frozen=True, slots=True)
class RankEvidence:
    """Everything that is known about one rank."""

    rank: int
    host: str = ""
    presence: Presence = Presence.WATCHED
    phase: Phase = Phase.RUNNING
    generation: int = 0  # how many times it has called init_process_group
    groups: tuple[GroupState, ...] = ()
    groups_created: int = 0  # torch's counter, which names the next group
    entries: tuple[Entry, ...] = ()  # in the order in which they were called
    current: bool = True  # groups and entries are up to date: they show every call and all unfinished work
    wait: Wait | None = None
    stack: Stack = ()  # of the training thread; for a rank that has left, where it left
    threads: tuple[Thread, ...] = ()  # the others, and DataLoader workers
    failure: Failure | None = None
    exit: Exit | None = None
    told_to_end: bool = False  # it got a signal that asks a job to end, such as SIGTERM
    loaders: tuple[LoaderPass, ...] = ()
    still_s: float = 0.0  # how long its counts of operations have not moved
    idle_s: float = 0.0  # since its last sign of work
    cpu_s: float = 0.0  # used by the threads that move the backend's data
    loop_counters: tuple[LoopCounter, ...] = ()
    gil_held: bool = False  # native code holds the GIL, so no Python code can run
    stopped: bool = False  # by SIGSTOP or a debugger
    hardware: Hardware | None = None
    gaps: tuple[str, ...] = ()  # what could not be collected, and why
    created_from: Stack = ()  # its latest call of new_group
    at_device_sync: bool = False  # its line looks like one that waits for the GPU, such as .item()
    driver_hung: bool = False  # its hook called the GPU's driver, and the call has not returned
    watchdog_silent: bool = False  # the backend's thread that asks the driver about unfinished work has stopped running
    blocker: Blocker | None = None  # what its training thread waits for outside torch.distributed
    held_locks: tuple[str, ...] = ()  # the paths of its file locks
    usual_s: float = 0.0  # the job's longest earlier wait at the place where this rank is
    earlier_failures: tuple[Failure, ...] = ()  # exceptions that it caught, or that ended its other threads
    failed_child: FailedChild | None = None
    oom_kills: int = 0  # processes of its cgroup that were killed for lack of memory since it started
    knows_oom_kills: bool = False
    launched_world_size: int = 0  # what its launcher said, where init_process_group was given another size
    computing: bool = False  # it, or a worker that it waits for, has just been busy on the CPU, and not in a pause

    @property
    def own_stack(self) -> Stack:
        """Where it is, or where it raised. After an uncaught exception, `stack` is only where it was last seen."""
        return self.failure.frames if self.failure and self.failure.uncaught and self.failure.frames else self.stack


@dataclass(frozen=True)
class Evidence:
    """Everything that is known about a job. It is the only input of the diagnosis."""

    world_size: int
    ranks: Mapping[int, RankEvidence]
    live: bool = False  # false for saved dumps, where a rank without evidence has simply left no file
    settled: bool = False  # two inspections in a row found every blocked rank in the same place
    sources: Mapping[str, str] = field(default_factory=dict)
    reported: frozenset[Group] = frozenset()  # groups in which a mismatch that did not hang has been reported
    # For saved evidence. False where files may be lost or uncollected, so that a rank without any is only unknown.
    absence_is_evidence: bool = True
    log: JobLog | None = None  # what a dead job printed. A rank that it does not mention is unknown.
    has_dumps: bool = True  # false where a log is all there is
    idle: bool = False  # the job has stopped for long, although no rank waits in a collective
    part_still_s: float = 0.0  # if set, the job moves, and the question is about ranks that have not for this long
    part_settled: bool = False  # as `settled`, but of those ranks only


@dataclass(frozen=True, slots=True)
class SavedEvidence:
    """Evidence in the form in which an incident folder keeps it."""

    world_size: int
    ranks: tuple[RankEvidence, ...]
    settled: bool = False
    sources: tuple[Source, ...] = ()
    reported: tuple[Group, ...] = ()
    idle: bool = False
    part_still_s: float = 0.0
    part_settled: bool = False
