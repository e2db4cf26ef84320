"""Decides when a job's replicas have diverged. It does no I/O, and is told the time."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from stallwatch.coordinator.replicas import messages
from stallwatch.coordinator.replicas.order import Swap
from stallwatch.coordinator.replicas.weights import Difference, Optimizer, WeightComparer
from stallwatch.model.cluster import RankStatus
from stallwatch.model.collectives import Entry
from stallwatch.model.evidence import RankEvidence
from stallwatch.model.replicas import MAX_TRACE_S, WeightTrace
from stallwatch.model.vocabulary import Word

# Replicas that are averaged at intervals get this long, and this many steps, to show that they converge.
GRACE_S, GRACE_STEPS = 20.0, 32
MIN_TRACED_STEPS = 8
RETRY_TRACE_S = 60.0
REPEATS_WITHOUT_WEIGHTS = 3  # checks in a row
MAX_SCALAR = 8  # elements in a collective that only logs something
MANY_ENTRIES = 1000
MAX_TRACED, MAX_NAMED = 4, 16  # ranks


class Sign(Word):
    """How replicas were seen to diverge. It is a label of a metric."""

    WEIGHTS = "weights"
    LEARNING_RATE = "learning_rate"
    STEP_COUNT = "step_count"
    NO_GRADIENT_COLLECTIVE = "no_gradient_collective"
    ORDER = "order"


class Divergence(NamedTuple):
    """A finding. `ranks` are the odd ones, and are empty where no majority shows which those are."""

    sign: Sign
    ranks: tuple[int, ...]
    message: str


class WantedTrace(NamedTuple):
    """A piece to trace before its difference is reported."""

    difference: Difference
    ranks: tuple[int, ...]  # the first is of the commonest side
    seconds: float


class _Counts(NamedTuple):
    """Each rank's optimizer steps and collectives at one time."""

    at: float
    steps: dict[int, int]
    collectives: dict[int, int]


class ReplicaDetector:
    """The replicas of one job. Each finding is reported once, as weights that have parted stay apart."""

    def __init__(self) -> None:
        self.weights = WeightComparer()
        self.found: list[Divergence] = []
        self.wanted_trace: WantedTrace | None = None
        self._statuses: Mapping[int, RankStatus] = {}
        self._averaged: set[int] = set()  # optimizers whose replicas have been seen to converge again
        self._repeats: Counter[int] = Counter()
        self._trace_after = 0.0
        self._first: _Counts | None = None  # once the job has taken a step
        self._earlier: _Counts | None = None
        self._has_moved_gradients = False

    @property
    def is_on(self) -> bool:
        totals = [status.totals for status in self._statuses.values() if status.totals]
        return bool(totals) and all(each.compares_replicas for each in totals)

    def observe(self, now: float, statuses: Mapping[int, RankStatus], step_s: float) -> list[Divergence]:
        """Takes the latest status of each live rank, and returns what is new."""
        self._statuses = statuses
        compared = list(self.weights.compare(now))
        if not self.is_on:
            return []
        found = [x for key, difference in compared for x in self._on_comparison(now, key, difference, step_s)]
        return self._keep_new([*found, *self._compare_counts(now)])

    def add_traces(self, now: float, traces: Mapping[int, WeightTrace]) -> list[Divergence]:
        """Takes the answers to `wanted_trace`."""
        wanted, self.wanted_trace = self.wanted_trace, None
        if wanted is None or not self.is_on:
            return []
        if wanted.seconds:
            seen = [set(x.weights) - {0} for x in traces.values() if sum(map(bool, x.weights)) >= MIN_TRACED_STEPS]
            if len(seen) < len(wanted.ranks):
                self._trace_after = now + RETRY_TRACE_S
                return []
            if any(seen[0] & other for other in seen[1:]):
                self._averaged.add(wanted.difference.optimizer)
                return []
        name = next((each.name for each in traces.values() if each.name), "")
        return self._keep_new([_divergence(wanted.difference, name)])

    def add_calls(
        self, now: float, ranks: Mapping[int, RankEvidence], swaps: Sequence[Swap], step_s: float
    ) -> list[Divergence]:
        """Takes the latest entries of some ranks, and the swaps among them."""
        if not self.is_on:
            return []
        step = max(self._counts(now).steps.values(), default=0)
        found = [Divergence(Sign.ORDER, x.ranks if x.has_majority else (), messages.about_swap(x, step)) for x in swaps]
        if self._first and ranks and step_s:
            found += self._without_gradients(ranks[min(ranks)].entries, now - self._first.at, step_s, step)
        return self._keep_new(found)

    def _keep_new(self, found: Sequence[Divergence]) -> list[Divergence]:
        new = []
        for each in found:
            # The other signs all mean that the weights differ. Only a further rank is news then.
            alike = [x for x in self.found if (x.sign is Sign.ORDER) == (each.sign is Sign.ORDER)]
            named = {rank for x in alike for rank in x.ranks}
            if not alike or (set(each.ranks) - named and len(named) < MAX_NAMED):
                new.append(each._replace(ranks=tuple(rank for rank in each.ranks if rank not in named)[:MAX_NAMED]))
                self.found.append(new[-1])
        return new

    def _on_comparison(self, now: float, key: int, found: Difference | None, step_s: float) -> Iterator[Divergence]:
        self._repeats[key] = self._repeats[key] + 1 if found else 0
        if found is None or key in self._averaged:
            return
        if not found.weights.differs:
            # Sends and receives may raise the counter, and they differ from rank to rank.
            if self._repeats[key] >= REPEATS_WITHOUT_WEIGHTS and not (
                found.positions.differs and self._has_transfers()
            ):
                yield _divergence(found, "")
            return
        known = [each for each in self.found if each.sign is not Sign.ORDER]
        is_news = not known or (found.is_sudden and not set(found.weights.odd) <= {r for x in known for r in x.ranks})
        if is_news and self.wanted_trace is None and now >= self._trace_after and len(known) < MAX_NAMED:
            is_certain = found.is_sudden or (found.rates.differs and not found.positions.differs)
            ranks = tuple(ranks[0] for _, ranks in found.weights.sides[:MAX_TRACED])
            seconds = 0.0 if is_certain else min(MAX_TRACE_S, max(GRACE_S, GRACE_STEPS * step_s))
            self.wanted_trace = WantedTrace(found, ranks, seconds)

    def _counts(self, now: float) -> _Counts:
        steps = {rank: status.totals.steps for rank, status in self._statuses.items() if status.totals}
        return _Counts(now, steps, {rank: self._statuses[rank].collectives for rank in steps})

    def _compare_counts(self, now: float) -> Iterator[Divergence]:
        """Finds ranks that take no steps at all, and steps without any collective. Neither leaves checks to compare."""
        latest = self._counts(now)
        if not any(latest.steps.values()):
            return
        first, earlier = self._first, self._earlier = self._first or latest, self._earlier or latest
        taken = {rank: steps - earlier.steps[rank] for rank, steps in latest.steps.items() if rank in earlier.steps}
        if now - earlier.at < GRACE_S or max(taken.values(), default=0) < GRACE_STEPS:
            return
        self._earlier = latest
        called = {rank: latest.collectives[rank] - earlier.collectives[rank] for rank in taken}
        for members in {group for each in self.weights.optimizers.values() for group in each.ddp_groups}:
            ranks = [rank for rank in taken if rank in members]
            most = max((taken[rank] for rank in ranks), default=0)
            idle = tuple(rank for rank in ranks if not taken[rank] and called[rank] >= most)
            if idle and most >= GRACE_STEPS:
                yield Divergence(Sign.STEP_COUNT, idle, messages.about_missing_steps(idle, latest.steps[idle[0]], most))
        if latest.collectives == first.collectives:
            yield from self._unaveraged(max(taken.values()), max(latest.steps.values()), largest=0)

    def _without_gradients(
        self, entries: Sequence[Entry], training_s: float, step_s: float, step: int
    ) -> Iterator[Divergence]:
        """Whether the job has moved nothing but scalars since it began to train."""
        recent = [each for each in entries if entries[-1].created_ns - each.created_ns < training_s * 1e9]
        if len(recent) < 2:
            return
        shapes = (each.call.inputs or each.call.outputs for each in recent if each.call.operation != "barrier")
        largest = max((sum(prod(shape.dimensions) for shape in each) for each in shapes), default=1)
        self._has_moved_gradients |= largest > MAX_SCALAR
        span_s = (recent[-1].created_ns - recent[0].created_ns) / 1e9
        is_long = span_s >= GRACE_S or (len(recent) >= MANY_ENTRIES and training_s >= GRACE_S)
        if is_long and span_s >= GRACE_STEPS * step_s and not self._has_moved_gradients:
            yield from self._unaveraged(round(span_s / step_s), step, max(largest, 1))

    def _unaveraged(self, steps: int, step: int, largest: int) -> Iterator[Divergence]:
        optimizers = self.weights.optimizers.values()
        if self._averaged or self.wanted_trace or self._has_transfers() or any(x.was_in_step for x in optimizers):
            return
        for each in optimizers:
            if len(ranks := self._should_be_equal(each)) > 1 and 2 * largest < each.elements:
                message = messages.about_missing_gradients(ranks, steps, step, largest)
                yield Divergence(Sign.NO_GRADIENT_COLLECTIVE, (), message)

    def _should_be_equal(self, optimizer: Optimizer) -> list[int]:
        if optimizer.is_read:
            return sorted(optimizer.equal_at_start) if optimizer.is_apart else []
        return [rank for rank in self._statuses if any(rank in x and len(x) > 1 for x in optimizer.ddp_groups)]

    def _has_transfers(self) -> bool:
        return any(counter.transfers for status in self._statuses.values() for counter in status.counters)


def _divergence(found: Difference, name: str) -> Divergence:
    if found.positions.differs:
        sign, split = Sign.STEP_COUNT, found.positions
    elif found.rates.differs:
        sign, split = Sign.LEARNING_RATE, found.rates
    else:
        sign, split = Sign.WEIGHTS, found.weights
    return Divergence(sign, split.odd, messages.about_difference(found, name))
