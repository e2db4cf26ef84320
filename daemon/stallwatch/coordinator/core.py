"""The coordinator: takes the agents' reports, and keeps one monitor for each attempt of each job."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable

from stallwatch.coordinator.detectors.core import DetectorServices
from stallwatch.coordinator.evidence.collector import ANSWER_S, ask_one
from stallwatch.coordinator.incidents import IncidentManager
from stallwatch.coordinator.jobs.attempt import AgentConnection, AgentLink, JobAttempt
from stallwatch.coordinator.jobs.registry import Registry
from stallwatch.coordinator.monitor.driver import TASK_NAME, JobMonitor, Services
from stallwatch.coordinator.monitor.policy import Policy
from stallwatch.coordinator.notify.job_log import JobLog
from stallwatch.coordinator.notify.listener import Notifier
from stallwatch.coordinator.past import Past
from stallwatch.coordinator.recovery.executor import Executor
from stallwatch.coordinator.recovery.node_health import NodeFitness
from stallwatch.coordinator.speed.history import History
from stallwatch.coordinator.warnings import WarningLog
from stallwatch.incidents.files import Store
from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.cluster import Command, NodeReport, RankIdentity
from stallwatch.model.text import printable
from stallwatch.runtime.supervisor import Supervisor
from stallwatch.runtime.worker import Worker
from stallwatch.wire.remote import LEAVING_S

log = logging.getLogger(__name__)

CLEAN_END_S = 3.0  # for the other nodes of a job to end too, so that its last collectives can be compared
LAST_MESSAGES_S = 2.0
READMIT_EVERY_S = 5.0
SLOW_DIAGNOSIS_S = 120.0
SLOW_INDEX_S = 600.0


def find_job(monitors: list[JobMonitor], wanted: str) -> list[JobMonitor]:
    """By id, or else by name."""
    return [x for x in monitors if x.job.id == wanted] or [x for x in monitors if x.job.name == wanted]


class Coordinator:
    """Joins the ranks that agents report into jobs, and watches each job."""

    def __init__(self, store: Store, policy: Policy, supervisor: Supervisor, clock: Callable[[], float]) -> None:
        self.id = secrets.token_hex(4)  # by which a command notices that two answers are from one coordinator
        self.now = clock
        self.agents: set[AgentConnection] = set()
        self.monitors: dict[JobAttempt, JobMonitor] = {}
        self.notifier = Notifier()
        self.incidents = IncidentManager(store, self.notifier, supervisor, clock, policy.recovery)
        self.warnings = WarningLog(self.incidents.repository, self.notifier, clock)
        index = supervisor.add_worker(Worker("disk_index", hung_after_s=SLOW_INDEX_S))
        self.past = Past(self.incidents.repository, index)
        self.registry = Registry(clock, self._start_monitor, self._was_closed)
        self.job_log = JobLog(self.registry, supervisor, clock)
        self.notifier.listeners.append(self.job_log)
        self.recovery = Executor(self.registry, self.incidents, self.job_log, clock)
        self.nodes = NodeFitness(self.notifier)
        self.incidents.history.unfit_nodes = self.nodes.unfit
        diagnosis = supervisor.add_worker(Worker("diagnosis", 4, max_queued=1 << 16, hung_after_s=SLOW_DIAGNOSIS_S))
        self.speed_disk = supervisor.add_worker(Worker("disk_speed"))  # for step times and profiles
        self._services = Services(
            clock,
            clock(),
            self.registry,
            self.incidents,
            self.warnings,
            self.job_log,
            self.recovery,
            supervisor,
            diagnosis,
            DetectorServices(clock, self.warnings.add, supervisor, History(store.root), self.speed_disk),
            self.past,
        )
        self._policy = policy
        self._tasks: dict[JobAttempt, asyncio.Task[None]] = {}
        supervisor.add_task(TASK_NAME)

    def join(self, name: str, link: AgentLink) -> AgentConnection:
        agent = AgentConnection(name, link, self.now())
        self.agents.add(agent)
        log.debug("the agent on %s has connected", name)
        return agent

    def leave(self, agent: AgentConnection) -> None:
        agent.connected = False
        self.agents.discard(agent)
        log.debug("the agent on %s has %s", agent.name, "shut down" if agent.has_left else "lost its connection")

    def on_report(self, agent: AgentConnection, report: NodeReport) -> None:
        agent.heard_at, agent.has_left = self.now(), report.leaving
        if report.state:
            agent.state = report.state
            self.nodes.update(agent.name, report.state.fitness)
        # Withdrawn ranks come first, as another process in the same report may take over their number.
        for status in sorted(report.ranks, key=lambda status: not status.withdrawn):
            self.registry.update(agent, status)
        for folded in report.folded:
            self.registry.update_folded(agent, folded)
        for each in report.weight_checks:
            if (process := agent.processes.get(each.process)) and (monitor := self.monitors.get(process.job)):
                for check in each.checks:
                    monitor.detectors.replicas.weights.add(self.now(), process.identity.rank, check)
        for warning in report.warnings:
            self.warnings.add(warning, node=agent.name)

    def current(self) -> list[JobMonitor]:
        """The monitor of the latest attempt of each job."""
        return [monitor for job, monitor in self.monitors.items() if self.registry.newest(job.id) is job]

    def open_incidents(self) -> list[IncidentRecord]:
        """Of live jobs."""
        return [record for monitor in self.monitors.values() for record in monitor.open_incidents]

    def find(self, wanted: str) -> list[JobMonitor]:
        """Live jobs by id, or else by name."""
        return find_job(self.current(), wanted)

    async def readmit_refused_ranks(self) -> None:
        """An agent sends a rank's identity only once. If that was refused for lack of room, we ask for it again."""
        while True:
            await asyncio.sleep(READMIT_EVERY_S)
            agents = [agent for agent in self.agents if agent.has_refused_ranks and self.registry.has_room(agent)]
            for agent in agents:
                agent.has_refused_ranks = False
            await asyncio.gather(*(ask_one(agent, Command(resend=True), ANSWER_S) for agent in agents))

    async def close_abandoned(self, may_reconnect: bool) -> None:
        """Completes the incidents whose job has ended while no coordinator was running."""
        abandoned = await self.incidents.close_abandoned(may_reconnect)
        await asyncio.gather(*map(self.recovery.settle_abandoned, abandoned))

    async def drain(self, deadline_s: float) -> None:
        """Waits until the jobs that have ended are diagnosed, and their evidence is saved."""
        started_at = self.now()
        if ending := [task for job, task in self._tasks.items() if not job.has_live_ranks()]:
            await asyncio.wait(ending, timeout=deadline_s)
        await self.recovery.finish(max(0.0, started_at + deadline_s - self.now()))
        await self.incidents.flush(max(0.0, started_at + deadline_s - self.now()))
        await self.job_log.flush(LAST_MESSAGES_S)

    def stop(self) -> None:
        """Incidents of live jobs stay open, for the next coordinator to adopt."""
        for task in self._tasks.values():
            task.cancel()
        self.incidents.stop()
        self.job_log.stop()

    async def wait_until_not_needed(self, agent: AgentConnection) -> None:
        """Keeps an agent that wants to exit while a monitor may still ask it about the ranks that have ended."""
        started_at, job_ids = self.now(), {process.job.id for process in agent.processes.values()}
        while (waited_s := self.now() - started_at) < LEAVING_S:
            ended = (process for process in agent.processes.values() if process.status.ended)
            wanted = (x for x in ended if (monitor := self.monitors.get(x.job)) and monitor.machine.may_need_evidence)
            if not any(process.status.failed or waited_s < CLEAN_END_S for process in wanted):
                break
            await asyncio.sleep(0.2)
        await asyncio.gather(*(self.job_log.flush(LAST_MESSAGES_S, job_id) for job_id in job_ids))

    def _was_closed(self, identity: RankIdentity) -> bool:
        """Whether the process is of an attempt whose incident has been closed."""
        return time.time() - abs(identity.age_s) < self.incidents.last_ends.get(identity.job_id, -math.inf)

    def _start_monitor(self, job: JobAttempt) -> None:
        log.info("watching job %s (%s), which has %d ranks", printable(job.name), printable(job.id), job.world_size)
        monitor = self.monitors[job] = JobMonitor(job, self._policy, self._services)
        self._tasks[job] = asyncio.create_task(self._run_until_ended(monitor))

    async def _run_until_ended(self, monitor: JobMonitor) -> None:
        try:
            await monitor.run()
        finally:
            monitor.detectors.stop()
            del self.monitors[monitor.job], self._tasks[monitor.job]
            self.registry.remove(monitor.job)
