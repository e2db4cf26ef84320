"""A simplified form of a function, with only its collectives, branches, loops and exits."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from stallwatch.lint.values import Origin, Side

# These bounds keep a function's summary a constant size, however much it calls.
_MAX_SITES = 24
_MAX_SEQUENCE = 32
_MAX_PATH = 12
_MAX_FLAGS = 4

Flag = tuple[str, bool]  # a parameter's name, and whether it must be true or false


class SiteKind(Enum):
    """How a place in the code comes to call a collective."""

    EXPLICIT = auto()
    NEW_GROUP = auto()
    MODEL = auto()  # forward or backward of a parallel model
    TRAINING_FORWARD = auto()  # of DDP with no sign of buffers to broadcast; it calls no collective under no_grad
    PRESUMED_MODEL = auto()  # backward in distributed code whose model is wrapped elsewhere
    DECORATED = auto()  # not a collective: it marks a decorator calling the function it wraps


MODEL_SITE_KINDS = frozenset({SiteKind.MODEL, SiteKind.TRAINING_FORWARD, SiteKind.PRESUMED_MODEL})


class Site(NamedTuple):
    """A place where a collective is called, and the calls that lead there as (line, function) pairs."""

    name: str
    path: tuple[tuple[int, str], ...]
    kind: SiteKind = SiteKind.EXPLICIT
    group: str = ""  # empty for the default group
    group_parameter: str = ""  # the function's parameter that the group came from
    flags: frozenset[Flag] = frozenset()  # it is called only if these hold

    def called_from(self, line: int, function: str) -> Site:
        return self._replace(path=((line, function), *self.path[1 - _MAX_PATH :]))


class Trace(NamedTuple):
    """The collectives that some code may call. `sequence` is their exact order, or None if that is not known."""

    sites: tuple[Site, ...] = ()
    sequence: tuple[str, ...] | None = ()

    def then(self, other: Trace) -> Trace:
        """This code followed by `other`."""
        if not (self.sites and other.sites):
            return self if self.sites else other
        known = {(site.name, site.group, site.flags) for site in self.sites}
        added = tuple(site for site in other.sites if (site.name, site.group, site.flags) not in known)
        sites = self.sites + added
        if len(sites) > _MAX_SITES:  # a missing name would look like a missing counterpart, so drop repeats first
            sites = tuple({site.name: site for site in reversed(sites)}.values())[-_MAX_SITES:]
        if self.sequence is None or other.sequence is None or len(self.sequence + other.sequence) > _MAX_SEQUENCE:
            return Trace(sites, None)
        return Trace(sites, self.sequence + other.sequence)

    def otherwise(self, other: Trace) -> Trace:
        """Either this code or `other`."""
        return Trace(self.then(other).sites, self.sequence if self.sequence == other.sequence else None)

    def unordered(self) -> Trace:
        return Trace(self.sites, None) if self.sites else self

    def keeping(self, wanted: Callable[[Site], bool]) -> Trace:
        sites = tuple(filter(wanted, self.sites))
        return self if len(sites) == len(self.sites) else Trace(sites).unordered()

    def without(self, kinds: frozenset[SiteKind]) -> Trace:
        return self.keeping(lambda site: site.kind not in kinds)

    def only_if(self, flags: frozenset[Flag]) -> Trace:
        """The same collectives, called only if the function's parameters have these truth values."""
        if not flags:
            return self
        room = _MAX_FLAGS - len(flags)
        sites = (site._replace(flags=site.flags | flags) if len(site.flags) <= room else site for site in self.sites)
        return Trace(tuple(sites), self.sequence)


class Exit(IntEnum):
    """A way to leave a block early, ordered by how much code it skips.

    Raising is not one of them, because an uncaught exception ends the job with an error and not with a hang.
    """

    NONE = 0
    CONTINUE = 1
    BREAK = 2
    RETURN = 3


class Flow(NamedTuple):
    """The effect of some code: its collectives, how it can exit, and whether it can raise on only some ranks."""

    trace: Trace = Trace()
    exits: frozenset[Exit] = frozenset()
    falls_through: bool = True  # the code after it can be reached
    hazard: Origin | None = None  # the first thing that can raise on some ranks only
    after_hazard: Trace = Trace()  # the collectives that such an exception would skip
    passes_if: frozenset[Flag] = frozenset()  # it falls through only if these hold

    @property
    def always_raises(self) -> bool:
        return not self.falls_through and not self.exits

    def then(self, other: Flow) -> Flow:
        if not self.falls_through or other is NOTHING:
            return self
        later = (other.trace.unordered() if self.exits else other.trace).only_if(self.passes_if)
        return Flow(
            self.trace.then(later),
            self.exits | other.exits,
            other.falls_through,
            self.hazard or other.hazard,
            self.after_hazard.then(later) if self.hazard else other.after_hazard,
        )

    def otherwise(self, other: Flow) -> Flow:
        return Flow(
            self.trace.otherwise(other.trace),
            self.exits | other.exits,
            self.falls_through or other.falls_through,
            self.hazard or other.hazard,
            self.after_hazard.otherwise(other.after_hazard),
        )

    def repeated(self) -> Flow:
        trace = self.trace.unordered()
        return Flow(trace, self.exits & {Exit.RETURN}, True, self.hazard, trace if self.hazard else Trace())


NOTHING = Flow()
RAISES = Flow(falls_through=False)


def leaves(how: Exit) -> Flow:
    """The flow of a `continue`, `break` or `return`."""
    return Flow(exits=frozenset({how}), falls_through=False)


class Guard(NamedTuple):
    """A condition, loop header or exception handler that can go differently on different ranks."""

    node: ast.expr | ast.ExceptHandler
    origin: Origin | None  # None for the order of a set
    side: Side | None = None
    joined: frozenset[SiteKind] = frozenset()  # what DDP's join() calls on behalf of ranks that have finished


class Block(NamedTuple):
    """A sequence of steps, and their combined flow."""

    steps: tuple[Step, ...] = ()
    flow: Flow = NOTHING


class Plain(NamedTuple):
    """A step with no inner blocks, such as a call."""

    flow: Flow


class Branch(NamedTuple):
    """A step that runs one of `options`, or else `fallback`: an `if`, a `match` or a conditional expression."""

    flow: Flow
    options: tuple[tuple[Guard | None, Block], ...]
    fallback: Block


class Loop(NamedTuple):
    """A loop or a comprehension. It has a guard if its length or order can differ between ranks."""

    flow: Flow
    guard: Guard | None
    body: Block


class TryBlock(NamedTuple):
    """A `try` statement, or a `with suppress(...)`. `on_success` is the `else` block."""

    flow: Flow
    body: Block
    on_success: Block
    handlers: tuple[tuple[Guard | None, Block], ...]


Step = Plain | Branch | Loop | TryBlock


def block(steps: Iterable[Step]) -> Block:
    kept = tuple(steps)
    flow = NOTHING
    for step in reversed(kept):
        flow = step.flow.then(flow)
    return Block(kept, flow)


def branch(
    guard: Guard | None,
    if_true: Block,
    if_false: Block,
    true_needs: frozenset[Flag] = frozenset(),
    false_needs: frozenset[Flag] = frozenset(),
) -> Branch:
    first = if_true.flow._replace(trace=if_true.flow.trace.only_if(true_needs))
    second = if_false.flow._replace(trace=if_false.flow.trace.only_if(false_needs))
    flow = first.otherwise(second)
    if first.falls_through != second.falls_through:
        flow = flow._replace(passes_if=true_needs if first.falls_through else false_needs)
    if guard and (first.always_raises or second.always_raises):
        flow = flow._replace(hazard=flow.hazard or guard.origin)
    return Branch(flow, ((guard, if_true),), if_false)


def try_block(body: Block, on_success: Block, handlers: Iterable[tuple[Guard | None, Block]]) -> TryBlock:
    kept = tuple(handlers)
    flow = body.flow.then(on_success.flow)
    for _, handler in kept:
        flow = flow.otherwise(handler.flow)
    if any(guard and not handler.flow.always_raises for guard, handler in kept):
        flow = flow._replace(hazard=None, after_hazard=Trace())
    return TryBlock(flow, body, on_success, kept)
