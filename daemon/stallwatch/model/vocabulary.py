"""The words for what happened, why, and what state a rank is in."""

from enum import Enum
from signal import SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2

ENDING_SIGNALS = frozenset({SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2})  # how a job is told to end


class Word(str, Enum):
    """The base of the enums below, whose values are public: they appear in JSON, metrics and the proto.

    An enum that is sent between processes has a member UNKNOWN, which stands for any value that a later release adds.
    """

    def __str__(self) -> str:
        return str(self.value)


class Cause(Word):
    """What went wrong in an incident."""

    MISMATCH = "mismatch"  # ranks made different calls at the same position
    DEADLOCK = "deadlock"  # ranks are waiting for each other
    EXITED = "exited"  # a rank ended while others needed it
    STALLED = "stalled"  # a rank is alive, but does not make the call that others are waiting in
    STUCK = "stuck"  # every rank has made the call, and it does not finish
    LOST = "lost"  # a node has stopped reporting, and other ranks are waiting for its ranks


class Reason(Word):
    """Why the culprit did what it did, where the evidence shows it."""

    UNKNOWN = "unknown"
    BRANCH = "branch"
    DATA_IMBALANCE = "data_imbalance"
    DATALOADER = "dataloader"
    EXCEPTION = "exception"
    COMPILE = "compile"
    GIL_HELD = "gil_held"
    SIGNAL = "signal"
    GPU_FAULT = "gpu_fault"
    NETWORK = "network"
    IO = "io"
    LOCK = "lock"
    CHILD = "child"
    STORE = "store"
    DEBUGGER = "debugger"


class Confidence(Word):
    """How sure a verdict on saved files is of whom it blames."""

    PROVEN = "proven"
    LIKELY = "likely"
    UNKNOWN = "unknown"  # it blames nobody


class WarningKind(Word):
    """What a warning is about. A warning is not an incident, and never ends a job."""

    UNKNOWN = "unknown"
    NEAR_TIMEOUT = "near_timeout"
    NO_PROGRESS = "no_progress"
    BUSY = "busy"
    STRAGGLER = "straggler"
    UNEVEN_DATA = "uneven_data"
    PROBE_FAILED = "probe_failed"
    NON_FINITE = "non_finite"
    DATA_CONTRACT = "data_contract"
    GPU = "gpu"
    SLOW = "slow"
    DIVERGED = "diverged"


class Phase(Word):
    """How far a rank has come in its life."""

    UNKNOWN = "unknown"
    RUNNING = "running"
    STARTING = "starting"  # before init_process_group has returned
    LEFT = "left"  # after destroy_process_group
    EXITING = "exiting"  # the interpreter is shutting down

    @property
    def is_active(self) -> bool:
        """Whether the rank has not yet begun to shut down."""
        return self not in (Phase.LEFT, Phase.EXITING)


class Presence(Word):
    """Whether stallwatch can see a rank."""

    UNKNOWN = "unknown"
    WATCHED = "watched"
    LOST = "lost"  # its node has stopped reporting
    UNWATCHED = "unwatched"  # it has no agent; that alone does not make it a culprit


class WaitKind(Word):
    """The kind of torch call that a rank's training thread is inside."""

    UNKNOWN = "unknown"
    WORK = "work"  # waiting for work that it started earlier; the stack does not say which
    INIT = "init"
    NEW_GROUP = "new_group"  # or split_group
    DESTROY = "destroy"  # on a GPU, destroy_process_group waits for the other members
    COLLECTIVE = "collective"
    MONITORED_BARRIER = "monitored_barrier"
    TRANSFER = "transfer"  # send, recv or a batch of them

    @property
    def creates_group(self) -> bool:
        """No counter shows that a rank has reached such a call."""
        return self in (WaitKind.INIT, WaitKind.NEW_GROUP)


class Awaits(Word):
    """Whose work a waiting training thread depends on."""

    UNKNOWN = "unknown"
    NOBODY = "nobody"
    LOADER = "loader"
    CHILDREN = "children"


class TimeUse(Word):
    """What a rank's time goes to."""

    UNKNOWN = "unknown"
    CODE = "code"  # a line of the host's code
    LOADER = "loader"
    GC = "garbage_collection"
    CHECKPOINT = "checkpoint"
    THROTTLING = "cpu_throttling"  # by a cgroup's quota
    CPU_WAIT = "cpu_wait"  # other threads and processes have the CPUs
    GPU = "gpu"  # waiting for the GPU, or launching its work
    COMMUNICATION = "communication"  # which includes waiting for other ranks


class ReplicaChecks(Word):
    """Whether a job's replicas are compared."""

    OFF = "off"
    ON = "on"
    GPU = "gpu"  # also by the weights that lie on a GPU


class OnIncident(Word):
    """What to do with a job that has an incident."""

    REPORT = "report"
    ABORT = "abort"
    RECOVER = "recover"


class BackendError(Word):
    """What a backend's get_error() says of a group."""

    UNKNOWN = "unknown"
    NONE = ""
    TIMEOUT = "timeout"
    NETWORK = "network"  # NCCL reported an error to this rank
    PEER = "peer"  # another rank has announced its own error
