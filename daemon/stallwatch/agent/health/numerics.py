"""Picks, from the ranks' reports of bad numbers, the one that came first.

One rank's NaN loss reaches every rank's gradients in the same step, and every rank's loss in the next.
"""

from dataclasses import dataclass

from stallwatch.model.checks import BadNumber
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import printable

SETTLE_S = 2.0  # a few heartbeats, for the other ranks' reports
OVER_AFTER_S = 60.0


def _order(number: BadNumber) -> tuple[int, bool]:
    return number.step, number.quantity != "loss"


@dataclass
class Outbreak:
    first: BadNumber
    ranks: set[int]
    last_seen: float
    settles_at: float | None  # None once it has been reported
    corrects: bool = False  # a later event was reported first

    @classmethod
    def begin(cls, number: BadNumber, rank: int, now: float) -> "Outbreak":
        return cls(number, {rank}, now, now + SETTLE_S)

    def is_over(self, now: float) -> bool:
        return self.settles_at is None and now - self.last_seen > OVER_AFTER_S

    def add(self, number: BadNumber, rank: int, now: float) -> None:
        self.last_seen = now
        if _order(number) < _order(self.first):
            self.first, self.ranks = number, {rank}
            if self.settles_at is None:
                self.settles_at, self.corrects = now + SETTLE_S, True
        elif _order(number) == _order(self.first):
            self.ranks.add(rank)

    def culprit(self, world_size: int) -> int:
        """A rank whose loss went first and alone, or -1. Gradients and the scale are shared, so they blame nobody."""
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
