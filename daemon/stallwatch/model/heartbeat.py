"""What a rank's hook tells the agent on its node."""

from dataclasses import dataclass

from stallwatch.model.blockers import Activity, Blocker
from stallwatch.model.collectives import Group, Root, TransferCount
from stallwatch.model.evidence import FailedChild, Failure, LoaderPass, LoopCounter, Source, Thread, Wait
from stallwatch.model.frames import Frame, Stack
from stallwatch.model.owner import Owner
from stallwatch.model.ras import RasStatus
from stallwatch.model.replicas import TraceWeights, WeightCheck, WeightTrace
from stallwatch.model.steps import RankProfile, StepTotals, TakeProfile
from stallwatch.model.vocabulary import Awaits, BackendError, Phase

HEARTBEAT_S = 0.5  # between the heartbeats of a rank that has stopped, or that has just started
LONGEST_GAP_S = 4.0  # between those of a rank that moves, on average
MAX_PROBLEMS = 8


def regular_gap_s(age_s: float) -> float:
    """The average time between regular heartbeats. It is short at first, while the job's pace is learned."""
    return min(max(age_s / 6, HEARTBEAT_S), LONGEST_GAP_S)


@dataclass(frozen=True, slots=True)
class Hello:
    """A process's claim to be a rank. None of it is verified."""

    pid: int  # as the process sees it
    rank: int
    world_size: int
    job: str
    master_host: str = ""
    rendezvous: str = ""  # the rest of what the ranks of one job have in common
    namespace: str = ""
    confirmed: bool = False  # by torch, not only by the environment
    server_fd: int = -1  # a descriptor of the rank that leads to torch's _WorkerServer
    stall_after: float = 0.0  # the job's own settings, where it has any
    on_incident: str = ""
    protocol: int = 0
    error_file: str = ""  # where its launcher looks for the cause of its failure
    job_is_script_name: bool = False  # nobody has named the job
    nccl_ras: bool = False  # the job allows its NCCL to be asked after a verdict
    restarts_left: int = 0  # how often its launcher would start it again
    owner: Owner | None = None  # from its variables
    hard_limit: float = 0.0  # the job's own setting


@dataclass(frozen=True, slots=True)
class SequenceCounter:
    """What a rank knows of one group without reading the recorder's entries."""

    issued: int  # the backend's sequence number
    mixed: bool = False  # it counts send and recv too, so ranks cannot be compared by it
    connecting: bool = False
    transfers: int = 0  # sends and receives that the hook has seen
    unsure: bool = False  # work may be outstanding even while the status shows none
    untracked: bool = False  # the backend does not note when work finishes, as with blocking waits
    error: BackendError = BackendError.NONE


@dataclass(frozen=True, slots=True)
class RecorderStatus:
    """The recorder's status for one group, under an id that is local to the process.

    Each number is that of the last operation seen, so they can be equal while an earlier one is unfinished.
    """

    backend: str
    id: int
    enqueued: int
    completed: int

    @property
    def outstanding(self) -> bool:
        return self.enqueued != self.completed


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """The state of a rank, which its hook sends regularly, and when it changes. See hook/cadence.py."""

    phase: Phase = Phase.STARTING
    generation: int = 0
    groups_changed: bool = False
    groups: tuple[Group, ...] = ()  # on the wire only when changed
    counters: tuple[SequenceCounter, ...] = ()  # one for each group
    lanes: tuple[RecorderStatus, ...] = ()  # the Flight Recorder's status of each group
    groups_created: int = 0
    former_lanes: tuple[RecorderStatus, ...] = ()  # each backend's last before the latest init_process_group
    wait: Wait | None = None
    place: Frame | None = None  # the user's line that the training thread is on
    stack_moves: int = 0  # rises when the training thread has moved
    helper_work: int = 0  # rises when threads that it waits for have worked
    awaits: Awaits = Awaits.NOBODY
    paused: str = ""  # the label of the stallwatch.pause block that it is in
    recovers_itself: bool = False  # it uses a library that gets over the loss of a rank
    told_to_end: bool = False
    failure: Failure | None = None
    gpu: str = ""  # a UUID, or an NVML index
    loader: LoaderPass | None = None  # the latest pass whose length is known
    at_device_sync: bool = False  # its line looks like one that waits for the GPU, such as .item()
    problems: tuple[str, ...] = ()  # what has failed inside the hook, or cannot work with this torch
    blind: bool = False  # it cannot see what the rank issues, so nothing may be concluded from its silence
    totals: StepTotals | None = None
    activity: Activity | None = None  # set while it calls no collectives
    last_call_fd: int = 0  # a descriptor of the rank that leads to its latest call on gloo
    still_s: float = 0.0  # for how long it has not moved; 0 unless that is unusually long
    next_in_s: float = 0.0  # the most time until the next heartbeat. An older hook gives 0, and sends two a second.
    is_extra: bool = False  # it was sent because of what the rank did, so it is no fair sample of the rank's time


@dataclass(frozen=True, slots=True)
class Calls:
    """What the hook saw of the calls in one group."""

    group: Group
    transfers: tuple[TransferCount, ...] = ()
    roots: tuple[Root, ...] = ()  # their positions are values of the backend's counter


@dataclass(frozen=True, slots=True)
class InspectRank:
    """The agent's request for a rank's stacks, and optionally for its dumps and source files."""

    id: int = 0
    entries: bool = False
    frames: bool = False
    force: bool = False  # read even where that is a risk to a moving job
    source_files: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class RawDump:
    """One backend's Flight Recorder dump, as torch wrote it."""

    backend: str
    data: bytes


@dataclass(frozen=True, slots=True)
class Inspection:
    """A hook's answer to InspectRank: stacks, and dumps if asked for. It is also sent unasked, as an exit report."""

    id: int  # 0 for an exit report
    heartbeat: Heartbeat
    stack: Stack = ()
    threads: tuple[Thread, ...] = ()
    handling: Failure | None = None
    loaders: tuple[LoaderPass, ...] = ()
    dumps: tuple[RawDump, ...] = ()
    has_frames: bool = False
    loop_counters: tuple[LoopCounter, ...] = ()
    gaps: tuple[str, ...] = ()
    sources: tuple[Source, ...] = ()
    created_from: Stack = ()  # its latest call of new_group
    calls: tuple[Calls, ...] = ()
    reading_s: float = 0.0  # how long the dumps held the GIL
    blocker: Blocker | None = None
    earlier_failures: tuple[Failure, ...] = ()
    failed_child: FailedChild | None = None
    launched_world_size: int = 0

    @property
    def is_exit_report(self) -> bool:
        return not self.id


@dataclass(frozen=True, slots=True)
class ExtensionMessage:
    """A message between a part of the hook and an extension of the agent."""

    topic: str
    payload: bytes


@dataclass(frozen=True, slots=True)
class FromHook:
    """A message from a hook to its agent. The first on a stream is a hello, and no other is."""

    hello: Hello | None = None
    heartbeat: Heartbeat | None = None
    inspection: Inspection | None = None
    notes: tuple[ExtensionMessage, ...] = ()
    printed: int = 0  # the id of a `Say` whose text is now in the log
    ras: RasStatus | None = None
    weight_checks: tuple[WeightCheck, ...] = ()
    profile: RankProfile | None = None
    weight_trace: WeightTrace | None = None


@dataclass(frozen=True, slots=True)
class Say:
    """A request to write text to the rank's standard error."""

    id: int
    text: str
    by_time: float  # Unix time. After it the agent tries another way, so a hook that was frozen must stay silent.


@dataclass(frozen=True, slots=True)
class ToHook:
    """A message from an agent to a hook. The first on a stream gives the agent's version."""

    inspect: InspectRank | None = None
    note: ExtensionMessage | None = None
    heard_last_words: bool = False  # acknowledges an exit report; the proto fixes the name
    protocol: int = 0
    say: Say | None = None
    ask_ras: bool = False
    profile: TakeProfile | None = None
    trace_weights: TraceWeights | None = None
    allows_long_gaps: bool = False  # the agent reads a heartbeat's `next_in_s`
