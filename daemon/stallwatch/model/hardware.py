"""What a node's agent knows about a rank's GPU and network links."""

from dataclasses import dataclass

from stallwatch.model.vocabulary import Reason


@dataclass(frozen=True, slots=True)
class Fault:
    """A recent or lasting hardware problem that can stop a job."""

    reason: Reason  # GPU_FAULT or NETWORK
    what: str  # completes 'its GPU ...' or 'its node ...', such as 'fell off the bus, Xid 79'
    action: str  # such as 'reboot the node'
    age_s: float = 0.0
    node_wide: bool = False  # shared by every rank of the node, as an InfiniBand port is
    ends_with_process: bool = False  # a restart of the job is enough, so it does not count against the node


@dataclass(frozen=True, slots=True)
class Series:
    """Recent readings of one quantity, oldest first."""

    name: str
    unit: str
    ages_s: tuple[float, ...]
    values: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Hardware:
    """The state of one rank's GPU, and the faults of that GPU and its node."""

    gpu_uuid: str = ""
    gpu_index: int = -1
    faults: tuple[Fault, ...] = ()
    slowdown: str = ""  # why it is throttled, if it is
    history: tuple[Series, ...] = ()
    busy: bool = False  # it is reading or writing its memory, which a kernel that only waits for a peer hardly does
