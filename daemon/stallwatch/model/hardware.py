"""What a node knows about the GPU and links under a rank."""

from dataclasses import dataclass

from stallwatch.model.vocabulary import Reason


@dataclass(frozen=True, slots=True)
class Fault:
    """Something that can stop a job, recent or still standing."""

    reason: Reason  # GPU_FAULT or NETWORK
    what: str  # completes 'its GPU ...' or 'its node ...', such as 'fell off the bus, Xid 79'
    action: str  # such as 'reboot the node'
    age_s: float = 0.0
    node_wide: bool = False  # shared by every rank of the node, as an InfiniBand port is


@dataclass(frozen=True, slots=True)
class Series:
    """Recent readings of one quantity, oldest first."""

    name: str
    unit: str
    ages_s: tuple[float, ...]
    values: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Hardware:
    gpu_uuid: str = ""
    gpu_index: int = -1
    faults: tuple[Fault, ...] = ()
    slowdown: str = ""  # why its clocks are held down, if they are
    history: tuple[Series, ...] = ()
    busy: bool = False  # its memory is in use as by real work; a kernel that waits for a peer hardly touches it
