"""Simulated nodes that send recorded messages at the times at which an agent would."""

import asyncio
import math
import random
import time
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.simulated.link import Link
from benchmarks.simulated.messages import CULPRIT, PER_NODE, Messages, Template, node_name
from stallwatch.hook.cadence import LOOK_EVERY_S
from stallwatch.model.cluster import STILL_AFTER_S
from stallwatch.model.folding import reports_waits_at_once
from stallwatch.wire import remote, versions
from stallwatch.wire.v1 import stallwatch_pb2 as proto

DUMP_BYTES = 1 << 20


@dataclass
class Job:
    """The state that all nodes share."""

    size: int
    folds: bool
    nodes: list["Node"] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # of reports, and of each kind of command
    cause: str = ""
    culprit: int = -1
    faults: int = 0
    stopped_at: float = 0.0
    held_dumps: list[tuple["Node", proto.Command]] | None = None  # a list while dumps are held back

    def __post_init__(self) -> None:
        self.messages, self._started_at = Messages(self.size, self.folds), time.monotonic()

    @property
    def moment(self) -> int:
        return self.messages.moment((self.stopped_at if self.cause else time.monotonic()) - self._started_at)

    def strike(self, cause: str) -> None:
        """`cause` is mismatch or stalled."""
        self.cause, self.stopped_at, self.faults, self.held_dumps = cause, time.monotonic(), self.faults + 1, []
        self.culprit = random.choice(self.nodes).first_rank + CULPRIT
        for node in self.nodes:
            if node.is_prompt:
                asyncio.get_running_loop().call_later(node.lag_s + STILL_AFTER_S, node.report_soon)

    def release_dumps(self) -> None:
        held, self.held_dumps = self.held_dumps or [], None
        for node, command in held:
            node.send_dumps(command)

    def recover(self) -> None:
        self.cause = ""


class Node:
    """One agent with 8 ranks."""

    def __init__(self, job: Job, index: int) -> None:
        self.first_rank, self.link = index * PER_NODE, Link(self._on_message)
        ranks = range(self.first_rank, self.first_rank + PER_NODE)
        self.is_prompt = not job.folds or any(reports_waits_at_once(rank, job.size) for rank in ranks)
        self.lag_s = random.uniform(0, LOOK_EVERY_S)  # until its hooks see the last move
        self.is_accepted = asyncio.Event()
        self._job, self._name, self._tensor_group = job, node_name(index).encode(), job.messages.tensor_group(index)
        self._gap_s, self._moment = 0.0, job.moment
        self._urgent_at = self._stop_reported_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None
        job.nodes.append(self)

    def greet(self) -> None:
        self.link.send(proto.FromAgent(node=self._name, protocol=versions.PROTOCOL).SerializeToString())

    def report_soon(self) -> None:
        delay_s = max(0.0, self._urgent_at + self._gap_s - time.monotonic())
        self._urgent_at = time.monotonic() + delay_s
        self._report_in(delay_s)

    def send_dumps(self, command: proto.Command) -> None:
        dumps = [proto.Dump(rank=rank, data=bytes(DUMP_BYTES)) for rank in command.save_dumps.send]
        self._send_answer(command, dumps=dumps)

    def _report_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._report)

    def _stop(self) -> tuple[int, str, bool, float]:
        """How the node sees the fault. Its ages are rounded, so that nodes can share their messages."""
        job = self._job
        still_s = time.monotonic() - job.stopped_at - self.lag_s
        still_s = math.floor(10 * still_s) / 10 if still_s >= STILL_AFTER_S else 0.0
        return job.moment, job.cause, 0 <= job.culprit - self.first_rank < PER_NODE, still_s

    def _report(self) -> None:
        job, moment = self._job, self._job.moment
        if job.cause and self._stop()[-1]:
            template, self._stop_reported_at = job.messages.stopped(*self._stop()), time.monotonic()
        else:
            template, self._stop_reported_at = job.messages.moving(moment), -math.inf
        parts, self._moment = [template, *job.messages.checks(self._moment, moment)], moment
        self.link.send(b"".join(each.report(self._name) for each in parts))
        job.counts["reports"] += 1
        self._report_in(self._gap_s + remote.report_every_s(self._gap_s))

    def _on_message(self, data: bytes) -> None:
        message = proto.ToAgent.FromString(data)
        self._gap_s = message.report_gap_s or self._gap_s
        if not self.is_accepted.is_set():
            self.is_accepted.set()
            self._send(self._job.messages.greeting)
            self._report_in(random.uniform(0, self._gap_s + remote.report_every_s(self._gap_s)))
        if message.HasField("command"):
            self._execute(message.command)

    def _execute(self, command: proto.Command) -> None:
        job, messages = self._job, self._job.messages
        kind = next((each.name for each, _ in command.ListFields() if each.name != "id"), "")
        job.counts[kind] += 1
        if kind == "look" and job.cause:
            is_news = time.monotonic() - self._stop_reported_at >= 2 * self._gap_s or self._stop()[2]
            look = command.look
            self._send(messages.look(*self._stop(), job.faults, look.detail, _slots(look), is_news), command.id)
        elif kind in ("sample", "profile"):
            delay_s = command.profile.seconds
            asyncio.get_running_loop().call_later(delay_s, self._send, getattr(messages, kind), command.id)
        elif kind == "read_calls":
            self._send(messages.calls(_slots(command.read_calls), command.read_calls.max_entries), command.id)
        elif kind == "save_dumps" and job.held_dumps is not None:
            job.held_dumps.append((self, command))
        elif kind == "save_dumps":
            self.send_dumps(command)
        else:
            self._send_answer(command, printed=kind == "notice")

    def _send(self, template: Template, answers: int = 0) -> None:
        self.link.send(template.message(self._name, self.first_rank, self._tensor_group, answers))

    def _send_answer(self, command: proto.Command, **parts) -> None:
        self.link.send(proto.FromAgent(answer=proto.Answer(id=command.id, **parts)).SerializeToString())


def _slots(request) -> tuple[int, ...]:
    return tuple(sorted(int(process[-1]) for process in request.processes))
