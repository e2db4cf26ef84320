"""What an agent and the coordinator tell each other. Times are ages, so clocks need not agree."""

from dataclasses import dataclass, field

from stallwatch.model.collectives import Group
from stallwatch.model.evidence import LoaderPass, RankEvidence, Source, Thread
from stallwatch.model.fitness import Fitness
from stallwatch.model.folding import FoldedEvidence, FoldedStatuses
from stallwatch.model.frames import Frame, Stack
from stallwatch.model.heartbeat import SequenceCounter
from stallwatch.model.incident import JobWarning
from stallwatch.model.owner import Owner
from stallwatch.model.queries import Query, QueryReply
from stallwatch.model.ras import RasStatus
from stallwatch.model.replicas import RankChecks, ReadCalls, TraceWeights, WeightTrace
from stallwatch.model.steps import RankProfile, StepTotals, TakeProfile
from stallwatch.model.vocabulary import Phase

STILL_AFTER_S = 0.4  # a shorter pause is never looked into


@dataclass(frozen=True, slots=True)
class ObjectReference:
    """An object in the same Kubernetes namespace."""

    api_version: str
    kind: str
    name: str
    uid: str


@dataclass(frozen=True, slots=True)
class Workload:
    """Where a rank runs in Kubernetes, as the agent has verified it."""

    namespace: str
    pod: str
    pod_uid: str = ""
    owner: str = ""  # such as 'Job/train'
    owner_reference: ObjectReference | None = field(default=None, compare=False)  # if the owner's UID is known
    team: str = ""  # from the pod's label


@dataclass(frozen=True, slots=True)
class RankIdentity:
    """Which rank of which job a process is, and the job's own settings. The agent has checked it."""

    job_id: str
    job: str
    rank: int
    world_size: int
    pid: int = 0
    workload: Workload | None = None
    namespace: str = ""
    confirmed: bool = True
    age_s: float = 0.0  # of the process
    stall_after: float = 0.0
    on_incident: str = ""
    nccl_ras: bool = False  # the job allows its NCCL to be asked after a verdict
    series: str = ""  # stays the same when the job is restarted, requeued or given new pods
    slurm_job: str = ""  # as the kernel told the agent
    restarts_left: int = 0  # how often its launcher would start it again
    owner_uid: int | None = None  # as the kernel told the agent
    owner: Owner | None = None
    hard_limit: float = 0.0


@dataclass(frozen=True, slots=True)
class WaitShare:
    """Running totals over a rank's heartbeats, from which stragglers are found."""

    beats: int = 0
    blocked: int = 0  # beats that found it waiting for its peers
    # A line on which it was working. Over many reports, each line appears in proportion to the time spent there.
    place: Frame | None = None
    slowdown: str = ""  # why its GPU is throttled; empty if it is not


@dataclass(frozen=True, slots=True)
class RankStatus:
    """The state of one rank, as an agent reports it about once a second."""

    process: str  # unique to one process on one boot
    identity: RankIdentity | None = None  # sent when new
    groups_changed: bool = False
    groups: tuple[Group, ...] = ()
    counters: tuple[SequenceCounter, ...] = ()
    phase: Phase = Phase.RUNNING
    generation: int = 0
    progress: int = 0  # changes when it issues anything
    still_s: float = 0.0
    idle_s: float = 0.0
    waiting: bool = False
    waited_s: float = 0.0  # of the wait that is closest to its timeout
    timeout_s: float = 0.0
    silent: bool = False  # its hook has stopped reporting
    stopped: bool = False
    recovers_itself: bool = False  # it uses a library that gets over the loss of a rank
    paused: str = ""
    told_to_end: bool = False
    failed: bool = False
    ended: bool = False
    withdrawn: bool = False  # the process turned out not to be this rank
    pace: WaitShare | None = None
    loader: LoaderPass | None = None  # the latest pass whose length is known
    ended_s: float = 0.0  # since it ended
    totals: StepTotals | None = None
    place: Frame | None = None  # the user's line that it is on
    place_is_old: bool = False  # it was last seen there, and may have moved on

    @property
    def collectives(self) -> int:
        """The sum of its sequence numbers, of those that are known."""
        return sum(max(counter.issued, 0) for counter in self.counters)


@dataclass(frozen=True, slots=True)
class NodeState:
    """What an agent says about its node as a whole."""

    fitness: Fitness = field(default_factory=Fitness)
    slurm_actions: tuple[str, ...] = ()  # those that it is able and allowed to take


@dataclass(frozen=True, slots=True)
class NodeReport:
    """One report from an agent: its ranks, and any new warnings."""

    ranks: tuple[RankStatus, ...] = ()
    warnings: tuple[JobWarning, ...] = ()
    leaving: bool = False  # the agent is shutting down in good order
    state: NodeState | None = None  # sent when new
    weight_checks: tuple[RankChecks, ...] = ()
    folded: tuple[FoldedStatuses, ...] = ()  # ranks that are not in `ranks`


@dataclass(frozen=True, slots=True)
class CollectEvidence:
    """A command to inspect some processes and send their evidence."""

    processes: tuple[str, ...]
    max_entries: int = 2000
    detail: bool = False  # with frames, source and GPU history
    force: bool = False
    focus_group: str = ""  # with focus_position: entries from there on, rather than the latest
    focus_position: int = 0


@dataclass(frozen=True, slots=True)
class Sample:
    """A command to summarise the collectives of some processes, to find mismatches that do not hang."""

    processes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Digest:
    """Checksums of blocks of one group's collectives. Where the node's ranks differ, a block has several."""

    group: Group
    last_positions: tuple[int, ...]
    checksums: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class SaveDumps:
    """A command to take Flight Recorder dumps and keep them on the node."""

    name: str  # the id of the incident or of the snapshot
    processes: tuple[str, ...]  # if empty, only send dumps that were saved under this name before
    send: tuple[int, ...] = ()  # the ranks whose dumps the coordinator wants; the rest stay on the node
    force: bool = False


@dataclass(frozen=True, slots=True)
class Dump:
    """One rank's Flight Recorder dump, or the reason why there is none."""

    rank: int
    data: bytes = b""
    problem: str = ""  # why there is none


@dataclass(frozen=True, slots=True)
class Abort:
    """A command to end some processes: SIGTERM first, and then SIGKILL."""

    processes: tuple[str, ...]
    action: str = ""  # under `recover`: stop, retry or replace_node
    grace_s: float = 0.0  # between the two signals; 0 leaves it to the agent


@dataclass(frozen=True, slots=True)
class SlurmRequest:
    """A command to act on the Slurm job that some processes are in. The agent finds out which that is."""

    processes: tuple[str, ...]
    action: str  # slurm_note, slurm_requeue or slurm_drain
    note: str = ""
    nodes: tuple[str, ...] = ()  # to leave out


@dataclass(frozen=True, slots=True)
class Notice:
    """A command to write a message into a job's log."""

    processes: tuple[str, ...]  # ranks of the job on this node, in the order in which to try them
    text: str
    key: str = ""  # a message that is sent again has the same, and is not printed again


@dataclass(frozen=True, slots=True)
class ShortVerdict:
    """A command to keep a job's verdict, so that it can be repeated at the end of the job's log."""

    processes: tuple[str, ...]  # ranks of the job on this node
    text: str = ""  # empty once the incident is resolved
    blamed: tuple[str, ...] = ()  # processes that the verdict names


@dataclass(frozen=True, slots=True)
class ReadStacks:
    """A command to read the stacks of some processes, and not their Flight Recorders."""

    processes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class RankStack:
    """Where one rank is now."""

    rank: int
    frames: Stack = ()  # of the training thread
    threads: tuple[Thread, ...] = ()  # the other threads that run the user's code
    note: str = ""  # why its hook did not answer, or why there are no frames


@dataclass(frozen=True, slots=True)
class Command:
    """A request from the coordinator to an agent. Exactly one part is set besides the id."""

    id: int = 0
    look: CollectEvidence | None = None
    sample: Sample | None = None
    save_dumps: SaveDumps | None = None
    abort: Abort | None = None
    slurm: SlurmRequest | None = None
    find_dumps: str = ""  # which ranks have dumps on the node under this name
    resend: bool = False  # send every rank's identity again, because the coordinator had no room for some
    notice: Notice | None = None
    short_verdict: ShortVerdict | None = None
    profile: TakeProfile | None = None
    trace_weights: TraceWeights | None = None
    read_calls: ReadCalls | None = None
    read_stacks: ReadStacks | None = None
    ask_ras: str = ""  # the process that should ask NCCL's RAS


@dataclass(frozen=True, slots=True)
class Answer:
    """An agent's answer to the command with the same id. Only the parts that were asked for are set."""

    id: int = 0
    statuses: tuple[RankStatus, ...] = ()
    evidence: tuple[RankEvidence, ...] = ()
    sources: tuple[Source, ...] = ()
    digests: tuple[Digest, ...] = ()
    dumps: tuple[Dump, ...] = ()
    kept_dumps: tuple[int, ...] = ()
    succeeded: bool = False  # after a request for Slurm, with `detail`
    detail: str = ""
    reading_s: float = 0.0  # the longest that a sample held a rank's GIL
    not_permitted: tuple[int, ...] = ()  # after an abort: the ranks that the agent may not signal
    printed: bool = False  # after a notice: whether it has reached the job's log
    profiles: tuple[RankProfile, ...] = ()
    weight_traces: tuple[WeightTrace, ...] = ()
    stacks: tuple[RankStack, ...] = ()
    ras: RasStatus | None = None
    folded_statuses: tuple[FoldedStatuses, ...] = ()
    folded_evidence: tuple[FoldedEvidence, ...] = ()


@dataclass(frozen=True, slots=True)
class FromAgent:
    """A message from an agent to the coordinator. The first on a stream names the node."""

    node: str = ""
    report: NodeReport | None = None
    answer: Answer | None = None
    wants_to_leave: bool = False
    protocol: int = 0  # in the first message
    query: Query | None = None


@dataclass(frozen=True, slots=True)
class ToAgent:
    """A message from the coordinator to an agent. The first on a stream accepts the agent."""

    command: Command | None = None
    report_gap_s: float = 0.0  # the least time between two reports, which grows with the cluster
    may_leave: bool = False  # nothing more is needed about the ranks that have ended
    protocol: int = 0  # in the first message
    reply: QueryReply | None = None
    answers_queries: bool = False  # in the first message
    reads_folds: bool = False  # in the first message
