"""Keeps facts about the job's calls that the Flight Recorder lacks: new groups, peers of transfers, and roots.

The `note_` methods run on the job's threads, so they do little, and keep no frame, tensor or process group.
"""

import inspect
from collections import deque
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from stallwatch.model.collectives import RECV, SEND, Group, Root, TransferCount
from stallwatch.model.heartbeat import Calls

MAX_PEERS = 256  # kinds of transfer in one group; beyond them nothing is proven from the counts
MAX_ROOTS = 16
MAX_BATCH = 64
_OPERATIONS = {"isend": SEND, "irecv": RECV} | {name: name for name in ("broadcast", "reduce", "gather", "scatter")}


def code_of(module: Any, name: str) -> CodeType | None:
    """The code of one of torch's functions, beneath its decorators."""
    return getattr(inspect.unwrap(getattr(module, name, None)), "__code__", None)  # type: ignore[arg-type]


class Creation(NamedTuple):
    """A call of new_group or split_group."""

    frame: int  # the id of that call's frame
    name: str
    ranks: tuple[int, ...]
    backend: str  # as the job asked for it
    parent: str | None = None  # the name of the group that it splits


class Batch(NamedTuple):
    """A call of batch_isend_irecv."""

    group: str
    on_cpu: bool
    transfers: tuple[tuple[str, int, int], ...]  # operation, global peer and tag; empty if there are too many
    ends_at: int  # the group's count of transfers once all of it is issued


@dataclass
class _Seen:
    transfers: int = 0
    by_peer: dict[tuple[str, int, int], int] = field(default_factory=dict)
    roots: deque[tuple[int, str, int]] = field(default_factory=lambda: deque(maxlen=MAX_ROOTS))


class CallLog:
    """The calls of one process. Peers and roots are kept as ranks within their group."""

    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        self._operations = {id(code_of(c10d, name)): operation for name, operation in _OPERATIONS.items()}
        self._split_group = code_of(c10d, "split_group")
        self._seen: dict[tuple[str, bool], _Seen] = {}
        self.names: set[str] | None = None  # those that torch gave out; None where that cannot be followed
        self.creation: Creation | None = None
        self.batch: Batch | None = None
        self.transfers = 0  # in all groups

    def forget(self) -> None:
        self._seen, self.creation, self.batch = {}, None, None

    def note_name(self, caller: FrameType, ranks: Any, name: str) -> None:
        if self.names is not None:
            self.names.add(name)
        known, parent = caller.f_locals, None
        if caller.f_code is self._split_group:
            parent = known["parent_pg"].group_name
            in_parent = self._c10d.get_process_group_ranks(known["parent_pg"])
            ranks = [in_parent[rank] for rank in ranks if 0 <= rank < len(in_parent)]
        self.creation = Creation(id(caller), name, tuple(ranks), str(known.get("backend")), parent)

    def note_split_source(self, caller: FrameType, arguments: tuple[Any, ...], source: Any) -> None:
        if source is not None and self.creation:
            self.creation = self.creation._replace(parent=arguments[0].group_name)

    def note_batch(self, caller: FrameType, arguments: tuple[Any, ...], _: None) -> None:
        operations, self.batch = arguments[0], None
        name = (operations[0].group or self._c10d._world.default_pg).group_name
        on_cpu = operations[0].tensor.is_cpu
        shown = operations if len(operations) <= MAX_BATCH else ()
        transfers = tuple((_OPERATIONS[each.op.__name__], each.peer, each.tag) for each in shown)
        self.batch = Batch(name, on_cpu, transfers, self._seen_in(name, on_cpu).transfers + len(operations))

    def note_peer(self, caller: FrameType, arguments: tuple[Any, ...], peer: int) -> None:
        """Torch has worked out the peer of a send or receive, or the root of a collective."""
        operation = self._operations.get(id(caller.f_code))
        if operation is None:
            return
        group, known = arguments[0], caller.f_locals
        try:
            seen = self._seen_in(group.group_name, known["tensor"].is_cpu)
            if operation not in (SEND, RECV):
                issued = group._get_backend(known["tensor"].device)._get_sequence_number_for_group()
                seen.roots.append((issued + 1, operation, peer))
                return
        except (AttributeError, RuntimeError):
            return  # not a group or a tensor, which torch is about to say, or a backend without a counter
        seen.transfers += 1
        self.transfers += 1
        key = operation, peer, known["tag"]
        if key in seen.by_peer or len(seen.by_peer) < MAX_PEERS:
            seen.by_peer[key] = seen.by_peer.get(key, 0) + 1

    def transfers_in(self, group: Group, is_only_backend: bool) -> int:
        return sum(seen.transfers for seen in self._parts(group, is_only_backend))

    def summary(self, group: Group, is_only_backend: bool) -> Calls:
        transfers, roots = [], []
        for seen in () if group.foreign else self._parts(group, is_only_backend):
            for (operation, local, tag), count in tuple(seen.by_peer.items()):
                if (peer := group.members.global_rank(local)) is not None:
                    transfers.append(TransferCount(operation, peer, int(tag), count))
            for position, operation, local in tuple(seen.roots):
                if (root := group.members.global_rank(local)) is not None:
                    roots.append(Root(position, operation, root))
        return Calls(group, tuple(transfers), tuple(roots))

    def _seen_in(self, name: str, on_cpu: bool) -> _Seen:
        return self._seen.get((name, on_cpu)) or self._seen.setdefault((name, on_cpu), _Seen())

    def _parts(self, group: Group, is_only_backend: bool) -> list[_Seen]:
        """Gloo also takes tensors that are on a device, where the group has no other backend."""
        devices = (True, False) if is_only_backend else (group.on_host,)
        return [seen for on_cpu in devices if (seen := self._seen.get((group.name, on_cpu)))]
