"""The Agent class, which connects the parts of the agent.

socket/server.py     passes each hook's messages to the Agent
ranks/table.py       admits ranks and keeps them
watcher.py           notices exits, and checks ranks that make no progress
uplink/reporter.py   reports the ranks to the coordinator
commands.py          carries out the coordinator's commands
measuring.py         carries out those that measure a moving job
abort.py             ends ranks
job_log/             writes to the jobs' own logs
inspection/          reads stacks and Flight Recorder entries
kernel/              reads system calls, open files, sockets and locks
"""

import contextlib
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

from stallwatch.agent.abort import RankEnder
from stallwatch.agent.commands import Commands
from stallwatch.agent.extension import Extension, ExtensionRunner, RankInfo
from stallwatch.agent.inspection.inspector import Inspector
from stallwatch.agent.job_log.core import JobLogs
from stallwatch.agent.job_log.root_cause import RootCauses, has_failed
from stallwatch.agent.ranks.process import Process
from stallwatch.agent.ranks.process_tree import ProcessScanner
from stallwatch.agent.ranks.state import Rank
from stallwatch.agent.ranks.table import RankTable
from stallwatch.agent.tasks import BackgroundTasks
from stallwatch.agent.uplink.reporter import Reporter, Uplink
from stallwatch.agent.watcher import RankWatcher
from stallwatch.model.cluster import Workload
from stallwatch.model.evidence import Exit
from stallwatch.model.heartbeat import MAX_PROBLEMS, ExtensionMessage, FromHook, Hello, ToHook
from stallwatch.model.incident import JobWarning
from stallwatch.model.text import printable
from stallwatch.model.vocabulary import WarningKind
from stallwatch.runtime.supervisor import Supervisor

log = logging.getLogger(__name__)


async def no_workload(process: Process) -> Workload | None:
    return None


class Agent:
    """Watches the ranks of one node. It is also the `ExtensionHost` that its extensions see."""

    def __init__(
        self,
        name: str,
        clock: Callable[[], float],
        sample_legacy_nccl: bool = False,
        supervisor: Supervisor | None = None,
    ) -> None:
        self.name, self.now = name, clock
        self.supervisor = supervisor = supervisor or Supervisor()
        self.extensions: list[Extension] = []
        self.find_workload: Callable[[Process], Awaitable[Workload | None]] = no_workload
        self.tasks = BackgroundTasks(supervisor)
        self.extension_runner = ExtensionRunner(self.extensions)
        self.ranks = RankTable(clock)
        self.reporter = Reporter(self.ranks, self.extension_runner)
        scanner = ProcessScanner(supervisor)
        self._inspector = Inspector(name, clock, supervisor, scanner)
        self.watcher = RankWatcher(self.ranks, self._inspector, scanner, self.reporter, supervisor, self.tasks, clock)
        self.job_logs, self.root_causes = JobLogs(self.ranks, self.tasks, supervisor), RootCauses(supervisor)
        self.watcher.on_exit, self.watcher.on_tick = self._on_exit, self.job_logs.note_connection
        self._ender = RankEnder(scanner, self.root_causes, self.tasks)
        self.commands = Commands(
            self.ranks,
            self._inspector,
            self.reporter,
            self.extension_runner,
            self._ender,
            self.job_logs,
            self.root_causes,
            clock,
            sample_legacy_nccl,
        )
        self._logged_problems: deque[tuple[str, str]] = deque(maxlen=256)

    @contextlib.asynccontextmanager
    async def running(self, uplink: Uplink) -> AsyncIterator[None]:
        """Runs the agent's tasks and extensions until the block ends."""
        for extension in self.extensions:
            self.tasks.start("extensions", self.extension_runner.run(extension))
        try:
            async with self.supervisor.running(
                reporting=lambda: self.reporter.run(uplink), rank_watching=lambda: self.watcher.run(uplink)
            ):
                yield
        finally:
            await self.tasks.cancel()
            await self._inspector.close()

    async def drain(self) -> None:
        """Finishes the work in progress, because the agent is about to stop."""
        await self._ender.drain()
        await self.extension_runner.drain()
        await self.watcher.record_exits()

    async def attach(self, hello: Hello, pid: int, uid: int) -> Rank:
        """Admits the process whose hook has connected. `pid` and `uid` come from the kernel. Raises Refused."""
        rank, is_new = await self.ranks.admit(hello, pid, uid, self.find_workload)
        if is_new:
            self.watcher.start_watching(rank)
            self._ender.on_new_rank(rank)
            self.job_logs.on_attach(rank, hello)
            if hello.error_file:
                self.tasks.start("error_file", self.root_causes.open(rank, hello.error_file))
        self.reporter.resend_rank(rank)
        return rank

    def on_message(self, rank: Rank, message: FromHook) -> None:
        """Handles one message from a rank's hook. Raises BadMessage."""
        known_problems, had_exit_report = rank.heartbeat.problems, rank.has_exit_report
        if message.heartbeat:
            rank.on_heartbeat(message.heartbeat)
        if message.inspection:
            rank.on_inspection(message.inspection)
            if message.inspection.is_exit_report:
                self.watcher.on_exit_report(rank, is_first=not had_exit_report)
        self.watcher.keep_last_call(rank)
        if rank.heartbeat.problems != known_problems:
            self._log_problems(rank)
        if message.printed:
            self.job_logs.on_printed(rank, message.printed)
        rank.measurements.on_message(message)
        for each in message.notes:
            self.extension_runner.deliver(rank.info, each)
        self.reporter.report_soon_if_changed(rank)

    def live_ranks(self) -> list[RankInfo]:
        return [rank.info for rank in self.ranks.running() if not rank.withdrawn]

    def warn(self, kind: WarningKind, message: str, rank: RankInfo | None = None) -> None:
        if rank is None:
            self.reporter.add_warning(JobWarning(kind, message))
        else:
            self.reporter.add_warning(JobWarning(kind, message, rank.job, rank.job_id, rank.rank, rank.owner_uid))

    def send_to_hook(self, process: str, topic: str, payload: bytes) -> None:
        if (rank := self.ranks.get(process)) and rank.send:
            rank.send(ToHook(note=ExtensionMessage(topic, payload)))

    def _on_exit(self, rank: Rank, end: Exit) -> None:
        self.tasks.start("error_file", self.root_causes.after_exit(rank, end))
        if has_failed(rank, end):
            self.job_logs.on_failure(rank)

    def _log_problems(self, rank: Rank) -> None:
        """Logs each problem of a hook once for each job, because a job's ranks tend to have the same problems."""
        for problem in rank.heartbeat.problems[:MAX_PROBLEMS]:
            if (key := (rank.identity.job_id, problem)) not in self._logged_problems:
                self._logged_problems.append(key)
                log.warning("%s: %s", rank, printable(problem, 400))
