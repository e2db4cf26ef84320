"""The agent's side of the actions in Slurm. It runs `scontrol`, only ever on the job that the kernel puts a rank in.

Each action first reads the job's state, so asking for it twice does it once.
"""

import asyncio
import contextlib
import os
import re
import time
from typing import NamedTuple

from stallwatch.agent.core import Agent
from stallwatch.agent.extension import Extension
from stallwatch.agent.ranks.state import Rank
from stallwatch.model.cluster import Answer, SlurmRequest
from stallwatch.model.recovery import ActionKind
from stallwatch.model.text import listed, printable

REQUEST_S = 40.0
MAX_COMMENT = 1000
_POLL_S = 0.5
_CLOCK_SLACK_S = 2.0
_NODE_NAME = re.compile(r"\w[\w.-]*")
_OUR_NOTE = re.compile(r"(; )?stallwatch: .*")
_HAS_FAILED = ("FAILED", "NODE_FAIL")
# Requeueing signals every process of the job. Under `stallwatch run` that includes these commands.
_IGNORING_SIGTERM = ("/bin/sh", "-c", 'trap "" TERM; exec "$@"', "sh")


class SlurmError(Exception):
    """Slurm has refused, or the job is not one to act on. The message is a sentence."""


class _Job(NamedTuple):
    """One line of `squeue`, in the order of `_FORMAT`."""

    raw_id: str
    id: str  # with its index, for a task of an array. One task's raw id also stands for the whole array.
    uid: str
    state: str
    start: str
    nodes: str
    excluded: str
    comment: str


_FORMAT = "%A|%i|%U|%T|%S|%N|%x|%k"


class SlurmControl(Extension):
    """The agent extension that notes, requeues and drains."""

    name = "slurm"

    def __init__(self, agent: Agent, requeues: bool, drains: bool) -> None:
        wanted = {ActionKind.SLURM_NOTE: True, ActionKind.SLURM_REQUEUE: requeues, ActionKind.SLURM_DRAIN: drains}
        self.offered = tuple(kind.value for kind, is_wanted in wanted.items() if is_wanted)
        self._agent = agent
        self._one_at_a_time = asyncio.Lock()

    async def execute(self, request: SlurmRequest) -> Answer:
        """It goes on if the connection breaks, as a requeue must not be left without its exclusion."""
        return await asyncio.shield(self._agent.tasks.start("slurm", self._answer(request)))

    async def drain(self) -> None:
        async with self._one_at_a_time:
            pass

    async def _answer(self, request: SlurmRequest) -> Answer:
        try:
            async with self._one_at_a_time:
                return Answer(succeeded=True, detail=await asyncio.wait_for(self._carry_out(request), REQUEST_S))
        except SlurmError as error:
            return Answer(detail=str(error))
        except asyncio.TimeoutError:
            return Answer(detail=f"Slurm has not finished within {REQUEST_S:g} s.")

    async def _carry_out(self, request: SlurmRequest) -> str:
        rank = next((x for x in self._agent.ranks.select(request.processes) if x.identity.slurm_job), None)
        if rank is None or request.action not in self.offered:
            raise SlurmError(f"The agent on {self._agent.name} knows no such job, or is not set to do this.")
        note = printable(request.note, 200)
        if request.action == ActionKind.SLURM_DRAIN:
            return await self._drain_node(note)
        if request.action == ActionKind.SLURM_REQUEUE:
            return await self._requeue(rank, request.nodes)
        job = await _read(rank)
        theirs = _OUR_NOTE.sub("", job.comment)[:MAX_COMMENT]
        await _run("scontrol", "update", f"JobId={job.id}", f"Comment={theirs}{'; ' * bool(theirs)}{note}")
        return f"The comment of Slurm job {job.id} names the incident."

    async def _drain_node(self, note: str) -> str:
        node, fitness = self._agent.name, self._agent.extension_runner.fitness()
        if not fitness.faults or not _NODE_NAME.fullmatch(node) or node.upper() == "ALL":
            raise SlurmError(f"{node} is not known to be unfit, or is not the name of one node.")
        await _run("scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={note}: {fitness.summary[:300]}")
        return f"{node} is drained."

    async def _requeue(self, rank: Rank, faulty: tuple[str, ...]) -> str:
        while (job := await _read(rank)).state == "COMPLETING":  # which hides whether it failed or was cancelled
            await asyncio.sleep(_POLL_S)
        started_at = time.time() - rank.process.age_s
        if job.state != "PENDING":
            if job.start.isdecimal() and int(job.start) > started_at + _CLOCK_SLACK_S:
                return f"Slurm job {job.id} has already been started again."
            if job.state not in ("RUNNING", *_HAS_FAILED):
                raise SlurmError(f"Slurm job {job.id} is {job.state.lower()}, so it is not requeued.")
            if any(self._is_neighbour(other, rank) for other in self._agent.ranks.running()):
                raise SlurmError(f"Slurm job {job.id} also runs other training jobs, so it is not requeued.")
            # The nodes can be changed only while the job is pending, and Slurm keeps it so for a while.
            await _run("scontrol", "requeue", job.id)
        if not (nodes := [node for node in faulty if _NODE_NAME.fullmatch(node)]):
            return f"Slurm job {job.id} is requeued."
        excluded = ",".join(filter(None, (job.excluded, *nodes)))
        try:
            await _run("scontrol", "update", f"JobId={job.id}", f"ExcNodeList={excluded}")
        except SlurmError as error:
            raise SlurmError(f"Slurm job {job.id} is requeued, but may get {listed(nodes)} again. {error}") from None
        return f"Slurm job {job.id} is requeued without {listed(nodes)}."

    @staticmethod
    def _is_neighbour(other: Rank, rank: Rank) -> bool:
        """Whether it is of another training job in the same allocation, and not of this job's next attempt."""
        own, theirs = rank.identity, other.identity
        is_same_job = theirs.job_id == own.job_id or (rank.launcher is not None and other.launcher == rank.launcher)
        return theirs.slurm_job == own.slurm_job and theirs.confirmed and not is_same_job


async def _read(rank: Rank) -> _Job:
    wanted = rank.identity.slurm_job
    lines = await _run("squeue", "--noheader", "--states=all", f"--jobs={wanted}", f"--format={_FORMAT}")
    for line in lines.splitlines():
        fields = ["" if each == "(null)" else each for each in line.split("|", len(_Job._fields) - 1)]
        if len(fields) == len(_Job._fields) and (job := _Job(*fields)).raw_id == wanted:
            if job.uid != str(rank.process.uid):
                raise SlurmError(f"Slurm job {job.id} belongs to another user than its ranks.")
            return job
    raise SlurmError(f"Slurm does not know job {wanted}.")


async def _run(*command: str) -> str:
    """Returns the command's output. Raises SlurmError."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        child = await asyncio.create_subprocess_exec(
            *_IGNORING_SIGTERM,
            *command,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env={**environment, "SLURM_TIME_FORMAT": "%s"},
        )
    except OSError as error:
        raise SlurmError(f"Cannot run {command[0]}: {error.strerror}.") from None
    try:
        output, errors = await child.communicate()
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
    if child.returncode:
        why = printable((errors or output).decode(errors="replace").strip(), 300)
        raise SlurmError(f"`{' '.join(command[:2])}` has failed: {why}.")
    return output.decode(errors="replace")
