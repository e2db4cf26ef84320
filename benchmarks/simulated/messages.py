"""Makes the messages of every node of a large job from those that one real agent has sent (see record.py).

What differs from the recording: ranks, groups and names are those of the node, running totals go on rising when the
recording starts over, ages are those of the moment, and a healthy node has a neighbour in the culprit's place. Each
message is folded and encoded by the agent's own code, once for all nodes.
"""

import bisect
import dataclasses
import functools
import json
import lzma
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import median_low

from stallwatch.agent.uplink.folder import RankFolder
from stallwatch.model.cluster import STILL_AFTER_S, Answer, Digest, FromAgent, NodeReport, RankStatus, ToAgent
from stallwatch.model.collectives import Group
from stallwatch.model.evidence import RankEvidence
from stallwatch.model.ranks import Members
from stallwatch.model.replicas import RankChecks
from stallwatch.wire import codec
from stallwatch.wire.v1 import stallwatch_pb2

PER_NODE, CULPRIT = 8, 5
SLOTS = tuple(range(PER_NODE))
ANY_NODE = "node-#####"
_RISING = frozenset(
    "issued progress beats blocked batches clock_s steps stepped_at step_squares gc_s loader_s throttled_s".split()  # noqa: SIM905
)
_POSITIONS_PER_FAULT = 1000


def node_name(index: int) -> str:
    return f"node-{index:05}"


def _advanced(value, first, last, laps: int):
    """The value with its running totals raised by what they rose from `first` to `last`, that many times."""
    if isinstance(value, tuple):
        return tuple(_advanced(*each, laps) for each in zip(value, first, last, strict=False))
    if not (dataclasses.is_dataclass(value) and first and last):
        return value
    changes = {}
    for field in dataclasses.fields(value):
        own, start, end = (getattr(each, field.name) for each in (value, first, last))
        changes[field.name] = own + laps * (end - start) if field.name in _RISING else _advanced(own, start, end, laps)
    return replace(value, **changes)


class Template:
    """One message, as node 0 would send it."""

    def __init__(self, message: FromAgent, tensor_group: bytes) -> None:
        self._data = codec.encode(message)
        table = list(stallwatch_pb2.FromAgent.FromString(self._data).table)
        self._tensor_at = table.index(tensor_group) if tensor_group in table else None

    def report(self, name: bytes) -> bytes:
        """For a report that names no ranks and no groups."""
        return self._data.replace(ANY_NODE.encode(), name)

    def message(self, name: bytes, first_rank: int, tensor_group: bytes, answers: int = 0) -> bytes:
        message = stallwatch_pb2.FromAgent.FromString(self.report(name))
        if self._tensor_at is not None:
            message.table[self._tensor_at] = tensor_group
        if not answers:
            for status in message.report.ranks:
                status.identity.rank += first_rank
            return message.SerializeToString()
        answer = message.answer
        answer.id = answers
        for each in (*answer.evidence, *answer.profiles):
            each.rank += first_rank
        for each in answer.folded_evidence:
            each.ranks[:] = [rank + first_rank for rank in each.ranks]
        return message.SerializeToString()


class Messages:
    """The templates for one job. Without `folds`, they are what an agent sends to a coordinator that reads none."""

    def __init__(self, world_size: int, folds: bool) -> None:
        self.world_size, self._folder = world_size, RankFolder() if folds else None
        rows = json.loads(lzma.decompress(Path(__file__).with_name("agent.json.xz").read_bytes()))
        self._answers, reports = [], []
        for at, phase, command, data in rows:
            message = codec.decode(FromAgent, bytes.fromhex(data))
            if command:
                self._answers.append((phase, codec.decode(ToAgent, bytes.fromhex(command)).command, message.answer))
            elif phase == "training":
                reports.append((at, message.report))
        self._whole = self._by_slot(self._look("mismatch", False).statuses)
        self._slot_of = {status.process: slot for slot, status in enumerate(self._whole)}
        self._moving = [(at, x.ranks) for at, x in reports if len(x.ranks) == PER_NODE and all(map(_trains, x.ranks))]
        self._checks = [[] for _ in SLOTS]
        for each in (each for _, report in reports for each in report.weight_checks):
            self._checks[self._slot_of[each.process]] += each.checks
        steps = [check.step for check in self._checks[0]]
        self._stride = median_low(later - earlier for earlier, later in zip(steps, steps[1:], strict=False))  # noqa: RUF007
        self._sent_checks: list[tuple[int, Template]] = []
        self._checked_step = 0
        self._first_tensor_group = self.tensor_group(0)
        self.greeting = self._report(self._introduced(status, slot) for slot, status in enumerate(self._whole))

    def tensor_group(self, node: int) -> bytes:
        """The node's own group, as an item of a message's table."""
        group = next(each for each in self._whole[0].groups if each.description == "tensor")
        message = FromAgent(answer=Answer(digests=(Digest(self._group(group, 0, node), (), ()),)))
        return stallwatch_pb2.FromAgent.FromString(codec.encode(message)).table[0]

    def moment(self, training_s: float) -> int:
        """The number of the latest report after that much training."""
        start = self._moving[0][0]
        laps, rest_s = divmod(training_s, self._moving[-1][0] - start)
        index = bisect.bisect_right(self._moving, start + rest_s, key=lambda each: each[0]) - 1
        return int(laps) * (len(self._moving) - 1) + index

    @functools.lru_cache(maxsize=16)  # noqa: B019
    def moving(self, moment: int) -> Template:
        statuses = self._statuses(moment)
        while self._checked_step + self._stride < min(status.totals.steps for status in statuses):
            self._checked_step += self._stride
            self._add_checks(moment, statuses)
        return self._report(statuses)

    def checks(self, after: int, moment: int) -> list[Template]:
        """The weight checks between two moments. Protobuf merges them into a report that they are appended to."""
        return [template for at, template in self._sent_checks[-16:] if after < at <= moment]

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def stopped(self, moment: int, cause: str, has_culprit: bool, still_s: float) -> Template:
        return self._report(self._stopped_statuses(moment, cause, has_culprit, still_s))

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def look(self, moment, cause, has_culprit, still_s, faults: int, detail: bool, slots, with_statuses) -> Template:
        recorded = self._look(cause, detail)
        found = {each.rank: each for each in recorded.evidence}
        evidence = (self._evidence(found[_stand_in(x, has_culprit)], x, still_s, faults) for x in slots)
        statuses = self._stopped_statuses(moment, cause, has_culprit, still_s)
        answer = replace(
            recorded, statuses=tuple(statuses[x] for x in slots if with_statuses), evidence=tuple(evidence)
        )
        return self._answer(self._folder.answer(answer, with_evidence=not detail) if self._folder else answer)

    @functools.cached_property
    def sample(self) -> Template:
        answers = (answer for _, command, answer in self._answers if command.sample)
        recorded = max(answers, key=lambda answer: sum(len(each.checksums) for each in answer.digests))
        digests = (replace(x, group=self._group(x.group, slot)) for x in recorded.digests for slot in SLOTS)
        return self._answer(replace(recorded, digests=tuple(dict.fromkeys(digests))))

    @functools.cached_property
    def profile(self) -> Template:
        answers = (x for phase, _, x in reversed(self._answers) if phase == "training" and len(x.profiles) == PER_NODE)
        return self._answer(next(answers))

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def calls(self, slots: tuple[int, ...], most: int) -> Template:
        recorded = next(x for _, command, x in reversed(self._answers) if command.read_calls)
        found = (self._evidence(x, x.rank, 0.0, 0) for x in recorded.evidence if x.rank in slots)
        return self._answer(replace(recorded, evidence=tuple(replace(x, entries=x.entries[-most:]) for x in found)))

    def _look(self, cause: str, detail: bool) -> Answer:
        """The last look at that fault in which no rank had moved."""
        looks = (
            x for phase, asked, x in self._answers if phase == cause and asked.look and asked.look.detail == detail
        )
        return max(looks, key=lambda answer: min(each.still_s for each in answer.evidence))

    def _by_slot(self, statuses: Iterable[RankStatus]) -> list[RankStatus]:
        return sorted(statuses, key=lambda x: x.identity.rank if x.identity else self._slot_of[x.process])

    def _key(self, slot: int) -> str:
        return f"{ANY_NODE}-{slot}".rjust(len(self._whole[slot].process), "0")

    def _group(self, group: Group, slot: int, node: int = 0) -> Group:
        """The job is tensor parallel within each node, and data parallel across nodes."""
        if group.description == "tensor":
            name, ranks = f"t{node}", range(node * PER_NODE, (node + 1) * PER_NODE)
        elif group.description == "data":
            name, ranks = f"d{slot}", range(slot, self.world_size, PER_NODE)
        else:
            name, ranks = group.name, range(self.world_size)
        return replace(group, name=name, members=Members((ranks,)))

    def _introduced(self, whole: RankStatus, slot: int) -> RankStatus:
        identity = replace(whole.identity, world_size=self.world_size, age_s=0.0)
        groups = tuple(self._group(group, slot) for group in whole.groups)
        return replace(self._statuses(0)[slot], identity=identity, groups=groups, groups_changed=True)

    def _statuses(self, moment: int) -> list[RankStatus]:
        laps, index = divmod(moment, len(self._moving) - 1)
        rows = zip(*(self._by_slot(self._moving[at][1]) for at in (index, 0, -1)), strict=True)
        return [replace(_advanced(*row, laps), process=self._key(slot)) for slot, row in enumerate(rows)]

    def _stopped_statuses(self, moment: int, cause: str, has_culprit: bool, still_s: float) -> list[RankStatus]:
        recorded = self._by_slot(self._look(cause, False).statuses)
        statuses = []
        for slot, last in enumerate(self._statuses(moment)):
            own = recorded[_stand_in(slot, has_culprit)]
            ages = {"still_s": still_s, "idle_s": still_s, "waited_s": still_s * own.waiting}
            statuses.append(replace(last, waiting=own.waiting, timeout_s=own.timeout_s, place=own.place, **ages))
        return statuses

    def _evidence(self, own: RankEvidence, slot: int, still_s: float, faults: int) -> RankEvidence:
        later, wait = faults * _POSITIONS_PER_FAULT, own.wait
        states = (
            replace(
                x,
                group=self._group(x.group, slot),
                issued=x.issued + later * (x.issued > 0),
                roots=tuple(replace(root, position=root.position + later) for root in x.roots),
            )
            for x in own.groups
        )
        return replace(
            own,
            rank=slot,
            host=ANY_NODE,
            groups=tuple(states),
            entries=tuple(entry._replace(position=entry.position + later) for entry in own.entries),
            wait=replace(wait, group=self._group(wait.group, slot)) if wait and wait.group else wait,
            still_s=still_s,
            idle_s=still_s,
        )

    def _add_checks(self, moment: int, statuses: list[RankStatus]) -> None:
        # The rig's kernels compute nothing, so its checksums say nothing. Every rank is given those of rank 0.
        ranks = Members((range(self.world_size),))
        check = replace(self._checks[0][-1], step=self._checked_step, ddp_ranks=ranks)
        report = NodeReport(tuple(statuses), weight_checks=tuple(RankChecks(x.process, (check,)) for x in statuses))
        if kept := (self._folder.report(report) if self._folder else report).weight_checks:
            self._sent_checks.append((moment, Template(FromAgent(report=NodeReport(weight_checks=kept)), b"")))

    def _report(self, statuses: Iterable[RankStatus]) -> Template:
        report = NodeReport(tuple(statuses))
        report = self._folder.report(report) if self._folder else report
        return Template(FromAgent(report=report), self._first_tensor_group)

    def _answer(self, answer: Answer) -> Template:
        return Template(FromAgent(answer=answer), self._first_tensor_group)


def _trains(status: RankStatus) -> bool:
    is_news = status.identity or status.groups_changed or status.silent
    return not is_news and status.still_s < STILL_AFTER_S and bool(status.totals) and status.totals.steps > 10


def _stand_in(slot: int, has_culprit: bool) -> int:
    return slot - 1 if slot == CULPRIT and not has_culprit else slot
