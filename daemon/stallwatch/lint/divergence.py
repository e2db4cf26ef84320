"""Compares the collectives that ranks call on the two sides of each guard."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from stallwatch.lint import findings
from stallwatch.lint.findings import Rule
from stallwatch.lint.flow import NOTHING, Block, Branch, Exit, Flow, Guard, Loop, Site, SiteKind, Trace, TryBlock
from stallwatch.lint.scopes import Scope
from stallwatch.lint.values import RANK_ZERO, Cause, Side


class Divergence(NamedTuple):
    """A collective that the ranks on one side of a guard call, and the others do not."""

    scope: Scope
    rule: Rule
    guard: Guard
    site: Site
    side: Side | None = None  # the ranks that call it
    skipped_by: Exit = Exit.NONE
    reordered: bool = False  # both sides call it, but not equally often or not in the same order


class _Ahead(NamedTuple):
    """The code that comes after some point, in the three parts that `continue`, `break` and `return` skip."""

    this_iteration: Flow = NOTHING
    later_iterations: Trace = Trace()
    after_loop: Trace = Trace()

    def up_to(self, longest_exit: Exit, leaving_by: Exit = Exit.NONE) -> Trace:
        """The collectives that `longest_exit` would skip, but that a rank which leaves by `leaving_by` still calls."""
        trace = Trace()
        if leaving_by < Exit.CONTINUE <= longest_exit:
            trace = self.this_iteration.trace
            if not self.this_iteration.falls_through:
                leaving_by = min(self.this_iteration.exits, default=Exit.RETURN)
        if leaving_by < Exit.BREAK <= longest_exit:
            trace = trace.then(self.later_iterations)
        if leaving_by < Exit.RETURN <= longest_exit:
            trace = trace.then(self.after_loop)
        return trace


def divergences(scope: Scope, body: Block) -> Iterator[Divergence]:
    """Yields every divergence in one function."""
    return _search(scope, body, _Ahead())


def _search(scope: Scope, body: Block, ahead: _Ahead) -> Iterator[Divergence]:
    for step in reversed(body.steps):
        if isinstance(step, Branch):
            for guard, option in step.options:
                if guard and guard.origin:
                    rule = findings.RANK_BRANCH if guard.origin.cause is Cause.RANK else findings.LOCAL_CONDITION
                    yield from _compare(scope, rule, guard, option.flow, step.fallback.flow, ahead)
                yield from _search(scope, option, ahead)
            yield from _search(scope, step.fallback, ahead)
        elif isinstance(step, Loop):
            yield from _loop(scope, step)
            yield from _search(scope, step.body, _Ahead(NOTHING, step.flow.trace, ahead.up_to(Exit.RETURN)))
        elif isinstance(step, TryBlock):
            yield from _try_block(scope, step, ahead)
        ahead = ahead._replace(this_iteration=step.flow.then(ahead.this_iteration))


def _loop(scope: Scope, loop: Loop) -> Iterator[Divergence]:
    if loop.guard is None:
        return
    for site in loop.flow.trace.without(loop.guard.joined).sites:
        if loop.guard.origin:
            yield Divergence(scope, findings.UNEVEN_LOOP, loop.guard, site)
        elif "barrier" not in site.name and site.kind in (SiteKind.EXPLICIT, SiteKind.NEW_GROUP):
            yield Divergence(scope, findings.SET_ORDER, loop.guard, site)


def _try_block(scope: Scope, step: TryBlock, ahead: _Ahead) -> Iterator[Divergence]:
    body = step.body.flow
    without_exception = body._replace(trace=body.after_hazard.unordered(), exits=frozenset(), falls_through=True)
    # A handler around a whole program, with no collective after it, only reports the failure. That is no finding.
    continues_after_handler = bool(ahead.up_to(Exit.RETURN).sites) or scope.parent is not None
    for guard, handler in step.handlers:
        if guard and continues_after_handler:
            success = without_exception.then(step.on_success.flow)
            for found in _compare(scope, findings.SWALLOWED_EXCEPTION, guard, handler.flow, success, ahead):
                if not found.reordered:
                    yield found
        yield from _search(scope, handler, ahead)
    yield from _search(scope, step.on_success, ahead)
    yield from _search(scope, step.body, ahead._replace(this_iteration=step.on_success.flow.then(ahead.this_iteration)))


def _compare(scope: Scope, rule: Rule, guard: Guard, first: Flow, second: Flow, ahead: _Ahead) -> Iterator[Divergence]:
    if first.always_raises or second.always_raises:
        return
    exits = [max(flow.exits, default=Exit.NONE) for flow in (first, second)]
    longest_exit = max(exits) if exits[0] != exits[1] or first.falls_through != second.falls_through else Exit.NONE
    if exits[0] == exits[1] and longest_exit:  # one side always leaves, and the other may stay
        exits = [Exit.NONE if flow.falls_through else longest_exit for flow in (first, second)]
    traces = [
        flow.trace.then(ahead.up_to(longest_exit, leaving_by)).without(guard.joined)
        for flow, leaving_by in zip((first, second), exits, strict=True)
    ]
    sides = (guard.side, guard.side.opposite() if guard.side else None)
    unmatched = False
    for mine, theirs in ((0, 1), (1, 0)):
        issued = {site.name for site in traces[theirs].sites}
        own = {site.path for site in (first, second)[mine].trace.sites}
        for site in traces[mine].sites:
            if site.name not in issued:
                unmatched = True
                yield Divergence(
                    scope, rule, guard, site, sides[mine], Exit.NONE if site.path in own else exits[theirs]
                )
    one, other = traces[0].sequence, traces[1].sequence
    if not unmatched and one is not None and other is not None and one != other:
        longer = 0 if len(one) >= len(other) else 1
        surplus = Counter((one, other)[longer]) - Counter((other, one)[longer])
        name = next(iter(surplus), None) or next(a for a, b in zip(one, other, strict=False) if a != b)
        for site in traces[longer].sites:
            if site.name == name:
                yield Divergence(scope, rule, guard, site, sides[longer], reordered=True)


def may_select_group_members(found: Divergence) -> bool:
    """Whether the rank test may only be selecting the members of the collective's group, or a pipeline stage."""
    origin, site = found.guard.origin, found.site
    if origin is None or origin.cause is not Cause.RANK:
        return False
    if site.kind is SiteKind.PRESUMED_MODEL:
        return found.rule is not findings.UNEVEN_LOOP
    if not site.group:
        return False
    # Two kinds of test cannot be selecting the members: one on the rank within that group, and "only rank 0".
    alone = found.side == Side(RANK_ZERO) and not origin.within and site.group.replace(".", "_").isidentifier()
    return origin.within != site.group and not alone
