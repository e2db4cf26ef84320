"""A job of ranks in step, sampled as their hooks would sample it, for the straggler tests and benchmark."""

import random

from stallwatch.coordinator.detectors.stragglers import StragglerFinder
from stallwatch.hook.cadence import jittered
from stallwatch.model.cluster import RankStatus, WaitShare
from stallwatch.model.collectives import Group
from stallwatch.model.frames import Frame
from stallwatch.model.heartbeat import HEARTBEAT_S, regular_gap_s
from stallwatch.model.ranks import Members

LOOK_S = 2.0
COMPUTE, EXTRA = Frame("/srv/train.py", 10, "compute"), Frame("/srv/data.py", 20, "augment")


class SimulatedJob:
    """Each step, every rank computes for about step_s, does `extra_s(rank, now)` more, and waits for the rest."""

    def __init__(
        self,
        ranks,
        seed=0,
        step_s=0.1,
        noise=0.05,
        transfer=0.05,
        subgroups=(),
        backend="gloo",
        rare=False,
    ):
        """With `rare`, heartbeats come as today's hook sends them, and else twice a second, as from an older hook."""
        self.random, self.rare = random.Random(seed), rare
        self.finder = StragglerFinder()
        self.ranks = range(ranks)
        self.step_s, self.noise, self.transfer = step_s, noise, transfer
        groups = [Group(str(n), backend, Members.of(members)) for n, members in enumerate([self.ranks, *subgroups])]
        self.groups = [tuple(group for group in groups if rank in group.members) for rank in self.ranks]
        self.paces = [WaitShare()] * ranks
        self.slowdown = {}
        self.paused = {}
        self.now = 0.0
        self.warnings = []
        self._beat_at = [self.random.uniform(0, HEARTBEAT_S) for _ in self.ranks]
        self._steps, self._began, self._ends, self._work = 0, 0.0, 0.0, []

    def run(self, seconds, extra_s=lambda rank, now: 0.0):
        """Returns the ranks that were named meanwhile."""
        known = len(self.warnings)
        for _ in range(round(seconds / LOOK_S)):
            self.now += LOOK_S
            self._sample(min(self.now, self._ends))
            while self._ends < self.now:
                self._next_step(extra_s)
                self._sample(min(self.now, self._ends))
            self.warnings += [(self.now, *warning) for warning in self.finder.observe(self.now, self.statuses())]
        return sorted(rank for _, rank, _ in self.warnings[known:])

    def statuses(self):
        return {
            rank: RankStatus(
                str(rank),
                groups=self.groups[rank],
                progress=self._steps,
                still_s=(self.now - self._began) // HEARTBEAT_S * HEARTBEAT_S,
                paused=self.paused.get(rank, ""),
                pace=pace,
            )
            for rank, pace in enumerate(self.paces)
        }

    def _next_step(self, extra_s):
        self._steps, self._began = self._steps + 1, self._ends
        self._work = [
            (self.step_s * self.random.lognormvariate(0, self.noise), extra_s(rank, self._began)) for rank in self.ranks
        ]
        self._ends += max(map(sum, self._work)) + self.transfer * self.step_s

    def _sample(self, until):
        for rank, (compute, extra) in enumerate(self._work):
            while self._beat_at[rank] < until:
                into, old = self._beat_at[rank] - self._began, self.paces[rank]
                place = COMPUTE if into < compute else EXTRA if into < compute + extra else None
                slowdown = self.slowdown.get(rank, "")
                self.paces[rank] = WaitShare(old.beats + 1, old.blocked + (not place), place or old.place, slowdown)
                gap_s = regular_gap_s(self._beat_at[rank]) if self.rare else HEARTBEAT_S
                self._beat_at[rank] += jittered(gap_s, self.random)


def slow(*ranks, by_s=0.03):
    return lambda rank, now: by_s * (rank in ranks)
