"""Writes the coordinator's messages into the logs of this node's jobs.

A rank's hook writes them if it can. If the ranks are frozen or dead, the agent does.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from stallwatch.agent.job_log.borrowed import BorrowedStderr, name_of_stderr
from stallwatch.agent.ranks.process import name_and_parent
from stallwatch.agent.ranks.state import Rank
from stallwatch.agent.ranks.table import RankTable
from stallwatch.agent.tasks import BackgroundTasks
from stallwatch.model.cluster import Notice
from stallwatch.model.heartbeat import Hello, Say, ToHook
from stallwatch.runtime.supervisor import Supervisor
from stallwatch.runtime.worker import Worker, WorkerBusy

log = logging.getLogger(__name__)

HOOK_S = 1.0  # for a hook to write a message
DISK_S = 2.0
KEEP_AFTER_FAILURE_S = 5.0  # the verdict on a dead job comes within this time
COORDINATOR_GRACE_S = 15.0
MAX_HOOKS_TRIED = 2
MAX_REMEMBERED_NOTICES = 1024
_TRANSIT_S = 0.3  # for a hook's acknowledgement to arrive
_FIRST_PROTOCOL_WITH_SAY = 2
_OUTAGE = "is not watched for now: the agent cannot reach its coordinator. Run `stallwatch doctor` on the node."
_OUTAGE_OVER = "is watched again: the agent has reached its coordinator."


@dataclass
class _RankLog:
    """How to reach the log of one rank."""

    name: str  # of its standard error
    launcher_pid: int
    hook_can_say: bool
    knows_of_outage: bool = False


class JobLogs:
    """The logs of all jobs on this node."""

    def __init__(self, ranks: RankTable, tasks: BackgroundTasks, supervisor: Supervisor) -> None:
        # Set where the agent's own standard error is the job's log, as under `stallwatch run`.
        self.write_own: Callable[[str], None] | None = None
        self._ranks, self._tasks = ranks, tasks
        self._disk = supervisor.add_worker(Worker("job_log_disk", threads=4))
        self._logs: WeakKeyDictionary[Rank, _RankLog] = WeakKeyDictionary()
        self._kept: dict[str, asyncio.Task[BorrowedStderr]] = {}  # by the id of a job that has just failed
        self._unacknowledged: dict[tuple[Rank, int], asyncio.Future[None]] = {}
        self._notices: dict[str, asyncio.Task[bool]] = {}  # by key, oldest first
        self._last_id = 0

    def on_attach(self, rank: Rank, hello: Hello) -> None:
        _, parent = name_and_parent(rank.process.pid) or ("", 0)
        can_say = hello.protocol >= _FIRST_PROTOCOL_WITH_SAY
        self._logs[rank] = _RankLog(name_of_stderr(rank.process.pid), parent, can_say)

    def on_printed(self, rank: Rank, say_id: int) -> None:
        if (acknowledged := self._unacknowledged.get((rank, say_id))) and not acknowledged.done():
            acknowledged.set_result(None)

    def on_failure(self, rank: Rank) -> None:
        """The launcher is about to end the other ranks and exit, so its log is borrowed now, for the verdict."""
        if self.write_own is None and (job_id := rank.identity.job_id) not in self._kept:
            peers = [each for each in self._ranks.running() if each.identity.job_id == job_id]
            self._kept[job_id] = self._tasks.start("job_log", self._borrow([rank, *peers]))
            asyncio.get_running_loop().call_later(KEEP_AFTER_FAILURE_S, self._give_back, job_id)

    async def write_once(self, ranks: list[Rank], notice: Notice) -> bool:
        """As `write`. A coordinator sends a notice again if it has not heard what became of it."""
        if notice.key and notice.key in self._notices and await asyncio.shield(self._notices[notice.key]):
            return True
        writing = self._notices[notice.key] = asyncio.create_task(self.write(ranks, notice.text))
        if len(self._notices) > MAX_REMEMBERED_NOTICES:
            del self._notices[next(iter(self._notices))]
        return await writing

    async def write(self, ranks: list[Rank], text: str) -> bool:
        """Writes the text once, through one of these ranks of a job. Returns whether that worked."""
        if self.write_own:
            self.write_own(text)
            return True
        able = [x for x in ranks if x.send and x.exit is None and not x.is_silent and self._logs[x].hook_can_say]
        for rank in able[:MAX_HOOKS_TRIED]:
            if await self._ask_hook(rank, text):
                return True
        if not ranks:
            return False
        kept = self._kept.get(ranks[0].identity.job_id)
        borrowed = await (asyncio.shield(kept) if kept else self._borrow(ranks))
        try:
            return await self._disk.run(partial(borrowed.write, text), DISK_S)
        except WorkerBusy as error:
            log.debug("cannot write to the log of %s: %s", ranks[0], error)
            return False
        finally:
            if not kept:
                self._close(borrowed)

    def note_connection(self, disconnected_s: float) -> None:
        """Tells each job when it has lost the coordinator, without which there are no verdicts, and when it is back."""
        is_out = disconnected_s > COORDINATOR_GRACE_S
        for rank in self._ranks.running():
            if rank.identity.rank == 0 and rank.identity.confirmed and self._logs[rank].knows_of_outage != is_out:
                self._logs[rank].knows_of_outage = is_out
                news = _OUTAGE if is_out else _OUTAGE_OVER
                self._tasks.start("job_log", self.write([rank], f"stallwatch: job {rank.identity.job} {news}"))

    async def _ask_hook(self, rank: Rank, text: str) -> bool:
        self._last_id += 1
        key = rank, self._last_id
        acknowledged = self._unacknowledged[key] = asyncio.get_running_loop().create_future()
        try:
            if rank.send:
                rank.send(ToHook(say=Say(self._last_id, text, time.time() + HOOK_S)))
                await asyncio.wait([acknowledged], timeout=HOOK_S + _TRANSIT_S)
            return acknowledged.done()
        finally:
            del self._unacknowledged[key]

    async def _borrow(self, ranks: list[Rank]) -> BorrowedStderr:
        first, uid = self._logs[ranks[0]], ranks[0].process.uid
        pids = [*(rank.process.pid for rank in ranks if rank.exit is None), first.launcher_pid]
        try:
            return await self._disk.run(lambda: BorrowedStderr(pids, uid, first.name), DISK_S)
        except WorkerBusy:
            return BorrowedStderr([], uid, first.name)

    def _give_back(self, job_id: str) -> None:
        borrowing = self._kept.pop(job_id)
        if borrowing.done() and not borrowing.cancelled():
            self._close(borrowing.result())

    def _close(self, borrowed: BorrowedStderr) -> None:
        with contextlib.suppress(WorkerBusy):  # it then closes itself when it is collected
            self._disk.submit(borrowed.close)
