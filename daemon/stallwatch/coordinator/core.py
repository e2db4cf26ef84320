"""The coordinator as its agents and its users see it."""

import asyncio
import logging
import time
from collections.abc import Callable

from stallwatch.coordinator.incidents import Incidents
from stallwatch.coordinator.jobs.registry import AgentConnection, JobAttempt, NodeLink, Registry
from stallwatch.coordinator.monitor.driver import JobMonitor
from stallwatch.coordinator.monitor.timing import ROLL_CALL_S, Policy
from stallwatch.model.cluster import NodeReport, RankIdentity
from stallwatch.model.incident import timestamp
from stallwatch.wire.remote import LEAVING_S

log = logging.getLogger(__name__)

PRUNE_EVERY_S = 600.0
CLEAN_END_S = 3.0  # for the other nodes of a job to end too, so that its last collectives can be compared


class Coordinator:
    def __init__(self, incidents: Incidents, policy: Policy, clock: Callable[[], float]) -> None:
        self.incidents = incidents
        self.now = clock
        self.nodes: set[AgentConnection] = set()
        self.watches: dict[JobAttempt, JobMonitor] = {}
        self._policy = policy
        self._registry = Registry(clock, self._watch, self._was_judged)
        self._started_at = clock()
        self._last_ends = {
            document.get("job_id"): str(document["ended_at"])
            for document in incidents.documents.values()
            if document.get("ended_at")
        }
        self._tasks: dict[JobAttempt, asyncio.Task[None]] = {}

    def join(self, name: str, link: NodeLink) -> AgentConnection:
        node = AgentConnection(name, link, self.now())
        self.nodes.add(node)
        return node

    def leave(self, node: AgentConnection) -> None:
        node.connected = False
        self.nodes.discard(node)

    def on_report(self, node: AgentConnection, report: NodeReport) -> None:
        node.heard_at, node.has_left = self.now(), report.leaving
        for status in sorted(report.ranks, key=lambda status: not status.withdrawn):
            self._registry.update(node, status)
        for warning in report.warnings:
            self.incidents.warn(warning, node=node.name)

    def current(self) -> list[JobMonitor]:
        """The latest attempt of each job."""
        return [watch for job, watch in self.watches.items() if self._registry.newest(job.id) is job]

    def find(self, wanted: str) -> list[JobMonitor]:
        """Live jobs by id or by name."""
        current = self.current()
        return [x for x in current if x.job.id == wanted] or [x for x in current if x.job.name == wanted]

    async def run(self) -> None:
        try:
            while True:
                await self.incidents.prune()
                await asyncio.sleep(PRUNE_EVERY_S)
        finally:
            for task in self._tasks.values():
                task.cancel()

    async def drain(self, deadline_s: float) -> None:
        """Waits until the jobs that have ended are judged and their evidence is saved."""
        now = self.now()
        if ending := [task for job, task in self._tasks.items() if not job.pulse(now).live]:
            await asyncio.wait(ending, timeout=deadline_s)
        await self.incidents.flush()

    async def finish_with(self, node: AgentConnection) -> None:
        """Waits for as long as the ranks that have ended on a node may still be asked about."""
        started = self.now()
        while (waited_s := self.now() - started) < LEAVING_S:
            ended = [seat for seat in node.seats.values() if seat.status.ended]
            unjudged = [seat for seat in ended if (watch := self.watches.get(seat.job)) and not watch.hang]
            if not any(seat.status.failed or waited_s < CLEAN_END_S for seat in unjudged):
                return
            await asyncio.sleep(0.2)

    def _was_judged(self, identity: RankIdentity) -> bool:
        """Both times are on this node's clock."""
        last_end = self._last_ends.get(identity.job_id)
        return last_end is not None and str(timestamp(max(0.0, time.time() - abs(identity.age_s)))) < last_end

    def _watch(self, job: JobAttempt) -> None:
        log.info("watching job %s (%s), %d ranks", job.name, job.id, job.world_size)
        watch = self.watches[job] = JobMonitor(job, self._registry, self.incidents, self._policy, self.now)
        self._tasks[job] = asyncio.create_task(self._see_out(watch))

    async def _see_out(self, watch: JobMonitor) -> None:
        try:
            await self._call_the_roll(watch.job)
            await watch.run()
        finally:
            del self.watches[watch.job], self._tasks[watch.job]
            self._registry.remove(watch.job)

    async def _call_the_roll(self, job: JobAttempt) -> None:
        """The nodes of a job that is older than we are come back one by one, and a part of it would mislead."""
        is_older = any(seat.started_at < self._started_at for seat in job.seats.values())
        while is_older and len(job.seats) < job.world_size and self.now() - job.last_seated_at < ROLL_CALL_S:
            await asyncio.sleep(0.1)
