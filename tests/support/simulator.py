"""Runs random data, tensor and pipeline layouts as NCCL would: hosts run ahead, and watchdogs report late."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, replace

from stallwatch.model.collectives import Call, Entry, Group, GroupState, Shape
from stallwatch.model.evidence import Evidence, RankEvidence
from stallwatch.model.ranks import Members

STEPS = 5


@dataclass(frozen=True)
class Op:
    group: Group
    call: Call
    blocks_stream: bool = True  # an asynchronous operation lets later ones start


def collective(group, operation, size):
    return Op(group, Call(operation, (Shape((size,)),), (Shape((size,)),), "bfloat16"))


class Simulation:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        data, tensor, stages = chance.choice(
            [x for x in itertools.product((1, 2, 3, 4), (1, 2, 4), (1, 2, 3)) if 2 <= x[0] * x[1] * x[2] <= 24]
        )
        self.size = data * tensor * stages
        cells = dict(
            zip(
                itertools.product(range(data), range(tensor), range(stages)),
                chance.sample(range(self.size), self.size),
                strict=True,
            )
        )
        names, groups = itertools.count(1), {}

        def along(axis, cell):
            members = tuple(sorted(r for c, r in cells.items() if all(c[i] == cell[i] for i in range(3) if i != axis)))
            return groups.setdefault((axis, members), Group(str(next(names)), "nccl", Members.of(members), "DTP"[axis]))

        world = Group("0", "nccl", Members.of(range(self.size)), "default_pg")
        micro_batches, overlaps, has_experts, sends_async = (
            chance.randint(1, 3),
            *(chance.random() < 0.5 for _ in range(3)),
        )
        self.programs = {}
        for cell, rank in cells.items():
            dp, tp, pp = (along(axis, cell) for axis in range(3))
            step = []
            for direction in (1, -1):
                source, target = (cells.get((*cell[:2], cell[2] + offset)) for offset in (-direction, direction))
                for _ in range(micro_batches):
                    step += [Op(pp, Call("recv", peer=source))] * (source is not None)
                    step += [collective(tp, "all_gather", 64), collective(tp, "reduce_scatter", 64)] * (tensor > 1)
                    step += [collective(dp, "all_to_all", chance.randint(1, 99))] * (has_experts and data > 1)
                    step += [Op(pp, Call("send", peer=target), not sends_async)] * (target is not None)
            step += [replace(collective(dp, "all_reduce", 100 + cell[2]), blocks_stream=not overlaps)] * (
                2 * (data > 1)
            )
            self.programs[rank] = [*step, collective(world, "all_reduce", 1)] * STEPS
        self.issued = dict.fromkeys(self.programs, 0)
        self.done = {rank: set() for rank in self.programs}
        self.reported = {rank: set() for rank in self.programs}
        self.run_ahead = chance.choice([1, 3, 10, 40])
        self.host_stops_at, self.gpu_dies_at, self.watchdog_dies = {}, {}, chance.random() < 0.5

    def somewhere_late(self, rank, among=lambda op: True):
        """An index in the third or fourth step."""
        length = len(self.programs[rank]) // STEPS
        return self.chance.choice([i for i in range(2 * length, 4 * length) if among(self.programs[rank][i])])

    def _meetings(self, rank):
        """What each operation has in common with its counterparts: its stream, and its number there."""
        counts = Counter()
        for op in self.programs[rank]:
            pair = (rank, op.call.peer) if op.call.operation == "send" else (op.call.peer, rank)
            stream = op.group.name, pair if op.call.is_transfer else tuple(op.group.members)
            counts[stream] += 1
            yield *stream, counts[stream]

    def moves(self):
        """Yields after each event, until nothing more can happen."""
        meetings = {rank: list(self._meetings(rank)) for rank in self.programs}
        queues = {rank: [] for rank in self.programs}
        while True:
            running, events = {}, []
            for rank, program in self.programs.items():
                pending = queues[rank]
                if len(pending) < self.run_ahead and self.issued[rank] < self.host_stops_at.get(rank, len(program)):
                    events.append(("issue", rank))
                is_dead = rank in self.gpu_dies_at and self.gpu_dies_at[rank] <= min(pending, default=self.issued[rank])
                if len(self.done[rank]) > len(self.reported[rank]) and not (is_dead and self.watchdog_dies):
                    events.append(("report", rank))
                busy = set()
                for index in pending:
                    if index < self.gpu_dies_at.get(rank, len(program)) and meetings[rank][index][:2] not in busy:
                        running.setdefault(meetings[rank][index], {})[rank] = index
                    busy.add(meetings[rank][index][:2])
                    if program[index].blocks_stream:
                        break
            for (_, members, _), parts in running.items():
                if len(parts) < len(members):
                    continue
                calls = {self.programs[rank][index].call for rank, index in parts.items()}
                if len(calls) == 1 or len({x.signature(False) if not x.is_transfer else 0 for x in calls}) == 1:
                    events.append(("finish", parts))
            if not events:
                return
            for kind, subject in self.chance.sample(events, (len(events) + 1) // 2):
                if kind == "issue":
                    queues[subject].append(self.issued[subject])
                    self.issued[subject] += 1
                elif kind == "report":
                    self.reported[subject] = set(self.done[subject])
                else:
                    for rank, index in subject.items():
                        self.done[rank].add(index)
                        queues[rank].remove(index)
            yield

    def snapshot(self, rank, keep=2000, only_active=False):
        groups = list({op.group.name: op.group for op in self.programs[rank]}.values())
        counts, entries, indexes = Counter(), [], {group.name: index for index, group in enumerate(groups)}
        for index, op in enumerate(self.programs[rank][: self.issued[rank]]):
            position = counts[op.group.name, op.call.is_transfer] = counts[op.group.name, op.call.is_transfer] + 1
            entries.append(Entry(indexes[op.group.name], position, op.call, index in self.reported[rank]))
        entries = [x for x in entries if not x.done] if only_active else entries[-keep:]
        return RankEvidence(rank, groups=tuple(map(GroupState, groups)), entries=tuple(entries))

    def outcome(self):
        for _ in self.moves():
            pass
        keep, only_active = self.chance.choice([60, 2000]), self.chance.random() < 0.3
        return Evidence(self.size, {rank: self.snapshot(rank, keep, only_active) for rank in self.programs})
