"""Compares a job's latest step times with its own past, and with its earlier runs.

A slowdown has to last, and to stand out from the job's own noise. So one evaluation or checkpoint is none, and neither
are slow stretches of a kind that the job has always had.
"""

import math
from collections.abc import Sequence
from statistics import median, median_low, pstdev
from typing import NamedTuple

from stallwatch.coordinator.speed.rate import Window

MIN_LOSS = 0.15  # of the job's rate
RECENT, MIN_PAST = 4, 2  # windows. Three of the recent ones must be slow.
# Stalls that come and go are looked for over more windows, of which the slowest few are ignored.
LONG_RECENT, LONG_IGNORED, MIN_LONG_PAST = 16, 3, 24
NEEDED_Z, FEW_STEPS = 5.0, 6
STEADY = 0.05  # the most by which the windows of a steady job vary
MAX_WINDOWS = 512
NEW_NORMAL_S = 3600.0  # a job that stays slow for this long has that as its usual speed
_SD_PER_MAD = 1.48


class Slowdown(NamedTuple):
    """The time of a step, or of an operation, now and before."""

    now_s: float
    usual_s: float
    over_s: float  # how long it was measured for
    against_earlier_runs: bool = False

    @property
    def loss(self) -> float:
        return 1 - self.usual_s / self.now_s


class Past:
    """The windows of one run. Older ones are thinned out, so the list covers the whole run."""

    def __init__(self) -> None:
        self.slowdown: Slowdown | None = None
        self._windows: list[Window] = []
        self._slow_windows: list[Window] = []  # since the slowdown was found
        self._slow_s = 0.0
        self._has_compared_runs = False

    @property
    def usual_s(self) -> float:
        """0 until there is a window."""
        if self.slowdown and not self.slowdown.against_earlier_runs:
            return self.slowdown.usual_s
        return _typical(self._windows[:-RECENT] or self._windows[:MIN_PAST]) if self._windows else 0.0

    @property
    def is_steady(self) -> bool:
        """Whether its steps vary so little that longer ones are a sign of something."""
        past = self._windows[-LONG_RECENT:]
        return not past or math.sqrt(_variance(past)) <= STEADY * _typical(past)

    @property
    def typical_s(self) -> float:
        """For the history. 0 if the run is too short to tell."""
        windows = self._windows + self._slow_windows
        return _typical(windows) if len(windows) >= MIN_PAST else 0.0

    def add(self, window: Window, earlier_runs_s: float = 0.0) -> None:
        if self.slowdown:
            self._follow(self.slowdown, window)
            return
        windows = self._windows
        windows.append(window)
        if len(windows) > MAX_WINDOWS:
            del windows[1:-LONG_RECENT:2]
        self.slowdown = _steady(windows) or _fitful(windows) or self._against_runs(earlier_runs_s)
        if self.slowdown:
            self._windows, self._slow_windows, self._slow_s = windows[:-RECENT], windows[-RECENT:], 0.0

    def _against_runs(self, usual_s: float) -> Slowdown | None:
        recent = self._windows[-RECENT:]
        if self._has_compared_runs or not usual_s or len(self._windows) < RECENT + MIN_PAST:
            return None
        found = Slowdown(min(each.each_s for each in self._windows), usual_s, _seconds(recent), True)
        self._has_compared_runs = found.loss >= MIN_LOSS and _is_significant(found, recent, self._windows)
        return found if self._has_compared_runs else None

    def _follow(self, known: Slowdown, window: Window) -> None:
        recent = self._slow_windows = [*self._slow_windows[1 - LONG_RECENT :], window]
        self._slow_s += window.seconds
        limit_s = known.usual_s / (1 - MIN_LOSS / 2)
        if self._slow_s >= NEW_NORMAL_S:
            self.slowdown, self._windows, self._slow_windows = None, recent, []
        elif all(each.each_s < limit_s for each in recent[-RECENT:]):
            # The slow windows join the past, so that a stretch like this one is no news the next time.
            self.slowdown, self._windows, self._slow_windows = None, self._windows + recent, []
        elif (now_s := _second_quickest(recent[-RECENT:])) >= limit_s:
            self.slowdown = known._replace(now_s=now_s, over_s=_seconds(recent[-RECENT:]))


def _steady(windows: Sequence[Window]) -> Slowdown | None:
    past, recent = windows[:-RECENT], windows[-RECENT:]
    if len(past) < MIN_PAST:
        return None
    found = Slowdown(_second_quickest(recent), _typical(past), _seconds(recent))
    older = sorted(each.each_s for each in past[: max(MIN_PAST, 2 * len(past) // 3)])
    is_new = found.now_s > 1.03 * older[int(0.9 * (len(older) - 1))]
    return found if is_new and _is_a_loss(found, recent, past) and _is_significant(found, recent, past) else None


def _fitful(windows: Sequence[Window]) -> Slowdown | None:
    past, recent = windows[:-LONG_RECENT], windows[-LONG_RECENT:]
    if len(past) < MIN_LONG_PAST:
        return None
    kept = sorted(recent, key=lambda each: each.each_s)[:-LONG_IGNORED]
    found = Slowdown(_pooled(kept), _pooled(past), _seconds(recent))
    error = pstdev(each.each_s for each in past) * math.sqrt(1 / len(kept) + 1 / len(past))
    return found if _is_a_loss(found, kept, past) and found.now_s - found.usual_s >= NEEDED_Z * error else None


def _is_a_loss(found: Slowdown, recent: Sequence[Window], past: Sequence[Window]) -> bool:
    """A step that takes more batches than before, as when the batch size ramps up, may take longer too."""
    now, before = (median(each.batches / each.done for each in windows) for windows in (recent, past))
    more_work = max(1.0, now / before) if before else 1.0
    return 1 - more_work * found.usual_s / found.now_s >= MIN_LOSS


def _is_significant(found: Slowdown, recent: Sequence[Window], past: Sequence[Window]) -> bool:
    """A few steps say little about a job's noise, so the bar is higher for them."""
    past_variance = _variance(past)
    variance = past_variance / len(past) + max(past_variance, _variance(recent)) / len(recent)
    needed_z = NEEDED_Z * (1 + FEW_STEPS / sum(each.done for each in past))
    return found.now_s - found.usual_s >= needed_z * math.sqrt(variance)


def _variance(windows: Sequence[Window]) -> float:
    """Of one window's step time. Medians keep a single long step, as with an evaluation, from hiding a real change."""
    usual_s = _typical(windows)
    between = (_SD_PER_MAD * median_low(abs(each.each_s - usual_s) for each in windows)) ** 2
    # The median of the variances of a few steps falls short of the true one.
    return max(between, median_low(each.variance / each.done * (1 + FEW_STEPS / each.done) for each in windows))


def _typical(windows: Sequence[Window]) -> float:
    return median(each.each_s for each in windows)


def _second_quickest(windows: Sequence[Window]) -> float:
    return sorted(each.each_s for each in windows)[1]


def _pooled(windows: Sequence[Window]) -> float:
    return _seconds(windows) / sum(each.done for each in windows)


def _seconds(windows: Sequence[Window]) -> float:
    return sum(each.seconds for each in windows)
