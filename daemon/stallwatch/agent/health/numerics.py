"""Finds which rank reported a bad number (NaN, infinity or a collapsed loss scale) first.

One rank's NaN loss reaches every rank's gradients in the same step, and every rank's loss in the next. So only the
earliest report points at the source.
"""

from dataclasses import dataclass

from stallwatch.model.checks import BadNumber
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import printable

WAIT_FOR_RANKS_S = 2.0  # a few heartbeats, in which the other ranks' reports arrive
OVER_AFTER_S = 60.0


def _order(number: BadNumber) -> tuple[int, bool]:
    """Sorts by step. Within a step, the loss is computed before the gradients."""
    return number.step, number.quantity != "loss"


@dataclass
class BadNumberReports:
    """The earliest of a series of bad numbers in one job, and the ranks that reported it."""

    first: BadNumber
    ranks: set[int]
    last_seen: float
    report_at: float | None  # None once it has been reported
    is_correction: bool = False  # a warning has already named a later step

    @classmethod
    def begin(cls, number: BadNumber, rank: int, now: float) -> "BadNumberReports":
        return cls(number, {rank}, now, now + WAIT_FOR_RANKS_S)

    def is_over(self, now: float) -> bool:
        """Whether a new bad number starts a new series."""
        return self.report_at is None and now - self.last_seen > OVER_AFTER_S

    def add(self, number: BadNumber, rank: int, now: float) -> None:
        self.last_seen = now
        if _order(number) < _order(self.first):
            self.first, self.ranks = number, {rank}
            if self.report_at is None:
                self.report_at, self.is_correction = now + WAIT_FOR_RANKS_S, True
        elif _order(number) == _order(self.first):
            self.ranks.add(rank)

    def culprit(self, world_size: int) -> int:
        """The only rank whose loss went bad first, or -1.

        All ranks share gradients and loss scale, so those blame no rank.
        """
        is_own = self.first.quantity == "loss" or world_size == 1
        return min(self.ranks) if is_own and len(self.ranks) == 1 else -1

    def message(self, spans_nodes: bool) -> str:
        number, ranks = self.first, name_ranks(self.ranks)
        value = printable(number.value, 20)
        if number.quantity == "loss scale":
            text = f"The loss scale has collapsed to {value} on {ranks}: every step from step {number.step} overflowed."
        else:
            text = f"The {number.quantity} became {value} first on {ranks}, at step {number.step}."
        if spans_nodes:
            text += " That is the earliest on this node; another node may report an earlier step."
        return text
