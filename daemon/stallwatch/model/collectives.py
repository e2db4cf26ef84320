"""Process groups and the operations recorded in them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from stallwatch.model.backends import Traits, traits_of
from stallwatch.model.frames import Stack
from stallwatch.model.ranks import Members
from stallwatch.model.vocabulary import BackendError

UNKNOWN = -1
SEND, RECV, COALESCED = "send", "recv", "coalesced"
DEFAULT_GROUP = "default_pg"  # torch's description of the group that init_process_group creates

_SIZED_BY_INPUT = frozenset({"all_reduce", "broadcast", "reduce", "reduce_scatter"})
_DTYPE_ONLY = frozenset({"all_to_all", "sparse_all_reduce"})


@dataclass(frozen=True, slots=True)
class Group:
    """One backend of one process group. Names agree across ranks only together with the members."""

    name: str
    backend: str
    members: Members
    description: str = field(default="", compare=False)
    timeout_s: float = field(default=0.0, compare=False)
    # It may reach processes outside the job. Its members are not known, so it lists only the rank that reports it.
    foreign: bool = field(default=False, compare=False)
    untested_torch: bool = field(default=False, compare=False)

    def __hash__(self) -> int:
        return hash((self.name, self.members.runs[:1]))  # groups are hashed for every rank of a large job

    @property
    def is_default(self) -> bool:
        return self.description == DEFAULT_GROUP

    @property
    def label(self) -> str:
        if self.description in ("", "undefined"):
            return self.name
        return self.description if self.is_default else f"{self.description} ({self.name})"

    @property
    def traits(self) -> Traits:
        return traits_of(self.backend, self.untested_torch)

    @property
    def on_host(self) -> bool:
        """Whether operations run on the CPU, rather than queue on a device stream."""
        return traits_of(self.backend).runs_on_host


def numbered(operation: str, position: int) -> str:
    """An operation as messages write it: 'all_reduce #51', or only its name if it has no position."""
    return f"{operation} #{position:,}" if position else operation


def shared_numbers(groups: Iterable[Group]) -> frozenset[str]:
    """The names of the groups in which one counter numbers the operations of two backends."""
    on_host, sharing = set(), set()
    for group in groups:
        if group.on_host:
            on_host.add(group.name)
        elif group.traits.shares_numbers:
            sharing.add(group.name)
    return frozenset(on_host & sharing)


@dataclass(frozen=True, slots=True)
class TransferCount:
    """How many sends to one peer, or receives from it, a rank has issued under one tag."""

    operation: str
    peer: int  # global rank
    tag: int
    count: int


@dataclass(frozen=True, slots=True)
class Root:
    """The root that a rank gave to one collective. No recorder keeps it."""

    position: int
    operation: str
    rank: int  # global


@dataclass(frozen=True, slots=True)
class GroupState:
    """One rank's standing in one group."""

    group: Group
    issued: int = UNKNOWN  # position of the last collective that this rank issued
    connecting: bool = False  # its first operation is still building the communicator
    error: BackendError = BackendError.NONE
    transfers: tuple[TransferCount, ...] = ()  # as the hook saw them
    all_transfers_seen: bool = False  # the backend has counted no send or recv beyond those
    roots: tuple[Root, ...] = ()  # of its latest collectives that have one


@dataclass(frozen=True, slots=True)
class Shape:
    dimensions: tuple[int, ...]


class Signature(NamedTuple):
    """What must agree among the members at one position."""

    operation: str
    elements: int = UNKNOWN
    dtype: str = ""


@dataclass(frozen=True, slots=True)
class Call:
    operation: str  # the same word on every backend
    inputs: tuple[Shape, ...] = ()
    outputs: tuple[Shape, ...] = ()
    dtype: str = ""
    peer: int = UNKNOWN  # global rank, for send and recv

    @property
    def is_transfer(self) -> bool:
        return self.operation in (SEND, RECV)

    def signature(self, on_host: bool) -> Signature:
        """Element counts and dtypes, by the rules of the operation. Shapes may differ legally."""
        if self.operation in _SIZED_BY_INPUT or (on_host and self.operation == "gather"):
            shapes = self.inputs
        elif self.operation == "all_gather" or (on_host and self.operation == "scatter"):
            shapes = self.outputs
        elif self.operation in _DTYPE_ONLY:
            return Signature(self.operation, dtype=self.dtype)
        else:
            return Signature(self.operation)
        return Signature(self.operation, sum(prod(shape.dimensions) for shape in shapes), self.dtype)

    @property
    def arguments(self) -> str:
        """Such as 'float32[4, 8]'."""
        shapes = self.outputs if self.operation == "scatter" else self.inputs or self.outputs
        if not shapes or self.operation == "barrier":
            return ""
        more = f" +{len(shapes) - 1} more" if len(shapes) > 1 else ""
        return f"{self.dtype}{list(shapes[0].dimensions)}{more}"


class Entry(NamedTuple):
    """One Flight Recorder entry. A tuple, because a large job has millions."""

    group: int  # index into the rank's groups
    position: int  # collective sequence number; for send and recv, the number of their batch; 0 if not comparable
    call: Call
    done: bool
    created_ns: int = 0  # on the rank's own clock
    frames: Stack = ()
    started: bool = False  # its kernel is known to be running, which only TORCH_NCCL_ENABLE_TIMING=1 shows
