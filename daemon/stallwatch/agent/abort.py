"""Ends ranks, and then their child processes: SIGTERM first, and SIGKILL for those that remain."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Sequence

from stallwatch.agent.job_log.root_cause import RootCauses
from stallwatch.agent.ranks.process import Process
from stallwatch.agent.ranks.process_tree import ProcessScanner
from stallwatch.agent.ranks.state import Rank
from stallwatch.agent.tasks import BackgroundTasks
from stallwatch.model.ranks import name_ranks

log = logging.getLogger(__name__)

KILL_AFTER_S = 5.0  # the time between SIGTERM and SIGKILL
MAX_CHILDREN = 512  # of all ranks in one abort; each takes a descriptor
_POLL_S = 0.05


class RankEnder:
    """Carries out the abort command on this node."""

    def __init__(self, scanner: ProcessScanner, root_causes: RootCauses, tasks: BackgroundTasks) -> None:
        self.has_aborted = False  # whether an abort has sent a signal to any rank
        self._scanner, self._root_causes, self._tasks = scanner, root_causes, tasks
        self._unfinished: set[asyncio.Task[None]] = set()

    async def abort(self, ranks: list[Rank]) -> tuple[int, ...]:
        """Returns after SIGTERM, with the ranks that the agent is not permitted to signal."""
        ranks = [rank for rank in ranks if rank.exit is None]
        forbidden = [rank for rank in ranks if not _send(rank.process, 0)]
        if forbidden:
            log.warning(
                "abort: the agent is not permitted to end %s; run it as the job's user, or give it CAP_KILL",
                _describe(forbidden),
            )
        if ranks := [rank for rank in ranks if rank not in forbidden]:
            await asyncio.gather(*map(self._root_causes.before_abort, ranks))
            children = await self._children_of(ranks)  # once a rank is dead, nothing shows whose they were
            self.has_aborted = True
            _terminate([rank.process for rank in ranks])
            log.info("abort: sent SIGTERM to %s", _describe(ranks))
            task = self._tasks.start("aborting", self._finish(ranks, children))
            self._unfinished.add(task)
            task.add_done_callback(self._unfinished.discard)
        return tuple(sorted(rank.identity.rank for rank in forbidden))

    async def drain(self) -> None:
        if self._unfinished:
            await asyncio.wait(self._unfinished)

    async def _children_of(self, ranks: list[Rank]) -> list[Process]:
        uid, children = ranks[0].process.uid, []
        for pid in (await self._scanner.descendants([rank.process.pid for rank in ranks]))[:MAX_CHILDREN]:
            with contextlib.suppress(OSError):
                child = Process(pid, uid)
                # The scan is a moment old, and the pid may be another process's by now.
                if any(child.descends_from(rank.process.pid) for rank in ranks) and _belongs_to(pid, uid):
                    children.append(child)
                else:
                    child.close()
        return children

    async def _finish(self, ranks: list[Rank], children: list[Process]) -> None:
        """The children come last, because a rank may need them to save a checkpoint."""
        try:
            if await _kill_after_grace([rank.process for rank in ranks]):
                log.info("abort: sent SIGKILL to what remained of %s", _describe(ranks))
            _terminate(children)
            await _kill_after_grace(children)
        finally:
            for child in children:
                child.close()


def _terminate(processes: list[Process]) -> None:
    for process in processes:
        _send(process, signal.SIGTERM)
        _send(process, signal.SIGCONT)  # a stopped process handles SIGTERM only after this


async def _kill_after_grace(processes: list[Process]) -> bool:
    """Returns whether any process had to be killed."""
    for _ in range(round(KILL_AFTER_S / _POLL_S)):
        if not (processes := [process for process in processes if process.is_alive()]):
            return False
        await asyncio.sleep(_POLL_S)
    for process in processes:
        _send(process, signal.SIGKILL)
    return True


def _send(process: Process, number: int) -> bool:
    """Returns whether the agent is permitted to. Signal 0 only checks that."""
    try:
        process.send_signal(number)
    except PermissionError:
        return False
    return True


def _belongs_to(pid: int, uid: int) -> bool:
    try:
        return os.stat(f"/proc/{pid}").st_uid == uid
    except OSError:
        return False


def _describe(ranks: Sequence[Rank]) -> str:
    """Such as 'ranks 0-3 of job train'. One command is always about one job."""
    return f"{name_ranks(sorted(rank.identity.rank for rank in ranks))} of job {ranks[0].identity.job}"
