"""Finds, in one profile, the ranks that work for longer than their peers and so keep them waiting."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from stallwatch.coordinator.speed.profiles import JobProfile
from stallwatch.model.cluster import RankStatus
from stallwatch.model.ranks import Members

MIN_COST = 0.10  # share of time
MIN_EXTRA_S = 0.002  # in a step. Less than that is the ordinary asymmetry of a collective.
# A pipeline's bubbles make a slow stage cost less, so there it is enough to be this much slower, at half the cost.
STAGE_SLOWER = 0.18
ALIKE = 0.8  # the quickest of the other stages does at least this share of the slowest one's work
END_STAGE_BY_DESIGN = 1.75  # a first or last stage that has always had this much more work is taken to be meant to
MIN_TRANSFERS = 8
MIN_MEASURED = 0.8  # of a group's live members
MAX_GROUPS = 16
MAX_PEERS = 32


class Lag(NamedTuple):
    """How one rank compares with its peers, in the group where it stands out least. All figures are shares of time."""

    cost: float  # its work, less theirs
    needed: float  # the least cost that is worth a warning
    own_waiting: float
    peers: tuple[int, ...]
    host_cost: float = 0.0  # the same by the hosts' samples alone, where `cost` comes from the GPUs
    is_stage: bool = False  # of a pipeline without replicas


class _Group:
    """The measured members of one group, ordered by their work."""

    def __init__(self, members: Iterable[int], work: Callable[[int], float]) -> None:
        self.by_work = sorted(members, key=work)
        self._work = work
        self._stride = max(1, len(self.by_work) // MAX_PEERS)
        self.ends = min(self.by_work), max(self.by_work)

    def typical_without(self, rank: int) -> float:
        """The others' median work. Where there are two in the middle, it is the greater."""
        middle = (len(self.by_work) - 1) // 2
        low, high = map(self._work, self.by_work[middle : middle + 2])
        return high if self._work(rank) <= low else low

    def peers_of(self, rank: int) -> tuple[int, ...]:
        return tuple(each for each in self.by_work[:: self._stride] if each != rank)


class Lags:
    """Compares the ranks of one profile. `first` are the job's first profiles, which a stage is also compared with."""

    def __init__(self, profile: JobProfile, statuses: Mapping[int, RankStatus], first: Sequence[JobProfile] = ()):
        self._profile, self._statuses, self._first = profile, statuses, first
        ranks = profile.ranks
        # On a GPU, a host that is quicker need not wait. It runs ahead instead, and shows a shorter step.
        by_own_step = profile.on_device and not profile.is_timed and all(x.step_s > 0 for x in ranks.values())
        self._scale = {rank: x.step_s if by_own_step else 1.0 for rank, x in ranks.items()}
        self._waiting = {rank: x.collective_share if profile.is_timed else x.waiting for rank, x in ranks.items()}
        self._groups: dict[Members, _Group | None] = {}
        self._has_lone_stages = any(_transfers(each) and not _has_replicas(each) for each in statuses.values())

    def of(self, rank: int) -> Lag | None:
        """None if the rank or too many of its peers were not measured."""
        if rank not in self._profile.ranks or rank not in self._statuses:
            return None
        status = self._statuses[rank]
        members = sorted({each.members for each in status.groups if len(each.members) > 1}, key=len)[:MAX_GROUPS]
        groups = [self._group(each) for each in members if rank in each]
        measured = [each for each in groups if each]
        if not measured or len(measured) < len(groups):
            return None
        group = max(measured, key=lambda each: each.typical_without(rank))
        own, typical = self._work(rank), group.typical_without(rank)
        cost, needed, peers = (own - typical) / self._scale[rank], MIN_COST, group.peers_of(rank)
        if _transfers(status):
            needed = min(MIN_COST, max(MIN_COST / 2.5, STAGE_SLOWER * typical / self._scale[rank]))
        is_stage = self._has_lone_stages and _transfers(status)
        if is_stage and not self._is_like_the_others(rank, measured[-1]):
            cost = self._cost_of_change(rank, measured[-1].peers_of(rank))
        if self._profile.step_s > 0:
            needed = max(needed, MIN_EXTRA_S / self._profile.step_s)
        hosts = self._profile.ranks
        host_cost = fmean(hosts[peer].waiting for peer in peers) - hosts[rank].waiting
        return Lag(cost, needed, self._waiting[rank], peers, host_cost if self._profile.is_timed else cost, is_stage)

    def _work(self, rank: int) -> float:
        return (1 - self._waiting[rank]) * self._scale[rank]

    def _group(self, members: Members) -> _Group | None:
        if members not in self._groups:
            ranks = members if len(members) <= len(self._statuses) else (x for x in self._statuses if x in members)
            live = [rank for rank in ranks if rank in self._statuses]
            measured = [rank for rank in live if rank in self._profile.ranks]
            is_enough = len(measured) >= max(2, MIN_MEASURED * len(live))
            self._groups[members] = _Group(measured, self._work) if is_enough else None
        return self._groups[members]

    def _is_like_the_others(self, rank: int, stages: _Group) -> bool:
        """Whether the stages seem meant to be equal, so that this one can be held to the others."""
        others = [self._work(peer) for peer in stages.peers_of(rank)]
        is_heavy_end = rank in stages.ends and self._work(rank) >= END_STAGE_BY_DESIGN * max(others)
        return len(others) > 1 and min(others) >= ALIKE * max(others) and not is_heavy_end

    def _cost_of_change(self, rank: int, peers: Sequence[int]) -> float:
        """How much more the stage works in a step than it did at first, beyond any change that the others share."""
        now, ranks = self._profile, (rank, *peers)
        first = [each for each in self._first if each.step_s > 0 and all(x in each.ranks for x in ranks)]
        if not first or now.step_s <= 0 or any(each is now for each in first):
            return 0.0

        def work_s(profiles: Sequence[JobProfile], ranks: Sequence[int]) -> float:
            waits = ((x, x.ranks[rank]) for x in profiles for rank in ranks)
            return fmean(x.step_s * (1 - (own.collective_share if x.is_timed else own.waiting)) for x, own in waits)

        shared = max(1.0, work_s([now], peers) / max(work_s(first, peers), 1e-9))
        return (work_s([now], [rank]) - shared * work_s(first, [rank])) / now.step_s


def _transfers(status: RankStatus) -> bool:
    return sum(counter.transfers for counter in status.counters) >= MIN_TRANSFERS


def _has_replicas(status: RankStatus) -> bool:
    """Whether it calls collectives in a group smaller than the world, as data and tensor parallel ranks do."""
    world = max((len(group.members) for group in status.groups), default=0)
    return any(
        counter.issued > 0 and not counter.transfers and 1 < len(group.members) < world
        for group, counter in zip(status.groups, status.counters, strict=False)
    )
