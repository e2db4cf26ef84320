"""Plays one variation of a recording to an agent and a job's state machine, on a clock that the recording drives."""

import random
from collections import Counter
from types import SimpleNamespace

from benchmarks.replayed.recording import Event, Recording
from stallwatch.agent.core import Agent
from stallwatch.agent.ranks.state import Rank
from stallwatch.coordinator.evidence.collector import EvidenceCollector
from stallwatch.coordinator.jobs.attempt import AgentConnection, JobAttempt
from stallwatch.coordinator.jobs.registry import Registry
from stallwatch.coordinator.monitor import messages as m
from stallwatch.coordinator.monitor.inspections import Inspections
from stallwatch.coordinator.monitor.machine import JobMachine
from stallwatch.coordinator.monitor.policy import Policy
from stallwatch.coordinator.monitor.states import State
from stallwatch.model.cluster import RankIdentity
from stallwatch.model.evidence import Exit
from stallwatch.model.heartbeat import Inspection, ToHook
from stallwatch.model.verdict import Verdict
from stallwatch.wire import remote

POLICY = Policy(abort=True, recover=True)
LARGEST_CLUSTER = 16_384  # nodes
AFTER_END_S = 10.0


class Process:
    """A rank's process, of which the kernel says nothing. It has no pid, so no real process is read for it."""

    def __init__(self, key: str, clock) -> None:
        self.key, self._clock, self._started_at = key, clock, clock()

    age_s = property(lambda self: self._clock() - self._started_at)
    is_alive = is_stopped = staticmethod(lambda: False)
    usage_of = main_thread_usage = unnamed_wakeups = staticmethod(lambda *_: None)
    backend_cpu_s = staticmethod(lambda: 0.0)


async def _at_once(call):
    return call()


class Player:
    """Plays one job after another. `counts` has the totals of all."""

    def __init__(self) -> None:
        self.now, self.counts = 0.0, Counter[str]()
        self.agent = Agent("node", self._clock)

    async def aclose(self) -> None:
        await self.agent._inspector.close()

    def _clock(self) -> float:
        return self.now

    async def play(self, recording: Recording, rng: random.Random) -> Verdict | None:
        """Returns the verdict of the first incident. The job ends there."""
        self._recording, self._registry = recording, Registry(self._clock, self._on_new_job)
        self._connection = AgentConnection("node", SimpleNamespace(request=self.agent.commands.execute), self.now)
        self._ranks: dict[int, Rank] = {}
        self._latest: dict[int, Event] = {}
        self._machine = self._verdict = None
        try:
            gap_s = remote.report_gap_s(round(LARGEST_CLUSTER ** rng.random()))
            self._connection.allow_silence(remote.allowed_silence_s(gap_s))
            await self._play(recording.variation(rng), gap_s + remote.report_every_s(gap_s))
        finally:
            for rank in self._ranks.values():
                self.agent.ranks.forget(rank)
        return self._verdict

    async def _play(self, events: list[Event], report_every_s: float) -> None:
        start = report_at = tick_at = self.now - events[0].at
        facts: dict[int, object] = {}
        for event in events:
            while self._machine and tick_at < start + event.at:
                self.now = max(self.now, tick_at)
                if (tick_at := await self._tick()) is None:
                    return
            self.now = start + event.at
            rank = self._deliver(event)
            before, facts[event.rank] = facts.get(event.rank), rank.urgent_facts()
            if before != facts[event.rank] or self.now >= report_at:
                for status in self.agent.reporter.next_report().ranks:
                    self._registry.update(self._connection, status)
                report_at, tick_at = self.now + report_every_s, self.now
        end = self.now + AFTER_END_S
        while (tick_at := await self._tick()) is not None and tick_at < end:
            self.now = tick_at

    def _deliver(self, event: Event) -> Rank:
        if (rank := self._ranks.get(event.rank)) is None:
            identity = RankIdentity("id", "job", event.rank, self._recording.scenario.ranks, confirmed=True)
            rank = self._ranks[event.rank] = Rank(Process(str(event.rank), self._clock), identity, self._clock)
            rank.send = lambda message: self._answer(rank, message)
            self.agent.ranks._ranks[rank.process.key] = rank
        self._latest[event.rank], message = event, event.message
        if isinstance(message, Exit):
            rank.on_exit(message, self.now)
        elif message.inspection:
            rank.on_inspection(message.inspection)
            rank.on_detach()
        else:
            rank.on_heartbeat(message.heartbeat)
            if rank.still_s >= 1:
                rank.check_for_work({}, None)
        return rank

    def _answer(self, rank: Rank, message: ToHook) -> None:
        latest, request = self._latest[rank.identity.rank], message.inspect
        answer = self._recording.answer(latest, request)
        self.counts["answers as recorded" if answer else "answers with only a heartbeat"] += 1
        rank.on_inspection(answer or Inspection(request.id, latest.heartbeat))

    def _on_new_job(self, job: JobAttempt) -> None:
        assert self._machine is None, "the ranks were taken for two attempts"
        self._job, self._machine = job, JobMachine(POLICY, self.now)
        collector = EvidenceCollector(job, self._registry, self._clock)
        self._inspections = Inspections(job, collector, SimpleNamespace(run=_at_once), self._clock)

    async def _tick(self) -> float | None:
        """Does what `JobMonitor` would. Returns the time of the next tick, or None if the job is over."""
        event: m.Event | None = m.Tick()
        while event is not None:
            effects, event = self._machine.handle(event, self.now, self._job.summary(self.now)), None
            for effect in effects:
                if not isinstance(effect, m.RunDetectors):
                    event = await self._carry_out(effect)
        return None if self._verdict or self._machine.state is State.ENDED else self._machine.next_tick_at

    async def _carry_out(self, effect: m.Effect) -> m.Event | None:
        match effect:
            case m.AdoptIncidents():
                return m.Adopted(())
            case m.Inspect():
                self.counts["inspections"] += 1
                inspected = await self._inspections.inspect(effect)
                self.counts["inspections that gave a verdict"] += inspected.diagnosis.verdict is not None
                return inspected
            case m.Sample():
                self.counts["samples"] += 1
                return await self._inspections.sample()
            case m.Confirm():
                return await self._inspections.confirm(effect)
            case m.InspectForWarning():
                return await self._inspections.for_warning(effect)
            case m.Warn():
                self.counts[f"warnings of the kind {effect.kind}"] += 1
            case m.OpenIncident():
                self._verdict = effect.verdict
        return None
