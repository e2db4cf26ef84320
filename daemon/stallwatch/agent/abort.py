"""Ends ranks, and then their child processes: SIGTERM first, and SIGKILL for those that remain.

Where the job must not start again on these nodes, it ends their launcher too.
"""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Sequence
from weakref import WeakSet

from stallwatch.agent.job_log.root_cause import RootCauses
from stallwatch.agent.ranks.origin import Launcher
from stallwatch.agent.ranks.process import Process
from stallwatch.agent.ranks.process_tree import ProcessScanner
from stallwatch.agent.ranks.state import Rank
from stallwatch.agent.tasks import BackgroundTasks
from stallwatch.model.cluster import Abort
from stallwatch.model.ranks import name_ranks
from stallwatch.model.recovery import Action
from stallwatch.settings.recovery import DEFAULT_GRACE_S

log = logging.getLogger(__name__)

MAX_CHILDREN = 512  # of all ranks in one abort; each takes a descriptor
_POLL_S = 0.05


class RankEnder:
    """Carries out the abort command on this node."""

    def __init__(self, scanner: ProcessScanner, root_causes: RootCauses, tasks: BackgroundTasks) -> None:
        self.has_aborted = False  # whether a plain abort has sent a signal to any rank
        self.action: Action | None = None  # under `recover`: what was decided about the latest attempt
        self._scanner, self._root_causes, self._tasks = scanner, root_causes, tasks
        self._unfinished: set[asyncio.Task[None]] = set()
        self._signalled: WeakSet[Rank] = WeakSet()
        self._latest: Process | None = None  # of the ranks that have started

    def on_new_rank(self, rank: Rank) -> None:
        """A new attempt has begun, so how the job ends is open again."""
        self._latest = rank.process
        if self.action is Action.RETRY or not any(rank.launcher == x.launcher is not None for x in self._signalled):
            self.action = None

    async def abort(self, ranks: list[Rank], order: Abort) -> tuple[int, ...]:
        """Returns after SIGTERM, with the ranks that the agent is not permitted to signal. A repeat sends nothing."""
        action = next((each for each in Action if each == order.action), None)
        forbidden = [rank for rank in ranks if rank.exit is None and not _send(rank.process, 0)]
        if forbidden:
            log.warning(
                "abort: the agent is not permitted to end %s; run it as the job's user, or give it CAP_KILL",
                _describe(forbidden),
            )
        ranks = [rank for rank in ranks if rank not in forbidden and rank not in self._signalled]
        self._signalled.update(ranks)
        if action and ranks and not (action is Action.RETRY and self._has_restarted(ranks)):
            self.action = action
        live = [rank for rank in ranks if rank.exit is None]
        await asyncio.gather(*map(self._root_causes.before_abort, live))
        children = await self._children_of(live) if live else []  # once a rank is dead, nothing shows whose they were
        # The launcher comes first, or it would start the ranks again.
        ended = _end_launchers(ranks) if action in (Action.STOP, Action.REPLACE_NODE) else set()
        if live:
            self.has_aborted = self.has_aborted or action is None
            _terminate([rank.process for rank in live if rank.launcher not in ended])
            log.info("abort: sent SIGTERM to %s", _describe(live))
            through_launcher = [rank for rank in live if rank.launcher in ended]
            finishing = self._finish(live, through_launcher, children, order.grace_s or DEFAULT_GRACE_S)
            task = self._tasks.start("aborting", finishing)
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

    def _has_restarted(self, ranks: list[Rank]) -> bool:
        """After a crash, the launcher may be quicker than the verdict."""
        return self._latest is not None and self._latest.age_s < min(rank.process.age_s for rank in ranks) - _POLL_S

    async def _finish(self, ranks: list[Rank], indirect: list[Rank], children: list[Process], grace_s: float) -> None:
        """The children come last, because a rank may need them to save a checkpoint.

        The `indirect` ranks get SIGTERM from their launcher. A second one could interrupt their handler.
        """
        try:
            for rank in indirect:
                _send(rank.process, signal.SIGCONT)
            if await _kill_after_grace([rank.process for rank in ranks], grace_s):
                log.info("abort: sent SIGKILL to what remained of %s", _describe(ranks))
            _terminate(children)
            await _kill_after_grace(children, DEFAULT_GRACE_S)
        finally:
            for child in children:
                child.close()


def _terminate(processes: list[Process]) -> None:
    for process in processes:
        _send(process, signal.SIGTERM)
        _send(process, signal.SIGCONT)  # a stopped process handles SIGTERM only after this


def _end_launchers(ranks: list[Rank]) -> set[Launcher]:
    """Returns those that were sent SIGTERM. A launcher passes it on to its ranks, and exits."""
    ended = set()
    for launcher, uid in {(rank.launcher, rank.process.uid) for rank in ranks if rank.launcher}:
        with contextlib.suppress(OSError), contextlib.closing(Process(launcher.pid, uid)) as process:
            if process.key == launcher.key and _send(process, 0):
                _terminate([process])
                ended.add(launcher)
    return ended


async def _remaining(processes: list[Process], seconds: float) -> list[Process]:
    """Waits for the processes to end, and returns those that have not."""
    for _ in range(round(seconds / _POLL_S)):
        if not (processes := [process for process in processes if process.is_alive()]):
            break
        await asyncio.sleep(_POLL_S)
    return processes


async def _kill_after_grace(processes: list[Process], grace_s: float) -> bool:
    """Returns whether any process had to be killed."""
    remaining = await _remaining(processes, grace_s)
    for process in remaining:
        _send(process, signal.SIGKILL)
    return bool(remaining)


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
