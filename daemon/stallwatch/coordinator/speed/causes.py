"""Finds avoidable causes that take much of a job's time, from the totals that come with the heartbeats.

The rank on which a cause takes longest gives the least that it can cost, and the sum over all ranks gives the most.
Where only the sum is large, the ranks may be taking turns, and profiles have to tell.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import NamedTuple

from stallwatch.coordinator.speed.past import MIN_LOSS
from stallwatch.model.heartbeat import HEARTBEAT_S
from stallwatch.model.steps import StepTotals
from stallwatch.model.vocabulary import TimeUse

MIN_EPISODES, MAX_EPISODES = 4, 16  # windows in which the cause took at least half of MIN_LOSS
MIN_STEP_COST_S = 0.005  # in a job with very short steps, any overhead is a large share
MAX_NAMED = 64
_TOTALS: dict[TimeUse, Callable[[StepTotals], float]] = {
    TimeUse.GC: attrgetter("gc_s"),
    TimeUse.LOADER: attrgetter("loader_s"),
    TimeUse.CHECKPOINT: attrgetter("checkpoint_s"),
    TimeUse.THROTTLING: attrgetter("throttled_s"),
}


class Cost(NamedTuple):
    """The share of the job's time that one cause has taken."""

    share: float
    over_s: float
    ranks: tuple[int, ...] = ()  # those on which it took much; empty if that is all of them
    moves: bool = False  # from rank to rank


class _Episode(NamedTuple):
    """Running sums at the end of a window."""

    lost_s: float
    elapsed_s: float


class Causes:
    """A cause has to come back several times. Its cost is taken over whole cycles, such as between checkpoints."""

    def __init__(self) -> None:
        self.costs: dict[TimeUse, Cost] = {}
        self.at_most: dict[TimeUse, float] = dict.fromkeys(_TOTALS, 0.0)  # in the latest window
        self._totals: Mapping[int, StepTotals] = {}
        self._elapsed_s = 0.0
        self._lost_s = dict.fromkeys(_TOTALS, 0.0)
        self._episodes = {use: deque[_Episode](maxlen=MAX_EPISODES) for use in _TOTALS}

    def add_window(self, totals: Mapping[int, StepTotals], step_s: float, discard: bool = False) -> None:
        """`totals` are those of each live rank at the end of the window."""
        before, self._totals = self._totals, totals
        spans = {x: span for x in totals.keys() & before.keys() if (span := totals[x].clock_s - before[x].clock_s) > 0}
        if discard or not spans:
            return
        seconds = spans[min(spans)]
        self._elapsed_s += seconds
        for use, read in _TOTALS.items():
            shares = {x: min(1.0, max(0.0, read(totals[x]) - read(before[x])) / span) for x, span in spans.items()}
            most, self.at_most[use] = max(shares.values()), sum(shares.values())
            self._lost_s[use] += most * seconds
            if most >= MIN_LOSS / 2:
                self._episodes[use].append(_Episode(self._lost_s[use], self._elapsed_s))
                ranks = sorted(rank for rank, share in shares.items() if share >= most / 2)
                self._judge(use, () if len(ranks) == len(shares) else tuple(ranks[:MAX_NAMED]), step_s)
            elif use in self.costs and self._is_over(use):
                del self.costs[use]
                self._episodes[use].clear()

    def _judge(self, use: TimeUse, ranks: tuple[int, ...], step_s: float) -> None:
        *earlier, last = self._episodes[use]
        for first in reversed(earlier[: max(0, len(earlier) + 2 - MIN_EPISODES)]):
            over_s = last.elapsed_s - first.elapsed_s
            share = (last.lost_s - first.lost_s) / over_s
            # Checkpoints are only sampled by the heartbeats, so their share must be clear of the sampling error.
            error = 3 * math.sqrt(MIN_LOSS * HEARTBEAT_S / over_s) if use is TimeUse.CHECKPOINT else 0.0
            is_large = share >= MIN_LOSS + error and (not step_s or share * step_s >= MIN_STEP_COST_S)
            if use in self.costs or is_large:
                self.costs[use] = Cost(share, over_s, ranks)
                return

    def _is_over(self, use: TimeUse) -> bool:
        return self._elapsed_s - self._episodes[use][-1].elapsed_s > self.costs[use].over_s
