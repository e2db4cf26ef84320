"""A job of ranks in step on a fake clock, measured as its hooks would measure it, for the tests of slow jobs."""

import bisect
import random
from collections import Counter

from stallwatch.coordinator.speed.detector import SpeedDetector
from stallwatch.hook import sampler
from stallwatch.hook.cadence import LOOK_EVERY_S, jittered
from stallwatch.model.cluster import RankStatus
from stallwatch.model.collectives import Group
from stallwatch.model.frames import Frame
from stallwatch.model.heartbeat import HEARTBEAT_S, SequenceCounter, regular_gap_s
from stallwatch.model.ranks import Members
from stallwatch.model.steps import RankProfile, StepTotals, TimeSpent
from stallwatch.model.vocabulary import TimeUse

CHECK_S = 2.0
COMPUTE, EXTRA, SYNC = (Frame("/srv/train.py", *each) for each in [(10, "compute"), (20, "augment"), (30, "sync")])


def extra(seconds, use=TimeUse.CODE, when=lambda rank, step, now: True):
    """A fault: the ranks for which `when` holds spend this much more in the step."""
    place = None if use is TimeUse.GC else EXTRA
    return lambda rank, step, now: [(use, place, seconds)] if when(rank, step, now) else []


def on(*ranks):
    return lambda rank, step, now: rank in ranks


def healthy(rank, step, now):
    return []


class SteppingJob:
    """In each step, every rank computes for about `step_s` and does what its fault adds. Then it waits for the rest."""

    def __init__(self, ranks=4, seed=0, step_s=0.2, noise=0.03, transfer=0.05, subgroups=(), backend="gloo"):
        self.random, self.detector = random.Random(seed), SpeedDetector()
        self.ranks, self.step_s, self.noise, self.transfer = range(ranks), step_s, noise, transfer
        groups = [Group(str(n), backend, Members.of(members)) for n, members in enumerate([self.ranks, *subgroups])]
        self.groups = [tuple(group for group in groups if rank in group.members) for rank in self.ranks]
        self.has_optimizer, self.is_timed, self.paused, self.compute = True, False, "", COMPUTE
        self.microbatches = 0  # with any, the ranks are the stages of a pipeline
        self.batches_per_step, self.cpu_waiting = 1, 0.0
        self.now = self.profiled_s = 0.0
        self.slow, self.stragglers = [], []  # (time, message) and (time, rank, message)
        self._fault, self._checked_at = healthy, 0.0
        self._starts, self._work = [0.0], []
        self._sums = [(0.0, 0, [Counter() for _ in self.ranks])]  # squares, batches and uses before each step
        self._heartbeats, self._heartbeat_at, self._heard_at = random.Random(seed), 0.0, 0.0

    def run(self, seconds, fault=healthy):
        """Returns the job, with only this call's warnings. It profiles when asked to, as the coordinator does."""
        self._fault, self.slow, self.stragglers, until = fault, [], [], self.now + seconds
        while self.now < until:
            if wanted_s := self.detector.wanted_s(self.now):
                began, before = self.now, self._step_at(self.now)
                self._advance(wanted_s)
                self.profiled_s += wanted_s
                profiles = {rank: self._profile(rank, began) for rank in self.ranks}
                has_moved = self._step_at(self.now) > before
                self._heard_at = self.now  # a hook sends more heartbeats during a profile
                found = self.detector.add_profile(self.now, profiles, self.statuses(), has_moved)
                self.stragglers += [(self.now, each.rank, each.message) for each in found]
            else:
                self._advance(self._checked_at + CHECK_S - self.now)
        return self

    @property
    def named(self):
        return sorted(rank for _, rank, _ in self.stragglers)

    def statuses(self):
        """As of the last heartbeat."""
        while self._heartbeat_at <= self.now:
            self._heard_at = max(self._heard_at, self._heartbeat_at)
            self._heartbeat_at += jittered(regular_gap_s(self._heartbeat_at), self._heartbeats)
        step = self._step_at(self._heard_at)
        squares, batches, uses = self._sums[step]
        steps = step if self.has_optimizer else 0
        transfers = 2 * step * self.microbatches
        return {
            rank: RankStatus(
                str(rank),
                groups=self.groups[rank],
                counters=tuple(SequenceCounter(step, transfers=0 if n else transfers) for n in range(len(groups))),
                progress=step,
                still_s=(self._heard_at - self._starts[step]) // HEARTBEAT_S * HEARTBEAT_S,
                paused=self.paused,
                totals=StepTotals(
                    self._heard_at,
                    steps,
                    self._starts[step],
                    squares,
                    batches,
                    *(uses[rank][x] for x in (TimeUse.GC, TimeUse.LOADER, TimeUse.CHECKPOINT, TimeUse.THROTTLING)),
                    moved_at=self._starts[step] + self._heartbeats.uniform(0, LOOK_EVERY_S),
                ),
            )
            for rank, groups in enumerate(self.groups)
        }

    def _advance(self, seconds):
        until = self.now + seconds
        while self._checked_at + CHECK_S <= until + 1e-9:
            self.now = self._checked_at = self._checked_at + CHECK_S
            self.slow += [(self.now, message) for message in self.detector.observe(self.now, self.statuses())]
        self.now = max(self.now, until)

    def _step_at(self, time):
        while self._starts[-1] <= time:
            self._add_step()
        return bisect.bisect_right(self._starts, time) - 1

    def _add_step(self):
        step, began = len(self._work), self._starts[-1]
        work = [
            [
                (TimeUse.CODE, self.compute, self.step_s * self.random.lognormvariate(0, self.noise)),
                *self._fault(rank, step, began),
            ]
            for rank in self.ranks
        ]
        lengths = [sum(seconds for *_, seconds in each) for each in work]
        bubble_s = (sum(lengths) - max(lengths)) / self.microbatches if self.microbatches else 0.0
        took_s = max(lengths) + bubble_s + self.transfer * self.step_s
        squares, batches, uses = self._sums[-1]
        uses = [old + Counter({use: s for use, _, s in own[1:]}) for old, own in zip(uses, work, strict=True)]
        self._sums.append((squares + took_s**2, batches + self.batches_per_step, uses))
        self._work.append(work)
        self._starts.append(began + took_s)

    def _profile(self, rank, began):
        wait = (TimeUse.COMMUNICATION if self.groups[rank][0].on_host else TimeUse.GPU), SYNC
        spent, by_step, time, in_collectives_s, throttled_s = Counter(), Counter(), began, 0.0, 0.0
        while time < self.now:
            time += (gap_s := sampler.SAMPLE_EVERY_S * self.random.uniform(0.7, 1.3))
            step = self._step_at(time)
            into = time - self._starts[step]
            use, place = next((each[:2] for each in self._work[step][rank] if (into := into - each[2]) < 0), wait)
            in_collectives_s += gap_s * (into >= 0)
            throttled_s += gap_s * (use is TimeUse.THROTTLING)
            spent[{TimeUse.GPU: wait, TimeUse.THROTTLING: (TimeUse.CODE, COMPUTE)}.get(use, (use, place))] += gap_s
            by_step[place, step] += gap_s * (use is TimeUse.CODE)
        first, last = self._step_at(began), self._step_at(self.now)
        delays = [TimeSpent(TimeUse.CODE, s, *key) for key, s in by_step.items() if s >= sampler.MIN_STEP_ITEM_S]
        for step in range(max(first - 2, 0), last):
            exact = (each for each in self._work[step][rank] if each[0] in (TimeUse.GC, TimeUse.LOADER))
            delays += [TimeSpent(use, seconds, step=step) for use, _, seconds in exact]
        steps = {
            "first_step": first,
            "last_step": last,
            "step_s": (self._starts[last] - self._starts[first]) / max(last - first, 1),
            "delays": tuple(delays),
        }
        return RankProfile(
            rank=rank,
            seconds=time - began,
            spent=tuple(TimeSpent(use, seconds, place) for (use, place), seconds in spent.items()),
            cpu_wait_s=throttled_s + self.cpu_waiting * (time - began),
            throttled_s=throttled_s,
            timing_is_on=self.is_timed,
            collective_share=max(0.001, in_collectives_s / (time - began)) if self.is_timed else 0.0,
            **steps if self.has_optimizer else {},
        )
