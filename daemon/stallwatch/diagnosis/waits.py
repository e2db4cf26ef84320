"""The graph of who is waiting for whom.

A rank points at the operations that it is waiting in. An operation points at the ranks that are late for it. If ranks
pointed straight at each other, the graph would grow with the square of the job's size.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

from stallwatch.diagnosis.view import History, JobView, Origin, fold_sides
from stallwatch.diagnosis.wording import operation_in_sentence, operation_in_table
from stallwatch.model.blockers import BlockerKind
from stallwatch.model.collectives import RECV, SEND, UNKNOWN, Entry, Group
from stallwatch.model.evidence import RankEvidence, Transfer, Wait
from stallwatch.model.text import printable
from stallwatch.model.verdict import Side, WaitsFor
from stallwatch.model.vocabulary import Phase, WaitKind

MAX_LISTED_WAITS = 200
MAX_SIDES = 4
# No member can finish one of these before all have taken part.
OPPOSITE = {SEND: RECV, RECV: SEND}


@dataclass(eq=False)
class Operation:
    """A collective, transfer or other call that ranks are waiting in. If nobody is late, it should be finishing."""

    name: str
    late: tuple[int, ...]
    group: Group | None = None
    position: int = 0
    members: tuple[int, ...] | None = None  # for send and recv; otherwise the group's
    any_peer: bool = False  # it needs one of the late ranks, and which one is unknown
    is_guess: bool = False  # it may not need the late ranks after all
    is_unseen: bool = False  # the ranks that it needs are unknown, as in a group that reaches outside the job
    is_lock: bool = False  # a file lock, which the late ranks hold
    waiters: list[int] = field(default_factory=list)

    @property
    def participants(self) -> Collection[int]:
        return self.members or (self.group.members if self.group else ())

    @property
    def what(self) -> str:
        """Its name for a row of a table."""
        return operation_in_table(self.name, self.position, self.group)

    @property
    def in_sentence(self) -> str:
        """Its name for use in a sentence."""
        return operation_in_sentence(self.name, self.position, self.group)


class WaitGraph:
    """The operations that each rank is waiting in, and the ranks that are late for each operation."""

    def __init__(self, job: JobView, left_out: Container[int] = ()) -> None:
        self._job = job
        self._operations: dict[Hashable, Operation] = {}
        self._peer_is_ahead: dict[Hashable, bool] = {}
        self.gpu_blockers = {rank: _blocking_gpu_entry(each) for rank, each in job.ranks.items()}
        self.waits: dict[int, list[Operation]] = {}
        for rank, each in job.ranks.items():
            if each.current and each.exit is None and rank not in left_out:
                waits = dict.fromkeys((*self._lock_waits(each), *self._waits_of(each)))
                self.waits[rank] = [x for x in waits if not _may_have_finished(each, x)]
                for operation in self.waits[rank]:
                    operation.waiters.append(rank)

    @cached_property
    def operations(self) -> list[Operation]:
        return [operation for operation in self._operations.values() if operation.waiters]

    @cached_property
    def awaited(self) -> dict[int, list[Operation]]:
        """For each late rank, the operations that are waiting for it."""
        needs = defaultdict(list)
        for operation in self.operations:
            for rank in operation.late:
                needs[rank].append(operation)
        return dict(needs)

    def listing(self, first: Iterable[int] = ()) -> tuple[WaitsFor, ...]:
        """The waits as a verdict lists them, starting with those closest to the ranks in `first`."""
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
        """The operations that a rank is waiting in: its unfinished entries, and the call that blocks its thread."""
        wait, found = rank.wait, False
        # A rank that is blocked in a known call waits only for that call, even if it has other CPU work unfinished.
        exact = wait is not None and wait.kind is not WaitKind.WORK
        for group, history in self._job.histories_of[rank.rank].items():
            if group.foreign:
                if (
                    history.open_collectives
                    or history.open_transfers
                    or history.connecting
                    or (wait and wait.group == group)
                ):
                    found = True
                    yield self._unseen("an operation", group)
                continue
            in_call = wait is not None and wait.kind is WaitKind.COLLECTIVE and wait.group == group
            if history.open_collectives and (in_call or not (exact and group.on_host)):
                entry = history.open_collectives[-1 if in_call and group.on_host else 0]
                found = True
                yield self._collective(group, entry.position, entry.call.operation, rank.generation)
            elif history.connecting and not (wait and wait.transfers):
                found = True
                yield self._collective(
                    group, max(history.issued, 1), "the connection set-up for collective", rank.generation
                )
            if history.open_transfers:
                found = True
                batch = self._running_batch(rank.rank, group)
                yield from _holding_up([self._device_transfer(rank.rank, group, entry, True) for entry in batch])
                queued = (
                    self._device_transfer(rank.rank, group, x, False) for x in history.open_transfers[len(batch) :]
                )
                yield from (operation for operation in queued if operation.late)
        if wait is not None and not (wait.group and wait.group.foreign):
            yield from self._host_waits(rank, wait, found)
        if not (found or rank.entries) and (rank.at_device_sync or (wait and wait.kind is WaitKind.WORK)):
            yield from self._waits_by_counters(rank)

    def with_waiters(self, ranks: Iterable[int]) -> set[int]:
        """These ranks, and all that wait for them, directly or through others."""
        found = set(ranks)
        seen: set[Operation] = set()
        pending = list(found)
        while pending:
            for operation in set(self.awaited.get(pending.pop(), ())) - seen:
                seen.add(operation)
                pending += [rank for rank in operation.waiters if rank not in found]
                found.update(operation.waiters)
        return found

    def _lock_waits(self, rank: RankEvidence) -> Iterator[Operation]:
        """A file lock that another rank holds. One path is one file only on one node, or on a network file system."""
        if (lock := rank.blocker) and lock.kind is BlockerKind.FILE_LOCK:
            if (key := ("lock", lock.name, "" if lock.is_shared else rank.host)) not in self._operations:
                holders = (x for x in self._job.ranks.values() if lock.name in x.held_locks)
                late = tuple(x.rank for x in holders if lock.is_shared or x.host == rank.host)
                self._operations[key] = Operation(
                    f"the lock {printable(lock.name, 300)}", late, None, 0, late, is_lock=True
                )
            if self._operations[key].late:
                yield self._operations[key]

    def _waits_by_counters(self, rank: RankEvidence) -> Iterator[Operation]:
        """The waits of a rank that has no entries and is waiting for its GPU.

        It is taken to wait in the first collective that some other member has not called.
        """
        for group, history in self._job.histories_of[rank.rank].items():
            if not group.on_host and 0 <= (least := self._least_issued[group]) < history.issued:
                yield self._collective(group, least + 1, "collective", rank.generation)

    @cached_property
    def _least_issued(self) -> dict[Group, int]:
        return {
            group: min(history.issued for history in histories.values())
            for group, histories in self._job.histories.items()
        }

    def _host_waits(self, rank: RankEvidence, wait: Wait, found: bool) -> Iterator[Operation]:
        """The waits that the training thread's current call shows. `found` says that entries have shown one already."""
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
            yield self._rendezvous("a collective", wait.group, wait.group.members, rank)  # it has no entries
        elif wait.kind is WaitKind.COLLECTIVE and wait.group and not wait.group.on_host and not found:
            # With blocking waits legacy NCCL shows nothing outstanding, but its counter still tells the position.
            history = self._job.histories_of[rank.rank].get(wait.group)
            if history and history.issued > max(history.finished, 0):
                yield self._collective(wait.group, history.issued, "collective", rank.generation)
        elif wait.transfers and wait.group and (wait.group.on_host or not found):
            for operation in _holding_up([self._host_transfer(rank.rank, wait.group, x) for x in wait.transfers]):
                operation.is_guess = wait.kind is WaitKind.WORK
                yield operation
        elif wait.kind is WaitKind.WORK and not found:
            for group in self._job.histories_of[rank.rank]:
                if group.on_host and len(group.members) > 1:
                    yield self._any_peer("a send or recv", group)

    def _collective(self, group: Group, position: int, name: str, generation: int) -> Operation:
        key = (group, position, generation)
        if key not in self._operations:
            histories = self._job.histories[group]
            someone_finished = any(history.finished >= position > 0 for history in histories.values())
            late = tuple(
                rank
                for rank in group.members
                if self._is_late(rank, group, histories.get(rank), position, someone_finished)
            )
            self._operations[key] = Operation(name, late, group, position)
        return self._operations[key]

    def _is_late(self, rank: int, group: Group, history: History | None, position: int, someone_finished: bool) -> bool:
        if history is None:
            return not someone_finished
        if history.connecting:
            return False
        if not position:
            return not history.open_collectives
        if history.issued == UNKNOWN:
            return not someone_finished
        if history.issued < position:
            return True
        if group.on_host or not history.open_collectives or history.finished >= position:
            return False
        # It has called the collective, but its GPU may not have reached it. This assumes that streams run in order.
        blocker = self.gpu_blockers[rank]
        return blocker is not history.open_collectives[0] or history.open_collectives[0].position < position

    def _running_batch(self, rank: int, group: Group) -> list[Entry]:
        """The batch of this group's sends and receives that the rank's GPU is running, with older unfinished ones."""
        history = self._job.histories[group].get(rank)
        blocker = self.gpu_blockers.get(rank)
        at = next((index for index, x in enumerate(history.open_transfers) if x is blocker), None) if history else None
        if history is None or blocker is None or at is None:
            return []
        return [
            *history.open_transfers[:at],
            *takewhile(lambda x: x.position == blocker.position, history.open_transfers[at:]),
        ]

    def _device_transfer(self, rank: int, group: Group, entry: Entry, is_running: bool) -> Operation:
        theirs = self._running_batch(entry.call.peer, group) if is_running else []
        is_matched = any(other.call.peer == rank and other.call.operation != entry.call.operation for other in theirs)
        is_matched = is_matched or self._peer_has_finished(rank, group, entry)
        return self._transfer(rank, group, entry.call.operation, entry.call.peer, is_matched)

    def _peer_has_finished(self, rank: int, group: Group, entry: Entry) -> bool:
        """Whether the peer has finished more of these transfers than this rank.

        A small send finishes before it is received, so the peer may no longer show it.
        """
        (operation, peer), histories = (entry.call.operation, entry.call.peer), self._job.histories[group]
        key = group, rank, operation, peer
        if key not in self._peer_is_ahead:
            mine, theirs = histories[rank].finished_transfers(operation, peer), histories.get(peer)
            self._peer_is_ahead[key] = theirs is not None and 0 <= mine < theirs.finished_transfers(
                OPPOSITE[operation], rank
            )
        return self._peer_is_ahead[key]

    def _host_transfer(self, rank: int, group: Group, transfer: Transfer) -> Operation:
        def matches(peer: int) -> bool:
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
            return self._transfer(rank, group, transfer.operation, transfer.peer, matches(transfer.peer))
        sender = next((peer for peer in group.members if peer != rank and matches(peer)), None)
        return self._any_peer(RECV, group) if sender is None else self._transfer(rank, group, RECV, sender, True)

    def _transfer(self, rank: int, group: Group, operation: str, peer: int, is_matched: bool) -> Operation:
        late = () if is_matched or peer in (UNKNOWN, rank) else (peer,)
        pair = (rank, peer) if operation == SEND else (peer, rank)
        name = f"the send from rank {pair[0]} to rank {pair[1]}" if is_matched else operation
        return self._operations.setdefault((group, name, pair, late), Operation(name, late, group, members=pair))

    def _any_peer(self, name: str, group: Group) -> Operation:
        if (group, name) not in self._operations:
            self._operations[group, name] = Operation(name, tuple(group.members), group, any_peer=True)
        return self._operations[group, name]

    def _unseen(self, name: str, group: Group | None) -> Operation:
        """An operation whose other members are unknown. Its waiters are matched by the group's name alone."""
        return self._operations.setdefault((name, group and group.name), Operation(name, (), group, is_unseen=True))

    def _split(self, parent: Group, waiter: RankEvidence) -> Operation:
        """A new_group that splits `parent`.

        Every call of new_group raises a counter in torch, so a rank with a lower count has not made this call.
        """
        key = "split", parent, waiter.groups_created
        if key not in self._operations:
            ranks = self._job.ranks

            def has_called(rank: RankEvidence) -> bool:
                is_splitting = rank.wait is not None and rank.wait.parent == parent
                return is_splitting or (rank.groups_created >= waiter.groups_created and self._is_world(parent))

            late = tuple(rank for rank in parent.members if not (rank in ranks and has_called(ranks[rank])))
            self._operations[key] = Operation("new_group", late, parent)
        return self._operations[key]

    def _is_world(self, group: Group) -> bool:
        return len(group.members) == self._job.evidence.world_size

    def _destroy(self, group: Group) -> Operation:
        """A destroy_process_group.

        NCCL waits in it for the rank's own operations, and then perhaps for other members.
        """

        def has_called(rank: RankEvidence) -> bool:
            if rank.wait and rank.wait.kind is WaitKind.DESTROY:
                return self.gpu_blockers[rank.rank] is None
            has_left = rank.phase is Phase.LEFT or any(x.function == "destroy_process_group" for x in rank.stack)
            return has_left or group not in self._job.histories_of[rank.rank]

        if (key := ("destroy", group)) not in self._operations:
            ranks = self._job.ranks
            late = tuple(rank for rank in group.members if not (rank in ranks and has_called(ranks[rank])))
            self._operations[key] = Operation("destroy_process_group", late, group, is_guess=True)
        return self._operations[key]

    def _rendezvous(self, name: str, group: Group | None, members: Iterable[int], waiter: RankEvidence) -> Operation:
        """A call that leaves no entry and that all of `members` must make, such as init_process_group."""
        assert waiter.wait is not None
        kind, key = waiter.wait.kind, (name, group, waiter.generation)

        def has_called(rank: RankEvidence | None) -> bool:
            if rank is None:
                return False
            if rank.wait and rank.wait.kind is kind and rank.wait.group == group:
                return True
            if kind is WaitKind.INIT:
                return rank.phase is Phase.RUNNING and rank.generation > waiter.generation
            held = ((each.name, each.members) for each in self._job.histories_of[rank.rank])
            return kind is WaitKind.NEW_GROUP and group is not None and (group.name, group.members) in held

        if key not in self._operations:
            late = tuple(rank for rank in members if not has_called(self._job.ranks.get(rank)))
            self._operations[key] = Operation(name, late, group, members=None if group else tuple(members))
        return self._operations[key]


def _may_have_finished(rank: RankEvidence, operation: Operation) -> bool:
    """An exiting rank is not read again, and its last entries may show finished GPU work as pending."""
    return rank.phase is Phase.EXITING and not operation.late and bool(operation.group and not operation.group.on_host)


def _holding_up(batch: list[Operation]) -> list[Operation]:
    """The transfers that keep a batch from finishing: those whose peer is late, or else all of them."""
    return [operation for operation in batch if operation.late] or batch


def _blocking_gpu_entry(rank: RankEvidence) -> Entry | None:
    """The entry that the rank's GPU is held up in.

    It is the oldest unfinished one. A send or recv is skipped if later work has finished, since it holds nothing up.
    """
    on_device = [entry for entry in rank.entries if not rank.groups[entry.group].group.on_host]
    unfinished = [index for index, entry in enumerate(on_device) if not entry.done]
    if not unfinished:
        return None
    last_done = next((index for index in range(len(on_device) - 1, unfinished[0], -1) if on_device[index].done), -1)
    blocking = (index for index in unfinished if index > last_done or not on_device[index].call.is_transfer)
    return on_device[next(blocking, unfinished[0])]
