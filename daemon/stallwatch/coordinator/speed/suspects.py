"""Confirms stragglers from a series of profiles, which is much quicker than counting heartbeats.

A rank that lags in one profile becomes a suspect, and profiles follow each other until it is confirmed or cleared.
"""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, variance

from stallwatch.coordinator.speed.lags import Lag, Lags
from stallwatch.coordinator.speed.profiles import JobProfile

SUSPECT_SHARE = 0.6  # of the cost that is worth a warning
MIN_SERIES_S, MIN_PROFILES, MAX_PROFILES = 17.0, 5, 16
# How unlikely to be chance the lag must be, as a z-score. A job is looked at for weeks, so a suspicion that comes from
# nothing but a routine look has to meet a higher bar than one at the job's start or after its steps have grown longer.
NEEDED_Z, ROUTINE_Z = 4.0, 5.0
CLEARED_AFTER = 2  # profiles
MAX_SUSPECTS = 64


@dataclass
class Series:
    """The profiles since a rank became a suspect, and its lag in each."""

    needed_z: float
    lags: list[Lag] = field(default_factory=list)
    profiles: list[JobProfile] = field(default_factory=list)

    @property
    def cost(self) -> float:
        return fmean(each.cost for each in self.lags)

    @property
    def needed(self) -> float:
        return fmean(each.needed for each in self.lags)

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.profiles)

    def is_convincing(self) -> bool:
        costs = [each.cost for each in self.lags]
        if self.seconds < MIN_SERIES_S or len(costs) < MIN_PROFILES or self.cost < self.needed:
            return False
        if min(costs[-2:]) < self.needed / 2:
            return False
        freedom, t_squared = len(costs) - 1, self.cost**2 * len(costs) / max(variance(costs), 1e-6)
        return (freedom - 0.5) * math.log1p(t_squared / freedom) >= self.needed_z**2  # Student's t as a normal score


class Suspects:
    """The suspected and the confirmed stragglers of one job."""

    def __init__(self) -> None:
        self._suspects: dict[int, Series] = {}
        self._confirmed: dict[int, list[Lag]] = {}

    @property
    def are_open(self) -> bool:
        return bool(self._suspects)

    @property
    def ranks(self) -> list[int]:
        """The confirmed stragglers, and then the suspects."""
        return [*self._confirmed, *self._suspects]

    @property
    def costs(self) -> Mapping[int, float]:
        """For each confirmed straggler, the share of the job's time that it costs."""
        return {rank: max(0.0, fmean(each.cost for each in lags)) for rank, lags in self._confirmed.items()}

    def clear(self) -> None:
        """For when the series is broken, as by a pause."""
        self._suspects = {}

    def add(self, profile: JobProfile, lags: Lags, is_routine: bool) -> dict[int, Series]:
        """Returns the ranks that this profile has confirmed."""
        found = {rank: lag for rank in profile.ranks if (lag := lags.of(rank))}
        recent = {x: [*old[1 - CLEARED_AFTER :], found[x]] for x, old in self._confirmed.items() if x in found}
        confirmed = {rank: each for rank, each in recent.items() if not _has_recovered(each)}
        new = (x for x, lag in found.items() if lag.cost >= SUSPECT_SHARE * lag.needed and x not in confirmed)
        suspects, named = {}, {}
        for rank in {*self._suspects, *heapq.nlargest(MAX_SUSPECTS, new, key=lambda x: found[x].cost)} & found.keys():
            series = self._suspects.get(rank) or Series(ROUTINE_Z if is_routine else NEEDED_Z)
            series.lags.append(found[rank])
            series.profiles.append(profile)
            if len(series.lags) == 2 and series.lags[0].cost < 0.75 * series.lags[1].cost:
                del series.lags[0], series.profiles[0]  # it turned slow during the first
            if series.is_convincing():
                named[rank], confirmed[rank] = series, series.lags[-CLEARED_AFTER:]
            elif len(series.lags) < MAX_PROFILES and _is_promising(series):
                suspects[rank] = series
        self._suspects, self._confirmed = suspects, confirmed
        return named


def _is_promising(series: Series) -> bool:
    share = SUSPECT_SHARE if len(series.lags) < 4 else 0.9
    return series.cost >= share * series.needed and fmean(each.cost for each in series.lags[-2:]) > series.needed / 4


def _has_recovered(lags: Sequence[Lag]) -> bool:
    return all(each.cost < each.needed / 2 for each in lags)
