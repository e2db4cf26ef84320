"""Follows one attempt for the history: when it began to train, and how its step time went."""

from collections import deque
from collections.abc import Iterable

from stallwatch.model.cluster import RankStatus

FIRST_GAP_S, MAX_POINTS = 2.0, 60


class TrainingStart:
    """Finds the time at which an attempt began to train, which is after it has loaded its checkpoint.

    That is its first optimizer step. Until there is one, it is when collectives began to come at a steady pace.
    """

    def __init__(self) -> None:
        self.at: float | None = None
        self.is_final = False
        self._collectives = 0
        self._moves: deque[float] = deque(maxlen=3)

    def observe(self, now: float, statuses: Iterable[RankStatus]) -> None:
        """Call it with each report, until `is_final`."""
        collectives = 0
        for status in statuses:
            if status.totals and status.totals.steps:
                self.at, self.is_final = now - max(0.0, status.totals.clock_s - status.totals.stepped_at), True
                return
            collectives = max(collectives, status.collectives)
        if self.at is None and collectives > self._collectives:
            self._collectives = collectives
            self._moves.append(now)
            moves = self._moves
            if len(moves) == moves.maxlen and moves[1] - moves[0] <= 2 * (moves[2] - moves[1]):
                self.at = moves[0]

    @property
    def best_guess(self) -> float | None:
        """For an attempt that has failed too soon to show a steady pace."""
        return self.at or (self._moves[-1] if self._moves else None)


class StepTimes:
    """A few step times, spread over the whole attempt. Each is a pair: the attempt's age, and the step time then."""

    def __init__(self) -> None:
        self.points: list[tuple[float, float]] = []
        self.steps: int | None = None
        self._gap_s = FIRST_GAP_S

    def observe(self, age_s: float, steps: int | None, step_s: float) -> None:
        if not step_s or steps == self.steps or (self.points and age_s - self.points[-1][0] < self._gap_s):
            return
        self.steps = steps
        self.points.append((round(age_s, 1), round(step_s, 6)))
        if len(self.points) > MAX_POINTS:
            self.points, self._gap_s = self.points[::2], 2 * self._gap_s
