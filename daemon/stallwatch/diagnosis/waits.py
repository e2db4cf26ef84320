"""Who waits for whom. Ranks point at operations and operations at late ranks, so the graph stays linear."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

from stallwatch.diagnosis.view import JobView, Origin, Track, fold_sides
from stallwatch.diagnosis.wording import operation_in_sentence, operation_in_table
from stallwatch.model.collectives import RECV, SEND, UNKNOWN, Entry, Group
from stallwatch.model.evidence import RankEvidence, Transfer, Wait
from stallwatch.model.verdict import Side, WaitsFor
from stallwatch.model.vocabulary import Phase, WaitKind

MAX_LISTED_WAITS = 200
MAX_SIDES = 4
# No member can finish one of these before all have taken part.
NEEDS_EVERYONE = frozenset({"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"})
OPPOSITE = {SEND: RECV, RECV: SEND}


@dataclass(eq=False)
class Operation:
    """Something that ranks wait in. With nobody late, its data should be moving."""

    name: str
    late: tuple[int, ...]
    group: Group | None = None
    position: int = 0
    members: tuple[int, ...] | None = None  # for send and recv; otherwise the group's
    any_peer: bool = False  # any one of the late ranks may be the one that it needs
    is_guess: bool = False  # that it needs the late ranks
    is_unseen: bool = False  # whom it needs cannot be told, as in a group that reaches outside the job
    waiters: list[int] = field(default_factory=list)

    @property
    def what(self) -> str:
        return operation_in_table(self.name, self.position, self.group)

    @property
    def in_sentence(self) -> str:
        return operation_in_sentence(self.name, self.position, self.group)


class WaitGraph:
    def __init__(self, job: JobView) -> None:
        self._job = job
        self._operations: dict[Hashable, Operation] = {}
        self._answered: dict[Hashable, bool] = {}
        self.heads = {rank: _head(each) for rank, each in job.ranks.items()}
        self.waits: dict[int, list[Operation]] = {}
        for rank, each in job.ranks.items():
            if each.current and each.exit is None:
                self.waits[rank] = list(dict.fromkeys(self._waits_of(each)))
                for operation in self.waits[rank]:
                    operation.waiters.append(rank)

    @cached_property
    def operations(self) -> list[Operation]:
        return [operation for operation in self._operations.values() if operation.waiters]

    @cached_property
    def awaited(self) -> dict[int, list[Operation]]:
        """For each late rank, the operations that need it."""
        needs = defaultdict(list)
        for operation in self.operations:
            for rank in operation.late:
                needs[rank].append(operation)
        return dict(needs)

    def listing(self, first: Iterable[int] = ()) -> tuple[WaitsFor, ...]:
        """The waits, nearest to the ranks in `first` first."""
        order = dict.fromkeys(operation for rank in first for operation in self.awaited.get(rank, ()))
        queue = list(order)
        for operation in queue:
            if len(queue) >= MAX_LISTED_WAITS:
                break
            for rank in operation.waiters:
                for behind in self.awaited.get(rank, ()):
                    if behind not in order:
                        order[behind] = None
                        queue.append(behind)
        order.update(dict.fromkeys(operation for operation in self.operations if operation.late))
        return tuple(WaitsFor(tuple(x.waiters), x.late, x.what) for x in list(order)[:MAX_LISTED_WAITS])

    def waiting_origins(self, operation: Operation, leave_out: Iterable[int] = ()) -> dict[int, Origin]:
        waiters = sorted(set(operation.waiters).difference(leave_out))
        return {rank: self._job.waiting_origin(rank, operation.group, bool(operation.members)) for rank in waiters}

    def waiting_sides(self, operations: Sequence[Operation], leave_out: Sequence[int] = ()) -> tuple[Side, ...]:
        return fold_sides(
            (rank, f"waiting in {operation.what}", "", origin.stack)
            for operation in operations[:MAX_SIDES]
            for rank, origin in self.waiting_origins(operation, leave_out).items()
        )

    def _waits_of(self, rank: RankEvidence) -> Iterator[Operation]:
        wait, found = rank.wait, False
        # A rank blocked on the host in a known call waits for that alone, whatever else it has left open there.
        exact = wait is not None and wait.kind is not WaitKind.WORK
        for group, track in self._job.tracks_of[rank.rank].items():
            if group.foreign:
                if track.open_collectives or track.open_transfers or track.connecting or (wait and wait.group == group):
                    found = True
                    yield self._unseen("an operation", group)
                continue
            in_call = wait is not None and wait.kind is WaitKind.COLLECTIVE and wait.group == group
            if track.open_collectives and (in_call or not (exact and group.on_host)):
                entry = track.open_collectives[-1 if in_call and group.on_host else 0]
                found = True
                yield self._collective(group, entry.position, entry.call.operation, rank.generation)
            elif track.connecting and not (wait and wait.transfers):
                found = True
                yield self._collective(
                    group, max(track.issued, 1), "the connection set-up for collective", rank.generation
                )
            if track.open_transfers:
                found = True
                batch = self._running_batch(rank.rank, group)
                yield from _holding_up([self._device_transfer(rank.rank, group, entry, True) for entry in batch])
                queued = (self._device_transfer(rank.rank, group, x, False) for x in track.open_transfers[len(batch) :])
                yield from (operation for operation in queued if operation.late)
        if wait is not None and not (wait.group and wait.group.foreign):
            yield from self._host_waits(rank, wait, found)
        if not (found or rank.entries) and (rank.at_device_sync or (wait and wait.kind is WaitKind.WORK)):
            yield from self._waits_by_counters(rank)

    def _waits_by_counters(self, rank: RankEvidence) -> Iterator[Operation]:
        """With no recorder, a rank that waits for its device waits for the first collective that a peer lacks."""
        for group, track in self._job.tracks_of[rank.rank].items():
            if not group.on_host and 0 <= (least := self._least_issued[group]) < track.issued:
                yield self._collective(group, least + 1, "collective", rank.generation)

    @cached_property
    def _least_issued(self) -> dict[Group, int]:
        return {group: min(track.issued for track in tracks.values()) for group, tracks in self._job.tracks.items()}

    def _host_waits(self, rank: RankEvidence, wait: Wait, found: bool) -> Iterator[Operation]:
        if wait.kind is WaitKind.UNKNOWN:
            yield self._unseen("a call that this version of stallwatch does not know", None)
        elif wait.kind is WaitKind.DESTROY and wait.group:
            if not found:
                yield self._destroy(wait.group)
        elif wait.kind is WaitKind.NEW_GROUP and wait.parent:
            yield self._split(wait.parent, rank)
        elif wait.kind is WaitKind.INIT:
            yield self._rendezvous("init_process_group", None, range(self._job.evidence.world_size), rank)
        elif wait.kind is WaitKind.NEW_GROUP and wait.group and rank.rank in wait.group.members:
            yield self._rendezvous("new_group", wait.group, wait.group.members, rank)
        elif wait.kind is WaitKind.MONITORED_BARRIER and wait.group:
            yield self._rendezvous("monitored_barrier", wait.group, wait.group.members, rank)
        elif wait.kind is WaitKind.COLLECTIVE and wait.group and wait.group.on_host and not rank.entries:
            yield self._rendezvous("a collective", wait.group, wait.group.members, rank)  # no recorder to go by
        elif wait.kind is WaitKind.COLLECTIVE and wait.group and not wait.group.on_host and not found:
            # With blocking waits legacy NCCL shows nothing outstanding, but its counter still tells the position.
            track = self._job.tracks_of[rank.rank].get(wait.group)
            if track and track.issued > max(track.finished, 0):
                yield self._collective(wait.group, track.issued, "collective", rank.generation)
        elif wait.transfers and wait.group and (wait.group.on_host or not found):
            for operation in _holding_up([self._host_transfer(rank.rank, wait.group, x) for x in wait.transfers]):
                operation.is_guess = wait.kind is WaitKind.WORK
                yield operation
        elif wait.kind is WaitKind.WORK and not found:
            for group in self._job.tracks_of[rank.rank]:
                if group.on_host and len(group.members) > 1:
                    yield self._any_peer("a send or recv", group)

    def _collective(self, group: Group, position: int, name: str, generation: int) -> Operation:
        key = (group, position, generation)
        if key not in self._operations:
            tracks = self._job.tracks[group]
            someone_finished = any(track.finished >= position > 0 for track in tracks.values())
            late = tuple(
                rank
                for rank in group.members
                if self._is_late(rank, group, tracks.get(rank), position, someone_finished)
            )
            self._operations[key] = Operation(name, late, group, position)
        return self._operations[key]

    def _is_late(self, rank: int, group: Group, track: Track | None, position: int, someone_finished: bool) -> bool:
        if track is None:
            return not someone_finished
        if track.connecting:
            return False
        if not position:
            return not track.open_collectives
        if track.issued == UNKNOWN:
            return not someone_finished
        if track.issued < position:
            return True
        if group.on_host or not track.open_collectives or track.finished >= position:
            return False
        # Issued, but its device has not come to it yet. This rests on a guess about stream order.
        head = self.heads[rank]
        return head is not track.open_collectives[0] or track.open_collectives[0].position < position

    def _running_batch(self, rank: int, group: Group) -> list[Entry]:
        """The sends and receives at the head of a rank's device, if they are this group's, and those they overtook."""
        track = self._job.tracks[group].get(rank)
        head = self.heads.get(rank)
        at = next((index for index, x in enumerate(track.open_transfers) if x is head), None) if track else None
        if track is None or head is None or at is None:
            return []
        return [
            *track.open_transfers[:at],
            *takewhile(lambda x: x.position == head.position, track.open_transfers[at:]),
        ]

    def _device_transfer(self, rank: int, group: Group, entry: Entry, is_running: bool) -> Operation:
        theirs = self._running_batch(entry.call.peer, group) if is_running else []
        met = any(other.call.peer == rank and other.call.operation != entry.call.operation for other in theirs)
        met = met or self._peer_has_finished(rank, group, entry)
        return self._transfer(rank, group, entry.call.operation, entry.call.peer, met)

    def _peer_has_finished(self, rank: int, group: Group, entry: Entry) -> bool:
        """Whether the other end has finished more of these than this one. A small send finishes unreceived."""
        (operation, peer), tracks = (entry.call.operation, entry.call.peer), self._job.tracks[group]
        key = group, rank, operation, peer
        if key not in self._answered:
            mine, theirs = tracks[rank].finished_transfers(operation, peer), tracks.get(peer)
            self._answered[key] = theirs is not None and 0 <= mine < theirs.finished_transfers(
                OPPOSITE[operation], rank
            )
        return self._answered[key]

    def _host_transfer(self, rank: int, group: Group, transfer: Transfer) -> Operation:
        def meets(peer: int) -> bool:
            wait = self._job.ranks[peer].wait if peer in self._job.ranks else None
            return (
                wait is not None
                and wait.group == group
                and any(
                    other.operation != transfer.operation
                    and other.peer in (rank, UNKNOWN)
                    and other.tag == transfer.tag
                    for other in wait.transfers
                )
            )

        if transfer.peer != UNKNOWN:
            return self._transfer(rank, group, transfer.operation, transfer.peer, meets(transfer.peer))
        sender = next((peer for peer in group.members if peer != rank and meets(peer)), None)
        return self._any_peer(RECV, group) if sender is None else self._transfer(rank, group, RECV, sender, True)

    def _transfer(self, rank: int, group: Group, operation: str, peer: int, met: bool) -> Operation:
        late = () if met or peer in (UNKNOWN, rank) else (peer,)
        pair = (rank, peer) if operation == SEND else (peer, rank)
        name = f"the send from rank {pair[0]} to rank {pair[1]}" if met else operation
        return self._operations.setdefault((group, name, pair, late), Operation(name, late, group, members=pair))

    def _any_peer(self, name: str, group: Group) -> Operation:
        if (group, name) not in self._operations:
            self._operations[group, name] = Operation(name, tuple(group.members), group, any_peer=True)
        return self._operations[group, name]

    def _unseen(self, name: str, group: Group | None) -> Operation:
        """Each rank lists only itself in a foreign group, so the group's name joins their waits."""
        return self._operations.setdefault((name, group and group.name), Operation(name, (), group, is_unseen=True))

    def _split(self, parent: Group, waiter: RankEvidence) -> Operation:
        """Every call of new_group raises torch's counter, so a rank with a lower count has not come to this one."""
        key = "split", parent, waiter.groups_created
        if key not in self._operations:
            ranks = self._job.ranks

            def has_come(rank: RankEvidence) -> bool:
                is_splitting = rank.wait is not None and rank.wait.parent == parent
                return is_splitting or (rank.groups_created >= waiter.groups_created and self._is_world(parent))

            late = tuple(rank for rank in parent.members if not (rank in ranks and has_come(ranks[rank])))
            self._operations[key] = Operation("new_group", late, parent)
        return self._operations[key]

    def _is_world(self, group: Group) -> bool:
        return len(group.members) == self._job.evidence.world_size

    def _destroy(self, group: Group) -> Operation:
        """NCCL waits there for the rank's own operations, and then for some of the other members, or for none."""

        def has_come(rank: RankEvidence) -> bool:
            if rank.wait and rank.wait.kind is WaitKind.DESTROY:
                return self.heads[rank.rank] is None
            has_left = rank.phase is Phase.LEFT or any(x.function == "destroy_process_group" for x in rank.stack)
            return has_left or group not in self._job.tracks_of[rank.rank]

        if (key := ("destroy", group)) not in self._operations:
            ranks = self._job.ranks
            late = tuple(rank for rank in group.members if not (rank in ranks and has_come(ranks[rank])))
            self._operations[key] = Operation("destroy_process_group", late, group, is_guess=True)
        return self._operations[key]

    def _rendezvous(self, name: str, group: Group | None, members: Iterable[int], waiter: RankEvidence) -> Operation:
        assert waiter.wait is not None
        kind, key = waiter.wait.kind, (name, group, waiter.generation)

        def has_come(rank: RankEvidence | None) -> bool:
            if rank is None:
                return False
            if rank.wait and rank.wait.kind is kind and rank.wait.group == group:
                return True
            if kind is WaitKind.INIT:
                return rank.phase is Phase.RUNNING and rank.generation > waiter.generation
            held = ((each.name, each.members) for each in self._job.tracks_of[rank.rank])
            return kind is WaitKind.NEW_GROUP and group is not None and (group.name, group.members) in held

        if key not in self._operations:
            late = tuple(rank for rank in members if not has_come(self._job.ranks.get(rank)))
            self._operations[key] = Operation(name, late, group, members=None if group else tuple(members))
        return self._operations[key]


def _holding_up(batch: list[Operation]) -> list[Operation]:
    """A batch ends as a whole, so where a peer is late, the parts that have met say nothing."""
    return [operation for operation in batch if operation.late] or batch


def _head(rank: RankEvidence) -> Entry | None:
    """The unfinished operation that holds up a device: the oldest, but for transfers that later work has overtaken."""
    on_device = [entry for entry in rank.entries if not rank.groups[entry.group].group.on_host]
    unfinished = [index for index, entry in enumerate(on_device) if not entry.done]
    if not unfinished:
        return None
    last_done = next((index for index in range(len(on_device) - 1, unfinished[0], -1) if on_device[index].done), -1)
    blocking = (index for index in unfinished if index > last_done or not on_device[index].call.is_transfer)
    return on_device[next(blocking, unfinished[0])]
