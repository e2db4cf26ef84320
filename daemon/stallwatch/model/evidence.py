"""Everything that the diagnosis may know about a job at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stallwatch.model.collectives import UNKNOWN, Entry, Group, GroupState
from stallwatch.model.frames import Stack
from stallwatch.model.hardware import Hardware
from stallwatch.model.vocabulary import Phase, Presence, WaitKind


@dataclass(frozen=True, slots=True)
class Transfer:
    operation: str  # send or recv
    peer: int  # global rank; UNKNOWN for a receive from any source
    tag: int = 0


@dataclass(frozen=True, slots=True)
class Wait:
    """The torch call in which the training thread sits, read from its frames."""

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
    name: str
    frames: Stack
    communicates: bool = False  # not the training thread, yet its code may issue collectives


@dataclass(frozen=True, slots=True)
class Failure:
    """An exception that ended the training code, or that it is handling now."""

    type: str
    message: str
    frames: Stack = ()
    uncaught: bool = True
    from_peer: bool = False  # the backend's word that a peer is gone or late


@dataclass(frozen=True, slots=True)
class Exit:
    """How a process ended. The code and the signal are both UNKNOWN where the kernel did not say."""

    code: int = UNKNOWN
    signal: int = UNKNOWN
    age_s: float = 0.0


@dataclass(frozen=True, slots=True)
class LoaderPass:
    """One pass over a DataLoader. Site and number name the same pass on every rank."""

    site: str
    number: int
    batches: int
    exhausted: bool = False
    age_s: float = 0.0  # since its last batch or its end
    length: int = UNKNOWN  # batches that it will give, for a training pass where that is safe to ask
    skipped: int = 0  # samples that the user's code said it dropped


@dataclass(frozen=True, slots=True)
class Source:
    file: str
    content: str


@dataclass(frozen=True, slots=True)
class RankEvidence:
    rank: int
    host: str = ""
    presence: Presence = Presence.WATCHED
    phase: Phase = Phase.RUNNING
    generation: int = 0  # how many times it has called init_process_group
    groups: tuple[GroupState, ...] = ()
    groups_created: int = 0  # torch's counter, which names the next group
    entries: tuple[Entry, ...] = ()  # in the order of issue
    current: bool = True  # whether groups and entries show all that it has issued and has outstanding
    wait: Wait | None = None
    stack: Stack = ()  # of the training thread; for a rank that has left, where it left
    threads: tuple[Thread, ...] = ()  # the others, and DataLoader workers
    failure: Failure | None = None
    exit: Exit | None = None
    told_to_end: bool = False
    loaders: tuple[LoaderPass, ...] = ()
    still_s: float = 0.0  # since its counters last moved
    idle_s: float = 0.0  # since its last sign of work
    cpu_s: float = 0.0  # used by the threads that move the backend's data
    gil_held: bool = False
    stopped: bool = False  # by SIGSTOP or a debugger
    hardware: Hardware | None = None
    gaps: tuple[str, ...] = ()  # what could not be collected, and why
    created_from: Stack = ()  # its latest call of new_group
    at_device_sync: bool = False  # its line looks like one that waits for the GPU, such as .item()
    driver_hung: bool = False  # its hook called the GPU's driver, and never came back
    watchdog_silent: bool = False  # the backend's thread that asks the driver about open work has stopped running


@dataclass(frozen=True)
class Evidence:
    world_size: int
    ranks: Mapping[int, RankEvidence]
    live: bool = False  # false for saved dumps, where a rank without evidence has simply left no file
    settled: bool = False  # a second look found every blocked rank exactly where the first did
    sources: Mapping[str, str] = field(default_factory=dict)
    reported: frozenset[Group] = frozenset()  # groups whose finished mismatches are known already


@dataclass(frozen=True, slots=True)
class SavedEvidence:
    """Evidence in the form in which an incident folder keeps it."""

    world_size: int
    ranks: tuple[RankEvidence, ...]
    settled: bool = False
    sources: tuple[Source, ...] = ()
    reported: tuple[Group, ...] = ()
