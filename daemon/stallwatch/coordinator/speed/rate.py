"""A job's step time, from one rank's optimizer, or else from its collectives. All times are on that rank's clock."""

from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from stallwatch.model.cluster import RankStatus
from stallwatch.model.steps import StepTotals

WINDOW_S = 8.0
# A window has at least this many steps. Heartbeats time collectives only roughly, so those need more.
WINDOW_STEPS, WINDOW_PATTERNS = 4, 8
LATEST_S, SHOWN_S = 3.0, 15.0
# An optimizer that has stopped this early was only warming up, for a CUDA graph or for torch.compile.
WARM_UP_STEPS, WARM_UP_S = 8, 300.0
MIN_REPEATS = 4  # of a pattern


class Window(NamedTuple):
    """Some seconds of whole steps. Without an optimizer, `done` counts operations."""

    done: int
    seconds: float
    variance: float = 0.0  # of its steps' times; 0 where unknown
    batches: int = 0

    @property
    def each_s(self) -> float:
        return self.seconds / self.done


class _Point(NamedTuple):
    done: int
    at: float
    squares: float = 0.0
    batches: int = 0


class StepRate:
    """Follows the lowest live rank that has an optimizer. `restarts` rises when it has to begin again with another."""

    def __init__(self) -> None:
        self.has_optimizer = False
        self.pattern = 0  # how many operations repeat as one step; 0 where that is not known
        self.rank = self.setup = self.restarts = 0
        self._source: tuple[str, int, bool] | None = None
        self._points: deque[_Point] = deque(maxlen=32)
        self._start: _Point | None = None
        self._moves = 0  # since the window's start

    @property
    def per_step(self) -> int:
        """How many of what is counted make a step, or 0."""
        return 1 if self.has_optimizer else self.pattern

    @property
    def steps(self) -> int | None:
        return self._points[-1].done // self.per_step if self._points and self.per_step else None

    def each_s(self, over_s: float = SHOWN_S) -> float:
        """The recent time of one of what is counted, or 0."""
        if len(self._points) < 2:
            return 0.0
        last = self._points[-1]
        first = next((each for each in reversed(self._points) if last.at - each.at >= over_s), self._points[0])
        return (last.at - first.at) / (last.done - first.done)

    def step_s(self, over_s: float = SHOWN_S) -> float:
        return self.each_s(over_s) * self.per_step

    def observe(self, statuses: Mapping[int, RankStatus]) -> Window | None:
        """Takes the latest status of each live rank. Returns a window if one has just ended."""
        measured = {rank: x.totals for rank, x in statuses.items() if x.totals and x.totals.is_well_formed}
        if not measured:
            return None
        stepping = [rank for rank, totals in measured.items() if _is_stepping(totals)]
        self.rank, self.has_optimizer = min(stepping or measured), bool(stepping)
        status, totals = statuses[self.rank], measured[self.rank]
        self.setup = totals.setup
        if self.has_optimizer:
            point = _Point(totals.steps, totals.stepped_at, totals.step_squares, totals.batches)
        else:
            operations = sum(max(x.issued, 0) + (0 if x.mixed else x.transfers) for x in status.counters)
            moved_at = totals.moved_at or totals.clock_s - status.still_s
            point = _Point(operations, min(max(moved_at, 0.0), totals.clock_s))
        source = status.process, status.generation, self.has_optimizer
        if source != self._source or (self._points and point.done < self._points[-1].done):
            self._source, self._start, self.restarts = source, None, self.restarts + 1
            self._points.clear()
        if point.done <= 0 or (self._points and not _is_after(point, self._points[-1])):
            return None
        self._points.append(point)
        return self._end_window(point)

    def _end_window(self, point: _Point) -> Window | None:
        start, self._moves = self._start, self._moves + 1
        if start is None:
            self._start, self._moves = point, 0
            return None
        count, seconds = point.done - start.done, point.at - start.at
        if self.has_optimizer:
            is_enough = count >= WINDOW_STEPS
        else:
            is_enough = count >= WINDOW_PATTERNS * self.pattern if self.pattern else self._moves >= WINDOW_PATTERNS
        if seconds < WINDOW_S or not is_enough:
            return None
        self._start, self._moves = point, 0
        variance = max(0.0, (point.squares - start.squares - seconds * seconds / count) / (count - 1))
        return Window(count, seconds, variance, max(0, point.batches - start.batches))


def _is_after(point: _Point, earlier: _Point) -> bool:
    return point.done > earlier.done and point.at > earlier.at


def _is_stepping(totals: StepTotals) -> bool:
    return totals.steps >= WARM_UP_STEPS or (totals.steps > 0 and totals.clock_s - totals.stepped_at < WARM_UP_S)


def pattern_length(calls: Sequence[Hashable]) -> int:
    """The length of the pattern whose repeats reach furthest back from the end, or 0 if none repeats."""
    backwards, size = calls[::-1], len(calls)
    matches = [0] * size  # the Z algorithm: for how long the sequence equals itself when shifted by each length
    left = right = best = best_reach = 0
    for shift in range(1, size):
        length = min(right - shift, matches[shift - left]) if shift < right else 0
        while shift + length < size and backwards[length] == backwards[shift + length]:
            length += 1
        matches[shift] = length
        if shift + length > right:
            left, right = shift, shift + length
        if shift + length >= MIN_REPEATS * shift and shift + length > best_reach:
            best, best_reach = shift, shift + length
    return best if 2 * best_reach >= size else 0
