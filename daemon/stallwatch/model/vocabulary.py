"""The words for what happened, why, and what state a rank is in."""

from enum import Enum
from signal import SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2

ENDING_SIGNALS = frozenset({SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2})  # how a job is told to end


class Word(str, Enum):
    """A kind of word that crosses the wire has a member UNKNOWN, which stands for any word of a later release."""

    def __str__(self) -> str:
        return str(self.value)


class Cause(Word):
    MISMATCH = "mismatch"
    DEADLOCK = "deadlock"
    EXITED = "exited"
    STALLED = "stalled"
    STUCK = "stuck"
    LOST = "lost"


class Reason(Word):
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


class WarningKind(Word):
    UNKNOWN = "unknown"
    NEAR_TIMEOUT = "near_timeout"
    NO_PROGRESS = "no_progress"
    STRAGGLER = "straggler"
    UNEVEN_DATA = "uneven_data"
    PROBE_FAILED = "probe_failed"
    NON_FINITE = "non_finite"
    DATA_CONTRACT = "data_contract"
    GPU = "gpu"


class Phase(Word):
    UNKNOWN = "unknown"
    RUNNING = "running"
    STARTING = "starting"  # before init_process_group has returned
    LEFT = "left"  # after destroy_process_group
    EXITING = "exiting"  # the interpreter is shutting down

    @property
    def is_active(self) -> bool:
        """The rank has not begun to leave."""
        return self not in (Phase.LEFT, Phase.EXITING)


class Presence(Word):
    UNKNOWN = "unknown"
    WATCHED = "watched"
    LOST = "lost"  # its node has gone silent
    UNWATCHED = "unwatched"  # it has no agent, which is no sign of guilt


class WaitKind(Word):
    """The torch call in which a rank's training thread sits."""

    UNKNOWN = "unknown"
    WORK = "work"  # waiting for work issued earlier; the stack does not say which
    INIT = "init"
    NEW_GROUP = "new_group"  # or split_group
    DESTROY = "destroy"  # on a device, destroy_process_group waits for the other members
    COLLECTIVE = "collective"
    MONITORED_BARRIER = "monitored_barrier"
    TRANSFER = "transfer"  # send, recv or a batch of them


class Awaits(Word):
    """Whose work a waiting training thread depends on."""

    UNKNOWN = "unknown"
    NOBODY = "nobody"
    LOADER = "loader"
    CHILDREN = "children"


class OnIncident(Word):
    REPORT = "report"
    ABORT = "abort"


class BackendError(Word):
    """What a backend's get_error() says of a group."""

    UNKNOWN = "unknown"
    NONE = ""
    TIMEOUT = "timeout"
    NETWORK = "network"  # NCCL reported an error to this rank
    PEER = "peer"  # another rank has announced its own error
