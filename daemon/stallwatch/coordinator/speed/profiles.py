"""One profile of all of a job's ranks, and sums over several."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, median_low
from typing import NamedTuple

from stallwatch.model.frames import Frame
from stallwatch.model.steps import RankProfile
from stallwatch.model.text import printable
from stallwatch.model.vocabulary import TimeUse

WAITS = (TimeUse.COMMUNICATION, TimeUse.GPU)
MIN_TURN_S = 0.08  # a line's extra time in one step counts only if it spans several samples
_WORDS = {
    TimeUse.LOADER: "the data loader",
    TimeUse.GC: "garbage collection",
    TimeUse.CHECKPOINT: "saving checkpoints",
    TimeUse.THROTTLING: "CPU throttling",
    TimeUse.CPU_WAIT: "waiting for a free CPU",
    TimeUse.GPU: "waiting for the GPU",
    TimeUse.COMMUNICATION: "communication",
}


class Item(NamedTuple):
    """Something that takes time."""

    use: TimeUse
    place: Frame | None = None

    def __str__(self) -> str:
        place = self.place and printable(str(self.place), 200)
        if self.use not in _WORDS:
            return place or "other code"
        return f"{_WORDS[self.use]} at {place}" if place else _WORDS[self.use]


@dataclass
class Turns:
    """What one item costs, given that each step waits for the rank on which it takes longest."""

    lost_s: float = 0.0
    of_s: float = 0.0
    slowest: Counter[int] = field(default_factory=Counter)  # in how many steps each rank was that one
    shared: int = 0  # steps in which most ranks were on its line

    @property
    def cost(self) -> float:
        return min(1.0, self.lost_s / self.of_s) if self.of_s > 0 else 0.0

    @property
    def moves(self) -> bool:
        """Whether no single rank has most of it. A line that all ranks run can seem so at the edges of a profile."""
        steps = self.slowest.total()
        return len(self.slowest) > 1 and max(self.slowest.values()) <= 0.7 * steps and 10 * self.shared <= steps


@dataclass(frozen=True)
class JobProfile:
    """The profiles that a job's ranks took at the same time. There is at least one."""

    ranks: Mapping[int, RankProfile]
    ended_at: float = 0.0
    step_s: float = 0.0  # 0 where unknown
    on_device: bool = False

    @cached_property
    def seconds(self) -> float:
        return median_low(each.seconds for each in self.ranks.values())

    @cached_property
    def is_timed(self) -> bool:
        """Whether the time in collectives is known from the GPUs themselves."""
        return all(each.collective_share > 0 for each in self.ranks.values())

    @cached_property
    def waiting(self) -> float:
        return fmean(each.waiting for each in self.ranks.values())

    @cached_property
    def cpu_waiting(self) -> float:
        return fmean(each.cpu_wait_s / each.seconds for each in self.ranks.values())

    @cached_property
    def turns(self) -> dict[Item, Turns]:
        first = min(each.first_step for each in self.ranks.values())
        last = min(each.last_step for each in self.ranks.values())
        by_step: dict[tuple[Item, int], dict[int, float]] = defaultdict(dict)
        for rank, profile in self.ranks.items():
            for each in profile.delays:
                if each.use is TimeUse.CODE or 0 < first <= each.step < last:
                    by_step[Item(each.use, each.place), each.step][rank] = each.seconds
        found: dict[Item, Turns] = defaultdict(Turns)
        for (item, _), seconds in by_step.items():
            slowest = max(seconds, key=seconds.__getitem__)
            # A line that most ranks run in the same step is their ordinary work, however unevenly it is shared.
            if item.use is TimeUse.CODE and 2 * len(seconds) > len(self.ranks):
                found[item].shared += 1
            elif item.use is not TimeUse.CODE or seconds[slowest] >= MIN_TURN_S:
                found[item].lost_s += seconds[slowest]
                found[item].slowest[slowest] += 1
        self_timed_s = (last - first) * self.step_s
        for item, turns in found.items():
            turns.of_s = self.seconds if item.use is TimeUse.CODE else max(self_timed_s, turns.lost_s)
        return dict(found)


def turns_in(profiles: Sequence[JobProfile]) -> dict[Item, Turns]:
    """The sums over several profiles. One in which an item does not appear adds only its length."""
    totals = {item: Turns() for profile in profiles for item in profile.turns}
    for item, total in totals.items():
        for profile in profiles:
            turns = profile.turns.get(item) or Turns(of_s=profile.seconds)
            total.lost_s, total.of_s = total.lost_s + turns.lost_s, total.of_s + turns.of_s
            total.slowest += turns.slowest
            total.shared += turns.shared
    return totals


def shares(profiles: Iterable[JobProfile], ranks: Iterable[int]) -> dict[Item, float]:
    """The share of those ranks' time that each item took. Waits for a CPU overlap the other items."""
    wanted, seconds, total_s = list(ranks), defaultdict[Item, float](float), 0.0
    for own in (profile.ranks[rank] for profile in profiles for rank in wanted if rank in profile.ranks):
        total_s += own.seconds
        for each in own.spent:
            seconds[Item(each.use, each.place)] += each.seconds
        seconds[Item(TimeUse.THROTTLING)] += own.throttled_s
        seconds[Item(TimeUse.CPU_WAIT)] += own.cpu_wait_s - own.throttled_s
    return {item: min(1.0, value / total_s) for item, value in seconds.items() if value > 0}
