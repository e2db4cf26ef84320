"""Process groups, and the operations that PyTorch's Flight Recorder has recorded in them.

A collective's position is its number within its group, counted from 1. All members must make the same call at the same
position. Messages write it as `all_reduce #51`.
"""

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
NEEDS_EVERYONE = frozenset({"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"})

_SIZED_BY_INPUT = frozenset({"all_reduce", "broadcast", "reduce", "reduce_scatter"})
_DTYPE_ONLY = frozenset({"all_to_all", "sparse_all_reduce"})


@dataclass(frozen=True, slots=True)
class Group:
    """One backend of one process group. Two groups are the same only if their names and their members are equal."""

    name: str
    backend: str
    members: Members
    description: str = field(default="", compare=False)
    timeout_s: float = field(default=0.0, compare=False)
    # It may reach processes outside the job. Its members are not known, so it lists only the rank that reports it.
    foreign: bool = field(default=False, compare=False)
    untested_torch: bool = field(default=False, compare=False)  # its torch is newer than any that was tested

    def __hash__(self) -> int:
        return hash((self.name, self.members.runs[:1]))  # groups are hashed for every rank of a large job

    @property
    def is_default(self) -> bool:
        return self.description == DEFAULT_GROUP

    @property
    def label(self) -> str:
        """Its name in messages, such as 'default_pg', 'tensor_parallel (3)' or '3'."""
        if self.description in ("", "undefined"):
            return self.name
        return self.description if self.is_default else f"{self.description} ({self.name})"

    @property
    def traits(self) -> Traits:
        return traits_of(self.backend, self.untested_torch)

    @property
    def on_host(self) -> bool:
        """Whether its operations run on the CPU, and are not queued on a GPU."""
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
    """How many sends to one peer, or receives from it, a rank has called with one tag."""

    operation: str
    peer: int  # global rank
    tag: int
    count: int


@dataclass(frozen=True, slots=True)
class Root:
    """The root that a rank named in one collective. The hook notes it, because the Flight Recorder does not."""

    position: int
    operation: str
    rank: int  # global


@dataclass(frozen=True, slots=True)
class GroupState:
    """How far one rank has come in one group."""

    group: Group
    issued: int = UNKNOWN  # position of the last collective that this rank called
    connecting: bool = False  # its first operation is still building the communicator
    error: BackendError = BackendError.NONE
    transfers: tuple[TransferCount, ...] = ()  # as the hook saw them
    all_transfers_seen: bool = False  # the backend has counted no send or recv that is missing from `transfers`
    roots: tuple[Root, ...] = ()  # of its latest collectives that have one


@dataclass(frozen=True, slots=True)
class Shape:
    """The dimensions of one tensor."""

    dimensions: tuple[int, ...]


class Signature(NamedTuple):
    """The part of a call that must be equal on all members of the group."""

    operation: str
    elements: int = UNKNOWN
    dtype: str = ""


@dataclass(frozen=True, slots=True)
class Call:
    """An operation and its arguments."""

    operation: str  # such as 'all_reduce'; the name is the same on every backend
    inputs: tuple[Shape, ...] = ()
    outputs: tuple[Shape, ...] = ()
    dtype: str = ""
    peer: int = UNKNOWN  # global rank, for send and recv

    @property
    def is_transfer(self) -> bool:
        return self.operation in (SEND, RECV)

    def signature(self, on_host: bool) -> Signature:
        """What the other members' calls must match. Shapes may differ, so it has only element counts and dtypes."""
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
        """Its tensors as text, such as 'float32[4, 8]'."""
        shapes = self.outputs if self.operation == "scatter" else self.inputs or self.outputs
        if not shapes or self.operation == "barrier":
            return ""
        more = f" +{len(shapes) - 1} more" if len(shapes) > 1 else ""
        return f"{self.dtype}{list(shapes[0].dimensions)}{more}"


class Entry(NamedTuple):
    """One Flight Recorder entry: an operation that a rank has called.

    It is a tuple because a large job has millions.
    """

    group: int  # index into the rank's groups
    position: int  # collective sequence number; for send and recv, the number of their batch; 0 if not comparable
    call: Call
    done: bool
    created_ns: int = 0  # on the rank's own clock
    frames: Stack = ()
    started: bool = False  # its kernel is known to be running, which only TORCH_NCCL_ENABLE_TIMING=1 shows
    duration_ns: int = 0  # of its kernel, likewise
