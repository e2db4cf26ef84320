"""Simulated nodes: the ranks are made up, but they reach the coordinator through the agent's own link.

A job is tensor parallel within each node and data parallel across nodes, on NCCL. Each step has one collective in each
of a rank's three groups, and a fault strikes in the last of them, which spans the world. They test the coordinator
alone: what a real agent does with a command is tested in tests/agent and tests/scenarios.
"""

import asyncio
import contextlib
import functools
import hashlib
import random
import time
from dataclasses import dataclass, field

from stallwatch.agent.uplink.remote import RemoteUplink
from stallwatch.diagnosis.digests import BLOCK
from stallwatch.model.cluster import Answer, Digest, Dump, NodeReport, RankIdentity, RankStack, RankStatus, WaitShare
from stallwatch.model.collectives import Call, Entry, Group, GroupState, Shape
from stallwatch.model.evidence import Exit, RankEvidence
from stallwatch.model.frames import Frame
from stallwatch.model.heartbeat import HEARTBEAT_S, SequenceCounter
from stallwatch.model.ranks import Members
from stallwatch.wire.credentials import Credentials

TIMEOUT_S = 600.0
BUFFER = 2000  # entries that a rank remembers
_TORCH = tuple(Frame("/venv/lib/python3.11/site-packages/torch/nn/modules/module.py", n, "call") for n in range(10))
USUAL_STACK = (*_TORCH, Frame("/srv/train.py", 33, "train_step"), Frame("/srv/train.py", 80, "<module>"))
CULPRIT_STACK = (Frame("/srv/metrics.py", 25, "compute"), Frame("/srv/train.py", 82, "<module>"))
_USUAL_CALL = Call("all_reduce", (Shape((4096,)),), (Shape((4096,)),), "bfloat16")
_WRONG_CALL = Call("all_gather", (Shape((2,)),), (Shape((16,)),), "float32")
_PLACE = USUAL_STACK[-2]


@dataclass
class Job:
    name: str = "simulated"
    nodes: int = 2
    per_node: int = 2
    dump_bytes: int = 100
    stall_after: float = 0.0
    attempt: int = 0
    owner_uid: int | None = None
    cause: str = ""
    culprit: int = -1
    started_at: float = field(default_factory=time.monotonic)
    stopped_at: float | None = None
    ended_at: float | None = None
    members: list = field(default_factory=list)

    @property
    def size(self):
        return self.nodes * self.per_node

    @functools.cached_property
    def id(self):
        return hashlib.sha256(self.name.encode()).hexdigest()[:12]

    @property
    def step(self):
        return 1000 + int(10 * ((self.stopped_at or time.monotonic()) - self.started_at))

    def strike(self, cause, culprit):
        """`cause` is mismatch, stalled or exited. Each node notices with its ranks' next heartbeat but one."""
        self.cause, self.culprit, self.stopped_at = cause, culprit, time.monotonic()
        for node in self.members:
            asyncio.get_running_loop().call_later(HEARTBEAT_S * (1 + random.random()), node.news.set)

    def recover(self):
        self.cause, self.culprit, self.stopped_at = "", -1, None

    def end(self):
        self.ended_at = time.monotonic()


@functools.lru_cache(maxsize=16)
def _counters(step, is_late):
    return SequenceCounter(step), SequenceCounter(step), SequenceCounter(step - is_late)


class Node:
    def __init__(self, job, index, address, credentials=Credentials()):  # noqa: B008
        self.job, self.name = job, f"{job.name}-{index}"
        self.ranks = range(index * job.per_node, (index + 1) * job.per_node)
        self.link = RemoteUplink(self, address, credentials)
        self.news = asyncio.Event()
        self.responsive = asyncio.Event()  # clear it to leave commands unanswered
        self.sends_dumps = asyncio.Event()
        self.answers_aborts = asyncio.Event()
        self.answers_aborts.set()
        self.responsive.set()
        self.sends_dumps.set()
        self.commands = []
        self.kept = {}
        self.reports = 0
        self._is_known = False
        world = Group("0", "nccl", Members((range(job.size),)), "default_pg", TIMEOUT_S)
        tensor = Group(f"t{index}", "nccl", Members((self.ranks,)), "tensor", TIMEOUT_S)
        self._groups = {
            rank: (
                tensor,
                Group(f"d{n}", "nccl", Members((range(n, job.size, job.per_node),)), "data", TIMEOUT_S),
                world,
            )
            for n, rank in enumerate(self.ranks)
        }
        job.members.append(self)

    def resend(self):
        self._is_known = False
        self.news.set()

    def report(self):
        is_new, self._is_known = not self._is_known, True
        self.reports += 1
        return NodeReport(tuple(self.status(rank, is_new, is_new) for rank in self.ranks))

    async def run(self):
        """Reports as the agent does."""
        link = asyncio.create_task(self.link.run())
        try:
            while True:
                timer = asyncio.get_running_loop().call_later(self.link.report_every_s, self.news.set)
                await self.news.wait()
                timer.cancel()
                self.news.clear()
                if self.link.connected:
                    await self.link.report(self.report())
                await asyncio.sleep(self.link.report_gap_s)
        finally:
            link.cancel()
            await asyncio.wait([link])

    async def execute(self, command):
        self.commands = [*self.commands[-15:], command]
        await self.responsive.wait()
        if command.look:
            ranks = self._chosen(command.look.processes)
            statuses = tuple(self.status(rank, False, False) for rank in ranks)
            return Answer(command.id, statuses, tuple(self._evidence(rank, command.look) for rank in ranks))
        if command.read_stacks:
            stacks = (RankStack(rank, self._stack(rank)) for rank in self._chosen(command.read_stacks.processes))
            return Answer(command.id, stacks=tuple(stacks))
        if command.resend:
            self.resend()
        if command.abort:
            await self.answers_aborts.wait()
        if command.sample:
            return Answer(command.id, digests=self._digests())
        if order := command.save_dumps:
            self.kept.setdefault(order.name, set()).update(self._chosen(order.processes))
            await self.sends_dumps.wait()
            ranks = sorted(self.kept[order.name].intersection(order.send))
            return Answer(command.id, dumps=tuple(Dump(x, str(x).encode().ljust(self.job.dump_bytes)) for x in ranks))
        return Answer(command.id, kept_dumps=tuple(self.kept.get(command.find_dumps, ())))

    def status(self, rank, with_identity=True, with_groups=True):
        job, now = self.job, time.monotonic()
        step, is_late = job.step, self._is_late(rank)
        still_s = now - job.stopped_at if job.stopped_at else 0.0
        died_at = job.stopped_at if is_late and job.cause == "exited" else job.ended_at
        waiting = bool(job.cause) and not is_late and not died_at
        age_s = now - job.started_at
        identity = None
        if with_identity:
            facts = {"age_s": age_s, "stall_after": job.stall_after, "owner_uid": job.owner_uid}
            identity = RankIdentity(job.id, job.name, rank, job.size, rank, **facts)
        return RankStatus(
            process=f"{job.id[:8]}-{job.attempt}-{rank}",
            identity=identity,
            groups_changed=with_groups,
            groups=self._groups[rank] if with_groups else (),
            counters=_counters(step, is_late),
            generation=1,
            progress=3 * step - is_late,
            still_s=still_s,
            idle_s=still_s,
            waiting=waiting,
            waited_s=still_s * waiting,
            timeout_s=TIMEOUT_S * waiting,
            failed=bool(died_at and job.cause),
            ended=bool(died_at),
            ended_s=now - died_at if died_at else 0.0,
            pace=WaitShare(int(age_s / HEARTBEAT_S), int(age_s / HEARTBEAT_S / 4), _PLACE),
            place=CULPRIT_STACK[0] if rank == job.culprit else _PLACE,
        )

    def _stack(self, rank):
        return CULPRIT_STACK if rank == self.job.culprit else USUAL_STACK

    def _is_late(self, rank):
        return rank == self.job.culprit and self.job.cause != "mismatch"

    def _chosen(self, processes):
        return [int(process.rpartition("-")[2]) for process in processes]

    def _evidence(self, rank, look):
        job, step, is_late = self.job, self.job.step, self._is_late(rank)
        is_culprit, frames = rank == job.culprit, USUAL_STACK if look.detail else ()
        end = 3 * step + 3 - is_late
        entries = [Entry(n % 3, n // 3, _USUAL_CALL, True, n, frames) for n in range(end - look.max_entries, end)]
        if job.cause and not is_late:
            entries[-1] = entries[-1]._replace(done=False)
            if is_culprit:
                entries[-1] = entries[-1]._replace(call=_WRONG_CALL, frames=CULPRIT_STACK if look.detail else ())
        groups = self._groups[rank]
        still_s = time.monotonic() - job.stopped_at if job.stopped_at else 0.0
        return RankEvidence(
            rank,
            self.name,
            generation=1,
            groups=tuple(GroupState(group, step - (is_late and group is groups[2])) for group in groups),
            groups_created=1 + job.nodes + job.per_node,
            entries=tuple(entries),
            stack=CULPRIT_STACK if is_culprit else USUAL_STACK,
            exit=Exit(-1, 9, still_s) if is_culprit and job.cause == "exited" else None,
            still_s=still_s,
            idle_s=still_s,
        )

    def _digests(self):
        last = self.job.step // BLOCK * BLOCK
        positions = tuple(range(last - BUFFER // 3 // BLOCK * BLOCK, last, BLOCK))
        checksums = tuple(position * 2654435761 % (1 << 32) for position in positions)
        groups = {group for groups in self._groups.values() for group in groups}
        return tuple(Digest(group, positions, checksums) for group in groups)


@contextlib.asynccontextmanager
async def joined(*nodes):
    tasks = [asyncio.create_task(node.run()) for node in nodes]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
