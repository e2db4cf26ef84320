"""Finds stragglers: ranks that are slower than the others and keep them waiting.

Each heartbeat is a sample that finds a rank either waiting for other ranks or not. Ranks that run in step all take the
same time for a step, so the rank that waits least is the one that the others wait for. The gap between its share of
waiting and theirs is the share of the job's time that it costs. No timestamps are compared.

Heartbeats are summed in blocks of a few seconds. A rank is named if, over a window of recent blocks, the gap is large,
lasting and statistically significant in every one of its groups.
"""

import heapq
import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from statistics import NormalDist, median_low, variance
from typing import NamedTuple

from stallwatch.model.cluster import RankStatus, WaitShare
from stallwatch.model.frames import Frame
from stallwatch.model.ranks import Members
from stallwatch.model.text import duration, printable

MIN_COST = 0.10  # share of time
BLOCK_S = 3.5  # a block ends once it is this long and the job has moved
MIN_BLOCK_BEATS, MAX_BLOCK_S = 4, 30.0  # where heartbeats are rare, a block waits for this many, but no longer
MAX_BLOCK_BEATS = 16  # a longer block, such as one with a checkpoint in it, weighs no more than this
WINDOWS = (8, 10, 12, 14, 18, 24, 36, 64)  # in blocks
REPEAT_AFTER_S = 1800.0

# The risk is the chance that one test names an innocent rank. The test is repeated after every block, so the risks add
# up, and a job that runs for weeks can afford only LEAST_RISK. A test that strict needs more blocks to name a
# straggler. The risk is therefore raised for the first few minutes, with its peak at PEAK_BLOCKS, or about 52 s.
# That peak was tuned to a target, and not derived: name a rank that is slow from the start within a minute, while a
# restart on another node is still cheap. It has two costs. False warnings are most likely in a job's first minutes,
# and a rank that turns slow later takes longer to name.
PEAK_RISK, PEAK_BLOCKS, LEAST_RISK = 1e-4, 13, 1e-7
# Heartbeats stop counting as independent samples if a wait spans two of them (LONG_WAIT_S) in too large a share of the
# blocks (MAX_LONG_WAITS), or if blocks vary too much more than sampling noise explains (MAX_DISPERSION).
LONG_WAIT_S, MAX_LONG_WAITS, MAX_DISPERSION = 0.9, 0.2, 2.0

MAX_SUSPECTS = 16
MAX_PEERS = 32  # sampled from each group
MAX_GROUPS = 16
MIN_MEASURED = 0.8  # of a group's live members
MAX_PLACES = 64


class _Samples:
    """One rank's recent blocks: how many heartbeats each has, and how many of those found the rank waiting."""

    __slots__ = ("beats", "blocked", "last", "process", "progress", "recent_share")

    def __init__(self, status: RankStatus, pace: WaitShare) -> None:
        self.process = status.process
        self.progress = status.progress
        self.last = pace
        self.beats = bytearray(WINDOWS[-1])
        self.blocked = bytearray(WINDOWS[-1])
        self.recent_share = math.inf  # a moving average of its share of waiting, to choose suspects by

    def close_block(self, pace: WaitShare, discard: bool) -> None:
        beats, blocked = pace.beats - self.last.beats, pace.blocked - self.last.blocked
        self.last = pace
        if discard or not 0 <= blocked <= beats:
            beats = blocked = 0
        if beats > MAX_BLOCK_BEATS:
            beats, blocked = MAX_BLOCK_BEATS, round(blocked * MAX_BLOCK_BEATS / beats)
        del self.beats[0], self.blocked[0]
        self.beats.append(beats)
        self.blocked.append(blocked)
        if beats or not discard:
            recent = sum(self.beats[-WINDOWS[3] :])
            self.recent_share = sum(self.blocked[-WINDOWS[3] :]) / recent if recent else math.inf

    def measured(self, blocks: int) -> bool:
        return self.beats.count(0, -blocks) <= blocks // 4

    def share(self, blocks: int) -> float:
        return sum(self.blocked[-blocks:]) / sum(self.beats[-blocks:])


class _Block(NamedTuple):
    """One block's counts of heartbeats, for a rank and for its peers."""

    own_beats: int
    own_blocked: int
    peer_beats: int
    peer_blocked: int


class _Test(NamedTuple):
    """What the significance test needs besides the counts."""

    needed_z: float
    long_waits: bytearray


class _Finding(NamedTuple):
    """How much a straggler costs, measured over how many blocks."""

    cost: float
    blocks: int
    own_share: float


class StragglerFinder:
    """Watches one job's heartbeats, and warns about ranks that keep the others waiting."""

    def __init__(self) -> None:
        self._samples_of: dict[int, _Samples] = {}
        self._block_ends: deque[float] = deque(maxlen=WINDOWS[-1] + 1)
        self._blocks = 0
        self._paused = False
        self._long_wait = False
        self._long_waits = bytearray(WINDOWS[-1])  # whether each block had one
        self._suspects: list[int] = []
        self._places = _Places()
        self._current: dict[int, float] = {}
        self._warned: dict[int, tuple[float, float]] = {}  # rank -> when, and at what cost

    @property
    def current(self) -> Mapping[int, float]:
        """For each rank that is a straggler now, the share of the job's time that it costs."""
        return self._current

    def observe(self, now: float, statuses: Mapping[int, RankStatus]) -> list[tuple[int, str]]:
        """Takes the latest status of each live rank, and returns the new warnings as (rank, message)."""
        self._current = {rank: cost for rank, cost in self._current.items() if rank in statuses}
        self._paused = self._paused or any(status.paused for status in statuses.values())
        self._places.sample(statuses, self._suspects)
        still = [status.still_s > LONG_WAIT_S for status in islice(statuses.values(), MAX_PEERS)]
        self._long_wait |= 4 * sum(still) > len(still)
        if self._block_ends and not self._is_block_full(now - self._block_ends[-1], statuses):
            return []
        self._close_block(now, statuses)
        self._suspects = heapq.nsmallest(
            MAX_SUSPECTS, self._samples_of, key=lambda rank: self._samples_of[rank].recent_share
        )
        risk = max(LEAST_RISK, PEAK_RISK * (min(self._blocks, PEAK_BLOCKS) / max(self._blocks, PEAK_BLOCKS)) ** 4)
        test = _Test(-NormalDist().inv_cdf(risk / max(len(statuses), 1)), self._long_waits)
        known, self._current = self._current, {}
        warnings = []
        for rank in dict.fromkeys([*islice(known, 4 * MAX_SUSPECTS), *self._suspects]):
            if rank not in self._samples_of:
                continue
            own, peer_groups = self._samples_of[rank], self._peer_groups(rank, statuses)
            finding = _still_slow(own, peer_groups) if rank in known else _find(own, peer_groups, test)
            if finding:
                self._current[rank] = finding.cost
                if rank not in known and self.should_warn(now, rank, finding.cost):
                    warnings.append((rank, self._message(rank, statuses[rank], finding)))
        return warnings

    def _is_block_full(self, seconds: float, statuses: Mapping[int, RankStatus]) -> bool:
        """Whether most ranks have moved, and have sent enough heartbeats."""
        if seconds < BLOCK_S:
            return False
        needed = MIN_BLOCK_BEATS if seconds < MAX_BLOCK_S else 0
        still = sum(
            samples.progress == status.progress
            or bool(status.pace and 0 <= status.pace.beats - samples.last.beats < needed)
            for rank, status in statuses.items()
            if (samples := self._samples_of.get(rank)) and samples.process == status.process
        )
        return 2 * still < len(statuses)

    def _close_block(self, now: float, statuses: Mapping[int, RankStatus]) -> None:
        measured_ranks = {}
        for rank, status in statuses.items():
            if status.pace is None:
                continue
            samples = self._samples_of.get(rank)
            if samples is None or samples.process != status.process:
                samples = _Samples(status, status.pace)
                self._current.pop(rank, None)
            samples.close_block(status.pace, discard=self._paused)
            samples.progress = status.progress
            measured_ranks[rank] = samples
        self._long_waits = self._long_waits[1:] + bytes([self._long_wait])
        self._samples_of, self._paused, self._long_wait = measured_ranks, False, False
        self._blocks += any(samples.beats[-1] for samples in measured_ranks.values())
        self._block_ends.append(now)

    def _peer_groups(self, rank: int, statuses: Mapping[int, RankStatus]) -> list[list[_Samples]]:
        """The rank's peers in each of its groups. Empty if too few of some group's members are measured."""
        groups = sorted({group.members for group in statuses[rank].groups if len(group.members) > 1}, key=len)
        peer_groups = []
        for members in groups[:MAX_GROUPS]:
            peers = [peer for peer in _spread(members) if peer != rank and peer in statuses]
            measured_ranks = [samples for peer in peers if (samples := self._samples_of.get(peer))]
            if not measured_ranks or len(measured_ranks) < MIN_MEASURED * len(peers):
                return []
            peer_groups.append(measured_ranks)
        return peer_groups

    def should_warn(self, now: float, rank: int, cost: float) -> bool:
        """Whether to warn: the rank has had no recent warning, or its cost has doubled since."""
        when, known_cost = self._warned.get(rank, (-math.inf, 0.0))
        if now - when < REPEAT_AFTER_S and cost < 2 * known_cost:
            return False
        self._warned[rank] = now, cost
        return True

    def _message(self, rank: int, status: RankStatus, finding: _Finding) -> str:
        span = self._block_ends[-1] - self._block_ends[max(0, len(self._block_ends) - 1 - finding.blocks)]
        on_host = all(group.on_host for group in status.groups)
        cost = "about" if on_host else "up to"
        state = "were waiting" if on_host else "had unfinished collectives"
        parts = [
            f"rank {rank} is slower than the other ranks and costs {cost} {finding.cost:.0%} of the job's time. In "
            f"the last {duration(span)} the others {state} {finding.own_share + finding.cost:.0%} of the time, "
            f"compared with {finding.own_share:.0%} for rank {rank}.",
            self._places.describe(rank),
        ]
        if status.pace and status.pace.slowdown:
            parts.append(f"Its GPU is throttled: {printable(status.pace.slowdown, 200)}.")
        return " ".join(filter(None, parts))


def _spread(members: Members) -> Iterable[int]:
    """Every member of a small group, or a sample of a large one.

    The stride is the golden ratio, so that the sample does not line up with the rows of a device mesh.
    """
    size = len(members)
    positions = range(size) if size <= MAX_PEERS else {int(n * 0.6180339887 % 1 * size) for n in range(MAX_PEERS)}
    return (rank for position in positions if (rank := members.global_rank(position)) is not None)


def _find(own: _Samples, peer_groups: Sequence[Sequence[_Samples]], test: _Test) -> _Finding | None:
    """Tests whether a rank is a straggler, which it is only if it stands out in every one of its groups.

    That spares a heavy pipeline stage, because the other ranks of the same stage are just as slow.
    """
    recent = _weakest(own, peer_groups, WINDOWS[0])
    if recent is None or recent.cost < MIN_COST:
        return None
    group_size = 1 + min(map(len, peer_groups))
    for blocks in WINDOWS:
        independent = sum(test.long_waits[-blocks:]) <= MAX_LONG_WAITS * blocks
        # If a block is a single step, this is how often luck alone makes one rank the slowest in all the blocks.
        if not independent and group_size**-blocks > NormalDist().cdf(-test.needed_z):
            continue
        if all(_stands_out(_compare(own, peers, blocks), test.needed_z, independent) for peers in peer_groups):
            return _weakest(own, peer_groups, blocks)
    return None


def _still_slow(own: _Samples, peer_groups: Sequence[Sequence[_Samples]]) -> _Finding | None:
    """Whether a known straggler still is one. The bar is lower, so that the state does not flicker."""
    finding = _weakest(own, peer_groups, WINDOWS[3]) or _weakest(own, peer_groups, WINDOWS[0])
    return finding if finding and finding.cost >= MIN_COST / 2 else None


def _weakest(own: _Samples, peer_groups: Sequence[Sequence[_Samples]], blocks: int) -> _Finding | None:
    """The rank's cost in the group where it stands out least."""
    comparisons = [_compare(own, peers, blocks) for peers in peer_groups]
    if not comparisons or not all(comparisons):
        return None
    return _Finding(min(map(_gap, comparisons)), blocks, own.share(blocks))


def _compare(own: _Samples, peers: Sequence[_Samples], blocks: int) -> list[_Block]:
    """The last blocks of a rank beside those of its typical peers. Idle peers and other stragglers are left out."""
    measured = [peer for peer in peers if peer.measured(blocks)]
    if not own.measured(blocks) or len(measured) < MIN_MEASURED * len(peers):
        return []
    shares = [peer.share(blocks) for peer in measured]
    middle, beats = median_low(shares), sum(own.beats[-blocks:])
    margin = 3 * math.sqrt(2 * max(middle * (1 - middle), 1 / beats) / beats)
    typical = [peer for peer, share in zip(measured, shares, strict=True) if abs(share - middle) <= margin]
    peer_beats = map(sum, zip(*(peer.beats[-blocks:] for peer in typical), strict=True))
    peer_blocked = map(sum, zip(*(peer.blocked[-blocks:] for peer in typical), strict=True))
    rows = map(_Block, own.beats[-blocks:], own.blocked[-blocks:], peer_beats, peer_blocked)
    return [row for row in rows if row.own_beats and row.peer_beats]


def _total(rows: Sequence[_Block]) -> _Block:
    return _Block(*map(sum, zip(*rows, strict=True)))


def _gap(rows: Sequence[_Block]) -> float:
    """The peers' share of waiting, less the rank's own."""
    total = _total(rows)
    return total.peer_blocked / total.peer_beats - total.own_blocked / total.own_beats


def _stands_out(rows: Sequence[_Block], needed_z: float, independent: bool) -> bool:
    """Whether the gap is large, lasts through each third of the window, and is too unlikely to be chance."""
    if len(rows) < WINDOWS[0] - 1 or _gap(rows) < MIN_COST:
        return False
    third = round(len(rows) / 3)
    if min(map(_gap, (rows[:third], rows[third:-third], rows[-third:]))) < MIN_COST / 2:
        return False
    return _z_score(rows, independent) >= needed_z


def _z_score(rows: Sequence[_Block], independent: bool) -> float:
    """How significant the gap is, as a z-score.

    It is a likelihood-ratio test of two proportions. Where heartbeats are not independent samples, a t test over the
    blocks caps the result.
    """
    total = _total(rows)
    own, peers = (total.own_blocked, total.own_beats), (total.peer_blocked, total.peer_beats)
    pooled = own[0] + peers[0], own[1] + peers[1]
    squared = 2 * (_log_likelihood(*own) + _log_likelihood(*peers) - _log_likelihood(*pooled))
    gaps = [_gap([row]) for row in rows]
    spread = variance(gaps)
    noise = len(rows) * sum(hits / beats * (1 - hits / beats) / beats for hits, beats in (own, peers))
    if spread > noise > 0:
        squared *= math.sqrt(noise / spread)
    # With long steps or pauses, one wait spans many heartbeats.
    if spread and (not independent or spread > MAX_DISPERSION * noise):
        freedom, t_squared = len(rows) - 1, _gap(rows) ** 2 * len(rows) / spread
        squared = min(squared, (freedom - 0.5) * math.log1p(t_squared / freedom))  # Student's t as a normal score
    return math.sqrt(max(squared, 0.0))


def _log_likelihood(hits: int, trials: int) -> float:
    return sum(count * math.log(count / trials) for count in (hits, trials - hits) if count)


class _Places:
    """The lines at which the suspects, and a few other ranks, were found when they were not waiting."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[tuple[int, Frame]]] = {}

    def sample(self, statuses: Mapping[int, RankStatus], suspects: Iterable[int]) -> None:
        kept = {}
        for rank in {*suspects, *islice(statuses, MAX_PEERS)}:
            pace = statuses[rank].pace if rank in statuses else None
            samples = kept[rank] = self._samples.get(rank) or deque(maxlen=MAX_PLACES)
            if pace and pace.place and not (samples and samples[-1][0] == pace.beats - pace.blocked):
                samples.append((pace.beats - pace.blocked, pace.place))
        self._samples = kept

    def describe(self, rank: int) -> str:
        own = Counter(place for _, place in self._samples.get(rank, ()))
        others = Counter(place for peer, samples in self._samples.items() if peer != rank for _, place in samples)
        if not own:
            return ""

        def seen(place: Frame) -> str:
            return f"{printable(str(place), 200)} ({own[place]} of {own.total()} samples)"

        def excess(place: Frame) -> float:
            return own[place] / own.total() - 3 * others[place] / max(others.total(), 1)

        commonest, unusual = own.most_common(1)[0][0], max(own, key=excess)
        if others and own[unusual] > 1 and excess(unusual) >= MIN_COST / 2:
            return f"It spends time at {seen(unusual)}, where the other ranks rarely are."
        return f"It spends most of its time at {seen(commonest)}."
