"""What lint knows about a value: above all, whether it can differ between ranks, and why."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from stallwatch.lint.scopes import Class, Scope

MAX_ITEMS = 16
RANK_ZERO = "rank zero"


class Cause(Enum):
    """Why a value differs between ranks. The text is used in messages."""

    RANK = "the rank"
    DATA = "rank-local data"
    CLOCK = "the local clock"
    RANDOM = "randomness"


class Origin(NamedTuple):
    """Where a difference between ranks comes from."""

    cause: Cause
    line: int
    within: str = ""  # for a rank: the node or group it counts in; empty for the whole job
    parameter: tuple[Scope, str] | None = None  # it came through this parameter, so it depends on the caller
    exhausts: bool = False  # an iterator that ends sooner on some ranks


class Side(NamedTuple):
    """A set of ranks, described by a test and its outcome.

    It lets lint see that `rank != 0` is the opposite of `is_main_process`.
    """

    test: str
    holds: bool = True
    # The ranks for which the test is true, if it names a few. A string stands for one rank, such as `world - 1`.
    named: frozenset[int | str] = frozenset()

    def opposite(self) -> Side:
        return self._replace(holds=not self.holds)


def may_cover_job(sides: Collection[Side], world_size: int | None) -> bool:
    """Whether every rank may be on one of these sides. A job of unknown size has more ranks than are named."""
    named = {side: frozenset({0}) if side.test == RANK_ZERO else side.named for side in sides}
    if not all(named.values()):
        return True
    included = {rank for side in sides if side.holds for rank in named[side]}
    excluded = [named[side] for side in sides if not side.holds]
    if not excluded:
        return world_size is not None and len(included) >= world_size
    if any(isinstance(rank, str) for ranks in named.values() for rank in ranks):
        return True
    return excluded[0].intersection(*excluded) <= included


class Kind(Enum):
    """The kinds of object that lint treats specially."""

    RANK = auto()  # a rank number itself
    OPAQUE = auto()  # made by code that lint cannot see; it may be guessed from its variable's name
    INDEX = auto()  # a loop counter
    RANGE = auto()
    EVEN = auto()  # a multiple of the world size, or a sequence of such a length
    REMAINDER = auto()  # something modulo the world size
    SIZE = auto()  # the length of local data; only a test for emptiness counts as differing between ranks
    CHOSEN = auto()  # a constant on some ranks only: a flag, or None
    GROWN = auto()  # a list built by appending
    ROWS = auto()  # an iterable of tuples; `items` describes one row
    SET = auto()
    KEYS = auto()  # ordered, until a set operator is applied
    LOADER = auto()
    BATCH = auto()
    MODULE = auto()  # a model that nothing has wrapped
    DDP = auto()
    DDP_WITHOUT_BUFFERS = auto()  # broadcast_buffers=False
    FSDP = auto()
    FSDP2 = auto()
    METRIC = auto()
    RUNTIME = auto()  # an Accelerator, a Fabric or the like
    WORLD = auto()  # a process group with every rank in it
    SOLO = auto()  # a process group of one
    FULL_STATE = auto()  # options that ask for a full state dict
    JOIN = auto()
    THROWING_JOIN = auto()  # stops every rank as soon as one runs out
    SUPER = auto()


PARALLEL_MODELS = frozenset({Kind.DDP, Kind.DDP_WITHOUT_BUFFERS, Kind.FSDP, Kind.FSDP2})


class Graph(IntEnum):
    """What `backward()` on a tensor would run through."""

    UNKNOWN = 0
    LOCAL = 1
    PARALLEL = 2


class Value(NamedTuple):
    """All that lint knows about the value of an expression. The defaults mean that nothing is known."""

    varies: Origin | None = None  # why it differs between ranks
    uneven: Origin | None = None  # why its length differs between ranks
    agreed: bool = False  # it came from a collective, so it is the same on all ranks
    kind: Kind | None = None
    graph: Graph = Graph.UNKNOWN
    side: Side | None = None  # the ranks on which it is true
    constant: tuple[object] | None = None  # in a tuple, because None is a constant too
    imported: str = ""  # dotted name
    definition: Scope | Class | None = None
    instance_of: Class | None = None
    holds: Class | None = None  # it is a container of such instances
    parameter: str = ""  # it is this parameter, unchanged
    items: tuple[tuple[object, Value], ...] = ()  # of a short tuple or dict, one level deep
    bufferless: bool = False  # a model built only of layers known to have no buffers
    appends: int = 0  # how often it was appended to, so that two arms can be compared
    group: str = ""  # of a parallel model and of what it computes; empty for the whole job

    @property
    def truth_varies(self) -> Origin | None:
        """Why `bool(value)` can differ between ranks, or None if it cannot."""
        return self.uneven if self.kind is Kind.GROWN else self.varies or self.uneven

    def item(self, key: object) -> Value | None:
        return next((value for known, value in self.items if known == key), None)


UNKNOWN = Value()
OPAQUE = Value(kind=Kind.OPAQUE)
AGREED = Value(agreed=True)


def keyed(pairs: Iterable[tuple[object, Value]]) -> tuple[tuple[object, Value], ...]:
    """Builds `Value.items`, limited in length and to one level of nesting."""
    kept = zip(range(MAX_ITEMS), pairs, strict=False)
    return tuple((key, value._replace(items=()) if value.items else value) for _, (key, value) in kept)


def common_class(members: Iterable[Value]) -> Class | None:
    classes = {member.instance_of for member in members}
    return classes.pop() if len(classes) == 1 else None


def _stronger(first: Origin | None, second: Origin | None) -> Origin | None:
    """The origin that is more likely to give a finding: one that holds for every caller, and then one that is not the
    rank.
    """
    if first is None or second is None:
        return first or second
    return min(first, second, key=lambda origin: (origin.parameter is not None, origin.cause is Cause.RANK))


def derived(values: Iterable[Value]) -> Value:
    """A value computed from all of these."""
    varies, agreed, graph, group = None, False, Graph.UNKNOWN, ""
    for value in values:
        varies = _stronger(varies, value.varies)
        agreed = agreed or value.agreed
        graph = max(graph, value.graph)
        group = group or value.group
    return Value(varies, agreed=agreed and varies is None, graph=graph, group=group)


def either(first: Value, second: Value) -> Value:
    """A value that may be either of two.

    If one came from a collective, the result counts as the same on all ranks. The other is nearly always from the code
    path for a single process.
    """
    if first == second:
        return first
    agreed = first.agreed or second.agreed
    if second.kind in PARALLEL_MODELS or first.kind in (None, Kind.OPAQUE):
        first, second = second, first
    return Value(
        varies=None if agreed else _stronger(first.varies, second.varies),
        uneven=None if agreed else first.uneven or second.uneven,
        agreed=agreed,
        kind=first.kind or second.kind,
        graph=max(first.graph, second.graph),
        side=first.side or second.side,
        imported=first.imported or second.imported,
        definition=first.definition or second.definition,
        instance_of=first.instance_of or second.instance_of,
        holds=first.holds or second.holds,
        parameter=first.parameter or second.parameter,
        items=_either_items(first, second),
        bufferless=first.bufferless and second.bufferless,
        appends=max(first.appends, second.appends),
        group=first.group or second.group,
    )


def _either_items(first: Value, second: Value) -> tuple[tuple[object, Value], ...]:
    if not (first.items and second.items):
        return () if first.agreed or second.agreed else first.items or second.items
    return tuple((key, either(value, second.item(key) or value)) for key, value in first.items)


def chosen(test: Value, if_true: Value, if_false: Value) -> Value:
    """The value that `test` selects from two.

    If the test differs between ranks, the result does too, but only for flags, counters and literals.
    """
    merged = either(if_true, if_false)
    origin = test.truth_varies
    if origin is None or if_true == if_false or merged.agreed:
        return merged
    if merged.kind is Kind.GROWN and if_true.appends != if_false.appends:
        return merged._replace(uneven=origin)
    if if_true.constant is None and if_false.constant is None:
        return merged
    true_side_is_set = bool(if_true.constant[0]) if if_true.constant else not (if_false.constant or (True,))[0]
    side = test.side if true_side_is_set or test.side is None else test.side.opposite()
    kind = merged.kind if merged.kind in PARALLEL_MODELS else Kind.CHOSEN
    return merged._replace(varies=origin, kind=kind, side=side)


def element(iterable: Value, line: int) -> Value:
    """The value of one item when iterating."""
    if iterable.kind is Kind.LOADER:
        return Value(Origin(Cause.DATA, line), kind=Kind.BATCH)
    if iterable.kind is Kind.ROWS:
        return Value(items=iterable.items)
    if iterable.kind in (Kind.RANGE, Kind.EVEN) and iterable.varies is None:
        return Value(kind=Kind.INDEX)
    return derived([iterable])._replace(instance_of=iterable.holds)
