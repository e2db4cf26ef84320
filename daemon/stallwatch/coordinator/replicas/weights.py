"""Compares the ranks' checks of their weights, step by step. See model/replicas.py for what a check is.

Being equal at the start does not make a parameter a replica: shards and experts often start from the same seed. It is
one if DDP manages it, or once ranks have been seen with equal weights and equal gradients for it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from stallwatch.model.ranks import Members
from stallwatch.model.replicas import WeightCheck

MAX_OPTIMIZERS = 256  # kinds in one job; each stage of a pipeline may have its own
MAX_OPEN_STEPS = 24
SETTLE_S = 2.5  # for the first check of a rank that has not been heard from
RANKS_COMPARED_PER_S = 1000  # a larger job has some of its checks skipped

T = TypeVar("T", bound=Hashable)
Sets = frozenset[frozenset[int]]


class Split(NamedTuple):
    """Ranks that should agree on a value, sorted into the values that they have. The commonest comes first."""

    sides: tuple[tuple[object, tuple[int, ...]], ...]

    @classmethod
    def of(cls, ranks: Iterable[int], value_of: Callable[[int], Hashable]) -> "Split":
        """Ranks whose value is zero, which means unknown, are left out."""
        sides = _grouped(sorted(ranks), value_of)
        return cls(tuple(sorted(((x, tuple(own)) for x, own in sides.items() if x), key=lambda side: -len(side[1]))))

    @property
    def differs(self) -> bool:
        return len(self.sides) > 1

    @property
    def odd(self) -> tuple[int, ...]:
        """The ranks that differ from a majority. Empty if there is no majority."""
        others = sorted(rank for _, ranks in self.sides[1:] for rank in ranks)
        return tuple(others) if self.sides and len(self.sides[0][1]) > len(others) else ()

    @property
    def ranks(self) -> list[int]:
        return sorted(rank for _, ranks in self.sides for rank in ranks)


class Difference(NamedTuple):
    """One piece on which replicas disagree, before the same step."""

    optimizer: int
    piece: int
    step: int
    equal_at: int | None  # the last step at which this piece was seen equal
    weights: Split
    rates: Split
    positions: Split
    # One rank has left replicas that had been in step, and the rest still agree on everything. Averaging at intervals
    # does not look like that.
    is_sudden: bool = False


@dataclass
class Optimizer:
    """What is known of the optimizers that have the same shapes."""

    elements: int = 0
    ddp_groups: set[Members] = field(default_factory=set)
    equal_at_start: frozenset[int] = frozenset()  # the largest set of ranks that began with the same weights
    is_read: bool = False  # its weights are checked
    was_in_step: bool = False  # replicas have agreed after a step
    is_apart: bool = False  # at the latest check, the ranks that began equal had no piece in common
    replicas: dict[int, Sets] = field(default_factory=dict)  # by parameter, where DDP does not say
    equal_at: dict[int, int] = field(default_factory=dict)  # by piece
    open_steps: dict[int, tuple[float, dict[int, WeightCheck]]] = field(default_factory=dict)
    latest: dict[int, int] = field(default_factory=dict)  # each rank's last checked step


class WeightComparer:
    """Collects the checks of one job, and compares those of a step once all of them are in."""

    def __init__(self) -> None:
        self.optimizers: dict[int, Optimizer] = {}
        self._rest_until = 0.0

    def add(self, now: float, rank: int, check: WeightCheck) -> None:
        if check.is_well_formed and (check.optimizer in self.optimizers or len(self.optimizers) < MAX_OPTIMIZERS):
            known = self.optimizers.setdefault(check.optimizer, Optimizer(check.elements))
            known.latest[rank] = check.step
            if len(known.open_steps) < 2 * MAX_OPEN_STEPS or check.step in known.open_steps:
                known.open_steps.setdefault(check.step, (now, {}))[1][rank] = check

    def compare(self, now: float) -> Iterator[tuple[int, Difference | None]]:
        """For each step that is complete, its optimizer and the first difference, if any."""
        is_resting, compared = now < self._rest_until, 0
        for key, known in self.optimizers.items():
            passed = min(known.latest.values())
            for step in sorted(known.open_steps):
                opened_at, checks = known.open_steps[step]
                if len(known.open_steps) <= MAX_OPEN_STEPS and (step > passed or now - opened_at < SETTLE_S):
                    break
                del known.open_steps[step]
                if step and (is_resting or compared > RANKS_COMPARED_PER_S):
                    continue
                first = next(iter(checks.values()))
                checks = {rank: each for rank, each in checks.items() if _has_same_pieces(each, first)}
                if len(known.ddp_groups) < MAX_OPTIMIZERS:
                    known.ddp_groups.update(each.ddp_ranks for each in checks.values() if each.ddp_ranks)
                if len(checks) > 1:
                    compared += len(checks)
                    yield key, _compare(known, checks)
        if compared > RANKS_COMPARED_PER_S:
            self._rest_until = now + compared / RANKS_COMPARED_PER_S


def _has_same_pieces(one: WeightCheck, other: WeightCheck) -> bool:
    return (one.first_piece, one.parameters) == (other.first_piece, other.parameters)


def _compare(known: Optimizer, checks: Mapping[int, WeightCheck]) -> Difference | None:
    first = next(iter(checks.values()))
    known.is_read = any(any(each.weights) for each in checks.values())
    _note_start(known, checks)
    differences: list[Difference] = []
    agreed = False
    for index in range(len(first.parameters)):
        piece, count = first.first_piece + index, len(differences)
        _learn_replicas(known, checks, index)
        for ranks in _replicas(known, checks, index):
            weights = Split.of(ranks, lambda rank, index=index: checks[rank].weights[index])  # type: ignore[misc]
            rates = Split.of(ranks, lambda rank, index=index: checks[rank].rates[index])  # type: ignore[misc]
            positions = Split.of(ranks, lambda rank: checks[rank].position)
            if weights.differs or (not weights.sides and (rates.differs or positions.differs)):
                equal_at = known.equal_at.get(piece)
                differences.append(Difference(first.optimizer, piece, first.step, equal_at, weights, rates, positions))
            agreed |= len(weights.sides) == 1
        if len(differences) == count and len(known.equal_at) < 1 << 16:
            known.equal_at[piece] = first.step
    if not differences:
        known.was_in_step |= agreed and first.step > 0
        return None
    is_sudden = known.was_in_step and all(x.weights.odd and not x.positions.differs for x in differences)
    return differences[0]._replace(is_sudden=is_sudden)


def _note_start(known: Optimizer, checks: Mapping[int, WeightCheck]) -> None:
    if next(iter(checks.values())).step == 0:
        sides = _grouped(checks, lambda rank: checks[rank].weights)
        known.equal_at_start = frozenset(max((x for sums, x in sides.items() if any(sums)), key=len, default=()))
    elif len(began_equal := [checks[rank].weights for rank in known.equal_at_start if rank in checks]) > 1:
        known.is_apart = all(
            len(set(column)) == len(column) for column in zip(*began_equal, strict=True) if any(column)
        )


def _learn_replicas(known: Optimizer, checks: Mapping[int, WeightCheck], index: int) -> None:
    def evidence(rank: int) -> Hashable:
        check = checks[rank]
        if not (check.weights[index] and check.gradients[index]):
            return None
        # Before the first step, equal weights say nothing, and one small gradient can be equal by chance.
        return (check.weights[index], check.gradients[index]) if check.step else (check.weights, check.gradients)

    seen = frozenset(
        frozenset(ranks) for value, ranks in _grouped(checks, evidence).items() if value and len(ranks) > 1
    )
    parameter = next(iter(checks.values())).parameters[index]
    if not seen <= (before := known.replicas.get(parameter, frozenset())):
        merged = _merged(before | seen)
        # Most parameters have the same replicas, and share one value.
        known.replicas[parameter] = next((each for each in set(known.replicas.values()) if each == merged), merged)


def _merged(sets: Sets) -> Sets:
    """Joins the sets that overlap."""
    set_of: dict[int, frozenset[int]] = {}
    for each in sets:
        joined = each.union(*{set_of[rank] for rank in each if rank in set_of})
        set_of.update(dict.fromkeys(joined, joined))
    return frozenset(set_of.values())


def _replicas(known: Optimizer, checks: Mapping[int, WeightCheck], index: int) -> Iterator[list[int]]:
    """Each set of two or more ranks that should agree on this piece."""
    in_ddp = _grouped(checks, lambda rank: checks[rank].in_ddp[index] and checks[rank].ddp_ranks)
    learnt = known.replicas.get(next(iter(checks.values())).parameters[index], ())
    sets = [ranks for group, ranks in in_ddp.items() if group]
    sets += ([rank for rank in ranks if rank in checks] for ranks in learnt)
    return (ranks for ranks in sets if len(ranks) > 1)


def _grouped(ranks: Iterable[int], value_of: Callable[[int], T]) -> dict[T, list[int]]:
    groups: dict[T, list[int]] = defaultdict(list)
    for rank in ranks:
        groups[value_of(rank)].append(rank)
    return groups
