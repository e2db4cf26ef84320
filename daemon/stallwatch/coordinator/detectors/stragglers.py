"""Finds the ranks that their peers keep waiting for.

Ranks that move in step share one wall clock, so the one that waits least is the one waited for, and the gap between
its share of waiting and theirs is the share of time that it costs. No timestamps are compared.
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
BLOCK_S = 3.5  # a block ends at the first look after this long at which the job has moved
MAX_BLOCK_BEATS = 16  # a longer block, such as one with a checkpoint in it, weighs no more than this
WINDOWS = (8, 10, 12, 14, 18, 24, 36, 64)  # in blocks
REPEAT_AFTER_S = 1800.0

# The chance, at one look, of naming any of a job's equal ranks. Looks add up, so it is spent just before the job is
# a minute old, where a slow node is best caught, and falls steeply to either side.
PEAK_RISK, PEAK_BLOCKS, LEAST_RISK = 1e-4, 13, 1e-7
LONG_WAIT_S, MAX_LONG_WAITS = 0.9, 0.2  # counters that stand for two beats, and in what share of the blocks
MAX_DISPERSION = 2.0  # between blocks, relative to sampling noise, before beats stop counting as independent

MAX_SUSPECTS = 16
MAX_PEERS = 32  # sampled from each group
MAX_GROUPS = 16
MIN_MEASURED = 0.8  # of a group's live members
MAX_PLACES = 64


class _Track:
    """One rank's beats, block by block."""

    __slots__ = ("beats", "blocked", "last", "level", "process", "progress")

    def __init__(self, status: RankStatus, pace: WaitShare) -> None:
        self.process = status.process
        self.progress = status.progress
        self.last = pace
        self.beats = bytearray(WINDOWS[-1])
        self.blocked = bytearray(WINDOWS[-1])
        self.level = math.inf  # a moving average of its share of waiting, to choose suspects by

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
            self.level = sum(self.blocked[-WINDOWS[3] :]) / recent if recent else math.inf

    def measured(self, blocks: int) -> bool:
        return self.beats.count(0, -blocks) <= blocks // 4

    def share(self, blocks: int) -> float:
        return sum(self.blocked[-blocks:]) / sum(self.beats[-blocks:])


class _Block(NamedTuple):
    own_beats: int
    own_blocked: int
    peer_beats: int
    peer_blocked: int


class _Test(NamedTuple):
    needed_z: float
    long_waits: bytearray


class _Finding(NamedTuple):
    cost: float
    blocks: int
    own_share: float


class StragglerFinder:
    """One for each job."""

    def __init__(self) -> None:
        self._tracks: dict[int, _Track] = {}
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
        """The share of time that each standing straggler costs."""
        return self._current

    def observe(self, now: float, statuses: Mapping[int, RankStatus]) -> list[tuple[int, str]]:
        """Take the latest status of each live rank, and return the new warnings."""
        self._current = {rank: cost for rank, cost in self._current.items() if rank in statuses}
        self._paused = self._paused or any(status.paused for status in statuses.values())
        self._places.sample(statuses, self._suspects)
        still = [status.still_s > LONG_WAIT_S for status in islice(statuses.values(), MAX_PEERS)]
        self._long_wait |= 4 * sum(still) > len(still)
        if self._block_ends and (now - self._block_ends[-1] < BLOCK_S or not self._moved(statuses)):
            return []
        self._close_block(now, statuses)
        self._suspects = heapq.nsmallest(MAX_SUSPECTS, self._tracks, key=lambda rank: self._tracks[rank].level)
        risk = max(LEAST_RISK, PEAK_RISK * (min(self._blocks, PEAK_BLOCKS) / max(self._blocks, PEAK_BLOCKS)) ** 4)
        test = _Test(-NormalDist().inv_cdf(risk / max(len(statuses), 1)), self._long_waits)
        standing, self._current = self._current, {}
        warnings = []
        for rank in dict.fromkeys([*islice(standing, 4 * MAX_SUSPECTS), *self._suspects]):
            if rank not in self._tracks:
                continue
            own, circles = self._tracks[rank], self._circles(rank, statuses)
            finding = _still_slow(own, circles) if rank in standing else _find(own, circles, test)
            if finding:
                self._current[rank] = finding.cost
                if rank not in standing and self._is_news(now, rank, finding.cost):
                    warnings.append((rank, self._message(rank, statuses[rank], finding)))
        return warnings

    def _moved(self, statuses: Mapping[int, RankStatus]) -> bool:
        still = sum(
            track.progress == status.progress
            for rank, status in statuses.items()
            if (track := self._tracks.get(rank)) and track.process == status.process
        )
        return 2 * still < len(statuses)

    def _close_block(self, now: float, statuses: Mapping[int, RankStatus]) -> None:
        tracks = {}
        for rank, status in statuses.items():
            if status.pace is None:
                continue
            track = self._tracks.get(rank)
            if track is None or track.process != status.process:
                track = _Track(status, status.pace)
                self._current.pop(rank, None)
            track.close_block(status.pace, discard=self._paused)
            track.progress = status.progress
            tracks[rank] = track
        self._long_waits = self._long_waits[1:] + bytes([self._long_wait])
        self._tracks, self._paused, self._long_wait = tracks, False, False
        self._blocks += any(track.beats[-1] for track in tracks.values())
        self._block_ends.append(now)

    def _circles(self, rank: int, statuses: Mapping[int, RankStatus]) -> list[list[_Track]]:
        """Its peers in each of its groups. Empty if a group cannot be judged."""
        groups = sorted({group.members for group in statuses[rank].groups if len(group.members) > 1}, key=len)
        circles = []
        for members in groups[:MAX_GROUPS]:
            peers = [peer for peer in _spread(members) if peer != rank and peer in statuses]
            tracks = [track for peer in peers if (track := self._tracks.get(peer))]
            if not tracks or len(tracks) < MIN_MEASURED * len(peers):
                return []
            circles.append(tracks)
        return circles

    def _is_news(self, now: float, rank: int, cost: float) -> bool:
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
    """Every member, or an even sample whose golden-ratio stride does not fall in step with a mesh."""
    size = len(members)
    positions = range(size) if size <= MAX_PEERS else {int(n * 0.6180339887 % 1 * size) for n in range(MAX_PEERS)}
    return (rank for position in positions if (rank := members.global_rank(position)) is not None)


def _find(own: _Track, circles: Sequence[Sequence[_Track]], test: _Test) -> _Finding | None:
    """A straggler stands out in every group. A heavy pipeline stage does not: it has twins that are as slow."""
    recent = _weakest(own, circles, WINDOWS[0])
    if recent is None or recent.cost < MIN_COST:
        return None
    rivals = 1 + min(map(len, circles))
    for blocks in WINDOWS:
        independent = sum(test.long_waits[-blocks:]) <= MAX_LONG_WAITS * blocks
        # Where a block may be a single step, luck alone makes one of the rivals the slowest in all of them this often.
        if not independent and rivals**-blocks > NormalDist().cdf(-test.needed_z):
            continue
        if all(_stands_out(_compare(own, peers, blocks), test.needed_z, independent) for peers in circles):
            return _weakest(own, circles, blocks)
    return None


def _still_slow(own: _Track, circles: Sequence[Sequence[_Track]]) -> _Finding | None:
    finding = _weakest(own, circles, WINDOWS[3]) or _weakest(own, circles, WINDOWS[0])
    return finding if finding and finding.cost >= MIN_COST / 2 else None


def _weakest(own: _Track, circles: Sequence[Sequence[_Track]], blocks: int) -> _Finding | None:
    comparisons = [_compare(own, peers, blocks) for peers in circles]
    if not comparisons or not all(comparisons):
        return None
    return _Finding(min(map(_gap, comparisons)), blocks, own.share(blocks))


def _compare(own: _Track, peers: Sequence[_Track], blocks: int) -> list[_Block]:
    """The last blocks of a rank beside those of its typical peers, which leaves out idlers and other stragglers."""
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
    total = _total(rows)
    return total.peer_blocked / total.peer_beats - total.own_blocked / total.own_beats


def _stands_out(rows: Sequence[_Block], needed_z: float, independent: bool) -> bool:
    """The gap is large, lasts through each third of the window, and is too unlikely between equals."""
    if len(rows) < WINDOWS[0] - 1 or _gap(rows) < MIN_COST:
        return False
    third = round(len(rows) / 3)
    if min(map(_gap, (rows[:third], rows[third:-third], rows[-third:]))) < MIN_COST / 2:
        return False
    return _z_score(rows, independent) >= needed_z


def _z_score(rows: Sequence[_Block], independent: bool) -> float:
    """A likelihood-ratio test of two proportions, checked by a t test where beats are not independent."""
    total = _total(rows)
    own, peers = (total.own_blocked, total.own_beats), (total.peer_blocked, total.peer_beats)
    pooled = own[0] + peers[0], own[1] + peers[1]
    squared = 2 * (_log_likelihood(*own) + _log_likelihood(*peers) - _log_likelihood(*pooled))
    gaps = [_gap([row]) for row in rows]
    spread = variance(gaps)
    noise = len(rows) * sum(hits / beats * (1 - hits / beats) / beats for hits, beats in (own, peers))
    if spread > noise > 0:
        squared *= math.sqrt(noise / spread)
    if spread and (
        not independent or spread > MAX_DISPERSION * noise
    ):  # long steps or pauses: one wait spans many beats
        freedom, t_squared = len(rows) - 1, _gap(rows) ** 2 * len(rows) / spread
        squared = min(squared, (freedom - 0.5) * math.log1p(t_squared / freedom))  # Student's t as a normal score
    return math.sqrt(max(squared, 0.0))


def _log_likelihood(hits: int, trials: int) -> float:
    return sum(count * math.log(count / trials) for count in (hits, trials - hits) if count)


class _Places:
    """Where the suspects, and a few other ranks, were found when they were not waiting."""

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

        commonest, odd = own.most_common(1)[0][0], max(own, key=excess)
        if others and own[odd] > 1 and excess(odd) >= MIN_COST / 2:
            return f"It spends time at {seen(odd)}, where the other ranks rarely are."
        return f"It spends most of its time at {seen(commonest)}."
