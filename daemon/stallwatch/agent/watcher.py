"""Watches ranks from outside: notices their exits, and checks those that make no progress for signs of work."""

import asyncio
import logging
import signal
from collections.abc import Callable
from weakref import WeakValueDictionary

from stallwatch.agent.inspection.inspector import Inspector
from stallwatch.agent.kernel.reader import KernelReader
from stallwatch.agent.kernel.remains import LastCallMemory, MemoryEvents
from stallwatch.agent.kernel.system_calls import CallKind
from stallwatch.agent.kernel.traffic import Children
from stallwatch.agent.ranks.error_log import ErrorLogs
from stallwatch.agent.ranks.process_tree import ProcessScanner
from stallwatch.agent.ranks.rhythm import Rhythm
from stallwatch.agent.ranks.state import Rank
from stallwatch.agent.ranks.table import RankTable
from stallwatch.agent.tasks import BackgroundTasks
from stallwatch.agent.uplink.reporter import Reporter, Uplink
from stallwatch.model.evidence import Exit
from stallwatch.model.heartbeat import ToHook
from stallwatch.model.vocabulary import ENDING_SIGNALS, Awaits, Phase
from stallwatch.runtime.supervisor import Supervisor

log = logging.getLogger(__name__)

TICK_S = 1.0
KEEP_ENDED_S = 180.0  # how long a connected coordinator has to ask about a rank that has ended
PRESERVE_S = 1.0  # shorter than the time for which a hook waits for its exit report to be acknowledged
_EXIT_POLLS, _EXIT_POLL_S = 10, 0.02


class RankWatcher:
    """Finds out what hooks cannot report: that a process has ended, is stopped, or works without making progress."""

    def __init__(
        self,
        ranks: RankTable,
        inspector: Inspector,
        scanner: ProcessScanner,
        reporter: Reporter,
        supervisor: Supervisor,
        tasks: BackgroundTasks,
        clock: Callable[[], float],
    ) -> None:
        self._ranks, self._inspector, self._scanner, self._reporter = ranks, inspector, scanner, reporter
        self._tasks, self._clock = tasks, clock
        self._error_logs = ErrorLogs(supervisor)
        self._disconnected_at = 0.0  # the last tick without a coordinator
        self._connected_at = clock()
        self._silent: set[Rank] = set()
        self._kernel = KernelReader(supervisor, "traffic_sampling")
        self._rhythms: WeakValueDictionary[str, Rhythm] = WeakValueDictionary()  # by job
        self._last_calls: dict[Rank, LastCallMemory] = {}
        # As the kernel showed at the last check.
        self._reading_from_children: set[Rank] = set()
        self._sleeping: set[Rank] = set()
        self.on_exit: Callable[[Rank, Exit], None] = lambda rank, end: None  # called as early as possible
        self.on_tick: Callable[[float], None] = lambda disconnected_s: None

    def start_watching(self, rank: Rank) -> None:
        self._tasks.start("error_log_opening", self._error_logs.open(rank))
        rank.work.rhythm = self._rhythms.setdefault(rank.identity.job_id, rank.work.rhythm)
        rank.memory = MemoryEvents(rank.process.cgroup())
        if rank.process.pidfd is not None:
            asyncio.get_running_loop().add_reader(rank.process.pidfd, self._on_exit, rank)

    def keep_last_call(self, rank: Rank) -> None:
        """Opens the memory with the rank's latest call, because /proc no longer leads to it once the rank has died."""
        if rank.heartbeat.last_call_fd > 0 and rank not in self._last_calls and rank.exit is None:
            self._last_calls[rank] = LastCallMemory(rank.process.descriptor_path(rank.heartbeat.last_call_fd))

    async def run(self, uplink: Uplink) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            await self.tick(uplink.connected)

    async def tick(self, is_connected: bool) -> None:
        """Checks every rank once."""
        if is_connected:
            self._connected_at = self._clock()
        else:
            self._disconnected_at = self._clock()
        self.on_tick(self._clock() - self._connected_at)
        for rank in self._ranks:
            if rank.exit:
                if self._clock() - max(rank.ended_at, self._disconnected_at) > KEEP_ENDED_S:
                    self._ranks.forget(rank)
            elif rank.process.pidfd is None and not rank.process.is_alive():
                self._on_exit(rank)
        self._log_silence()
        await self._check_for_work([rank for rank in self._ranks.running() if rank.still_s >= TICK_S])

    async def record_exits(self) -> None:
        """Records every exit that has not been recorded yet."""
        await asyncio.gather(*(self._on_exit(x) for x in self._ranks.running() if not x.process.is_alive()))

    def on_exit_report(self, rank: Rank, is_first: bool) -> None:
        """Acknowledges an exit report. A rank that has crashed is made to wait while its peers are dumped."""

        def acknowledge() -> None:
            if rank.send:
                rank.send(ToHook(heard_last_words=True))

        failure = rank.heartbeat.failure
        if is_first and failure and failure.uncaught and not failure.from_peer:
            self._tasks.start("dump_preserving", self._preserve_peers(rank)).add_done_callback(lambda _: acknowledge())
        else:
            acknowledge()

    async def _check_for_work(self, ranks: list[Rank]) -> None:
        awaited = {x.process.pid: Awaits.CHILDREN for x in self._reading_from_children.intersection(ranks)}
        awaited |= {x.process.pid: x.heartbeat.awaits for x in ranks if x.heartbeat.awaits is not Awaits.NOBODY}
        sleeping = {x.process.pid: Awaits.CHILDREN for x in self._sleeping.intersection(ranks)}
        children = await self._scanner.children_usage(sleeping | awaited)
        self._reading_from_children, self._sleeping = set(), set()
        of_rank = {x: Children(children.get(x.process.pid, {}), x.process.pid in awaited) for x in ranks}
        await asyncio.gather(*(self._sample_traffic(rank, of_rank[rank]) for rank in ranks))
        for rank in ranks:
            pid = rank.process.pid
            if rank.exit or rank.still_s < TICK_S:
                continue  # it ended or moved during the scan
            # If the scan failed, the rank's children may have been working, so this time must not count as idle.
            if pid in children or pid not in awaited:
                stack = self._inspector.pyspy_stack(rank)
                rank.check_for_work(children[pid] if pid in awaited else {}, stack.frames if stack else None)
            if rank.is_silent and not rank.stopped:
                self._inspector.refresh_stack_in_background(rank)
            self._reporter.report_soon_if_changed(rank)

    async def _sample_traffic(self, rank: Rank, children: Children) -> None:
        """A rank that waits for its peers is left out: its work decides nothing, and most ranks of a hang do wait."""
        heartbeat = rank.heartbeat
        if heartbeat.activity and not (rank.is_in_known_wait or heartbeat.paused or rank.is_silent):
            sample = rank.traffic = await self._kernel.traffic(rank.process, heartbeat.activity, children)
            if sample and (sample.call.kind is CallKind.CHILD or any(x.startswith("pipe:") for x in sample.awaited)):
                self._reading_from_children.add(rank)
            elif sample and sample.call.kind in (CallKind.SLEEP, CallKind.FUTEX):
                self._sleeping.add(rank)

    def _log_silence(self) -> None:
        before, self._silent = self._silent, {rank for rank in self._ranks if rank.is_silent}
        for rank in self._silent - before:
            log.debug("%s is silent: its process runs, but its hook sends no heartbeats", rank)
        for rank in before - self._silent:
            if rank.exit is None:
                log.debug("%s sends heartbeats again", rank)

    async def _preserve_peers(self, crashed: Rank) -> None:
        """Dumps the other ranks of a crashed rank's job. The launcher is about to end them, and their entries too."""
        job_id = crashed.identity.job_id
        peers = [x for x in self._ranks if x.identity.job_id == job_id and x is not crashed and not x.has_exit_report]
        if reads := [self._tasks.start("dump_preserving", self._inspector.preserve(peer)) for peer in peers]:
            await asyncio.wait(reads, timeout=PRESERVE_S)

    def _on_exit(self, rank: Rank) -> asyncio.Task[None]:
        end = rank.process.exit()
        self.on_exit(rank, end)
        if rank.heartbeat.phase.is_active and end.signal > 0 and end.signal not in ENDING_SIGNALS:
            self._tasks.start("dump_preserving", self._preserve_peers(rank))
        if rank.process.pidfd is not None:
            asyncio.get_running_loop().remove_reader(rank.process.pidfd)
        return self._tasks.start("exit_recording", self._record_exit(rank, end, self._clock()))

    async def _record_exit(self, rank: Rank, end: Exit, noticed_at: float) -> None:
        # Its exit report may still be in the socket, and its status may show only after its parent has reaped it.
        for _ in range(_EXIT_POLLS):
            if (rank.send is None or rank.heartbeat.phase is Phase.EXITING) and end != Exit():
                break
            await asyncio.sleep(_EXIT_POLL_S)
            end = rank.process.exit() if end == Exit() else end
        if end.signal == signal.SIGABRT and not rank.heartbeat.failure:
            rank.logged_failure = await self._error_logs.cuda_error(rank) or rank.logged_failure
        if (memory := self._last_calls.pop(rank, None)) and end.signal > 0 and not rank.has_exit_report:
            rank.last_call = memory.read() if end.signal == signal.SIGABRT or self._peer_was_aborted(rank) else None
        if rank.memory:
            rank.memory.kills()  # the cgroup may go with the process
        if rank.exit is None:
            rank.on_exit(end, noticed_at)
            rank.on_detach()
            rank.process.close()
            self._error_logs.close(rank)
            self._reporter.report_soon()
            log.debug(
                "%s ended with %s, %s an exit report", rank, _how(end), "after" if rank.has_exit_report else "without"
            )

    def _peer_was_aborted(self, rank: Rank) -> bool:
        peers = (x for x in self._ranks if x.identity.job_id == rank.identity.job_id)
        return any(x.exit and x.exit.signal == signal.SIGABRT for x in peers)


def _how(end: Exit) -> str:
    if end.signal > 0:
        return f"signal {end.signal}"
    return f"status {end.code}" if end.code >= 0 else "an unknown status"
