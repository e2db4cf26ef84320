"""Drives the monitor's state machine on a fake clock. The ranks are made up, and the diagnosis is the real one."""

from dataclasses import replace

from stallwatch.coordinator.jobs.summary import JobSummary
from stallwatch.coordinator.monitor import messages as m
from stallwatch.coordinator.monitor.comparison import is_settled
from stallwatch.coordinator.monitor.machine import JobMachine
from stallwatch.coordinator.monitor.policy import Policy
from stallwatch.coordinator.monitor.states import State
from stallwatch.diagnosis import diagnose
from stallwatch.incidents.record import IncidentRecord, ProgressMarker
from stallwatch.model.evidence import Exit
from stallwatch.model.incident import Incident
from tests.support.scenes import PEER_ERROR, group, live, rank

WORLD = group(3)
REPORT_EVERY_S = 0.5


class FakeJob:
    """Three ranks on gloo. They train until `stop` is called, and the test changes them between calls to `run`."""

    def __init__(self, left_open=(), now=1000.0, started_at=None, **policy):
        self.now = self.stopped_at = self.first_seen_at = now
        self.machine = JobMachine(Policy(**policy), now, now - 100 if started_at is None else started_at)
        self.left_open = tuple(left_open)
        self.calls = None  # while it is stopped: what each rank waits in, or None for a rank that has not called it
        self.step, self._steps_apart = 1, 0
        self.is_late_rank_working = False
        self.moving = set()  # ranks that go on training while the others are stopped
        self.group = range(3)  # the members of the group in which the stopped ranks wait
        self.is_unreadable = False  # inspections then show no fault
        self.ranks = {number: {} for number in range(3)}  # further evidence on each rank
        self.facts = {}  # overrides in the summary
        self.disputed = ()
        self.reading_s = 0.0
        self.before = {}  # effect type -> a function that changes the job while that effect is carried out
        self.effects, self.states, self.records = [], [], {record.id: record for record, _ in left_open}

    def stop(self, *calls):
        self.calls, self.stopped_at = list(calls), self.now

    def resume(self):
        self.calls = None

    def kill(self, number, **facts):
        self.ranks[number] = {"exit": Exit(-1, 9), **facts}

    def fail_because_of_a_peer(self, number):
        self.ranks[number] = {"exit": Exit(1, 0), "failure": PEER_ERROR}

    def run(self, seconds):
        until = self.now + seconds
        while self.now < until and self.machine.state is not State.ENDED:
            self.step += self.calls is None
            self._steps_apart += bool(self.calls and self.moving)
            event = m.Tick()
            while event:
                effects, event = self.machine.handle(event, self.now, self.summary()), None
                self.states += [self.machine.state] * (self.states[-1:] != [self.machine.state])
                assert not any(isinstance(effect, m.Question) for effect in effects[:-1])
                for effect in effects:
                    self.effects.append((self.now, effect))
                    self.before.pop(type(effect), lambda: None)()
                    event = self._answer(effect)
            self.now = min(self.now + REPORT_EVERY_S, self.machine.next_tick_at)
        return self

    def seen(self, kind):
        return [effect for _, effect in self.effects if isinstance(effect, kind)]

    def times(self, kind):
        """Seconds after the job last stopped."""
        return [at - self.stopped_at for at, effect in self.effects if isinstance(effect, kind)]

    @property
    def verdicts(self):
        return [(x.verdict.cause, x.verdict.culprit_ranks, x.revises) for x in self.seen(m.OpenIncident)]

    @property
    def explanation(self):
        return self.seen(m.Explain)[-1].text

    def summary(self):
        still_s, dead = self._still_s(), sum("exit" in facts for facts in self.ranks.values())
        waiting = any(self.calls or ()) and dead < 3
        summary = JobSummary(
            world_size=3,
            ranks=3,
            live=3 - dead,
            reachable=3 - dead,
            failed=dead,
            progress=sum(map(self._progress_of, range(3))),
            progress_of=self._progress_of,
            still_s=0.0 if self.moving else still_s,
            idle_s=0.0 if self.is_late_rank_working or self.moving else still_s,
            longest_still_s=still_s * waiting,
            waiting=waiting,
            waited_s=still_s * waiting,
            timeout_s=WORLD.timeout_s * waiting,
            joined=True,
            distributed=True,
            age_s=self.now - self.first_seen_at + 50,
            known_s=self.now - self.first_seen_at,
            unchanged_ranks_s=self.now - self.first_seen_at,
        )
        return replace(summary, **self.facts)

    def _still_s(self):
        return 0.0 if self.calls is None else self.now - self.stopped_at

    def _progress_of(self, number):
        return 2 * self.step + self._steps_apart * (number in self.moving) + bool(self.calls and self.calls[number])

    def _diagnosis(self, previous=None, settled=False, scope=None):
        ranks = []
        for number, call in enumerate(self.calls or [None] * 3):
            idle_s = 0.0 if self.is_late_rank_working and not call else self._still_s()
            facts = {"still_s": self._still_s(), "idle_s": idle_s, **self.ranks[number]}
            facts |= {"still_s": 0.0, "idle_s": 0.0} if number in self.moving else {}
            its_group = group(self.group) if number in self.group else group([number], name="rest")
            ranks.append(rank(number, its_group, 1, [call] if call else [], **facts))
        evidence = replace(live(*ranks, settled=settled), world_size=3, **vars(scope or m.Scope()))
        if previous:
            evidence = replace(
                evidence, settled=is_settled(previous.evidence, evidence, self.now - previous.collected_at)
            )
        return m.Diagnosis(None if self.is_unreadable else diagnose(evidence), evidence)

    def _answer(self, effect):
        match effect:
            case m.AdoptIncidents():
                return m.Adopted(self.left_open)
            case m.Inspect():
                return m.Inspected(effect, self._diagnosis(effect.previous, scope=effect.scope), self.now)
            case m.Sample():
                return m.Sampled(self.disputed, self.reading_s)
            case m.Confirm():
                return m.Confirmed(
                    effect, self._diagnosis(settled=effect.evidence.settled, scope=effect.inspection.scope)
                )
            case m.Recheck():
                return m.Rechecked(self._diagnosis(settled=effect.was_proven, scope=effect.scope))
            case m.InspectForWarning():
                return m.InspectedForWarning(effect.kind, self._diagnosis())
            case m.OpenIncident():
                record = IncidentRecord.of(Incident(f"incident {len(self.records) + 1}", "job", 3, effect.verdict))
                record = self.records[effect.revises].with_verdict_of(record) if effect.revises else record
                markers = tuple(ProgressMarker(rank=x, progress=self._progress_of(x)) for x in range(3))
                record = self.records[record.id] = record.with_changes(progress_markers=markers)
                return m.Opened(record, m.Diagnosis(effect.verdict, effect.evidence))
            case m.SaveEvidence():
                return m.DumpsCollected(effect.diagnosis.verdict)
        return None
