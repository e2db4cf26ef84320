"""Counts of one probe's results."""

from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass, field

from stallwatch.model.checks import RATE_WINDOW, Result

LATENCY_BOUNDS_S = (0.01, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)


@dataclass
class Window:
    """Whether each of the latest runs passed."""

    passed: deque[bool] = field(default_factory=lambda: deque(maxlen=RATE_WINDOW))

    @property
    def failures(self) -> int:
        return self.passed.count(False)

    @property
    def pass_rate(self) -> float | None:
        return 1 - self.failures / len(self.passed) if self.passed else None


@dataclass
class RankTally:
    """The results and durations of one probe on one rank."""

    results: Counter[Result] = field(default_factory=Counter)
    window: Window = field(default_factory=Window)
    latencies: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS_S) + 1))
    seconds: float = 0.0
    unjudged: int = 0  # runs whose output the agent could not validate


@dataclass
class ProbeTally:
    """The results of one probe on all of a job's ranks on this node."""

    ranks: dict[int, RankTally] = field(default_factory=dict)
    window: Window = field(default_factory=Window)
    tolerated_failure_rate: float = 0.0
    last_failure: str = ""
    switched_off: str = ""

    def rank(self, rank: int) -> RankTally:
        return self.ranks.setdefault(rank, RankTally())

    def add(self, rank: int, result: Result, seconds: float) -> None:
        tally = self.rank(rank)
        tally.results[result] += 1
        tally.latencies[bisect_left(LATENCY_BOUNDS_S, seconds)] += 1
        tally.seconds += seconds
        for window in (self.window, tally.window):
            window.passed.append(result is Result.PASSED)

    @property
    def is_failing(self) -> bool:
        # Divide by the full window even before it has filled, so that a failed first run is not a rate of 100%.
        return self.window.failures / RATE_WINDOW > self.tolerated_failure_rate
