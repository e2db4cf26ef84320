"""Represents a call, and applies the callee's summary if the callee is defined in the same file."""

import ast
from dataclasses import dataclass
from typing import NamedTuple

from stallwatch.lint.flow import Flow, Site, Trace
from stallwatch.lint.frame import Frame, Summary, path_of, text_of
from stallwatch.lint.scopes import Scope
from stallwatch.lint.values import UNKNOWN, Cause, Kind, Origin, Value

UNNAMED_GROUP = "<unnamed>"  # a group that lint cannot identify; any rank test may be selecting its members


class Argument(NamedTuple):
    """An argument's syntax node and its value."""

    node: ast.expr
    value: Value


@dataclass
class Call:
    """A call whose arguments have been evaluated. `receiver` is the object before the dot, if there is one."""

    node: ast.expr
    name: str
    callee: Value
    receiver: Argument | None
    positional: list[Argument]
    keywords: dict[str, Argument]
    unpacks: bool = False  # `*args` or `**kwargs` may supply anything

    @property
    def line(self) -> int:
        return self.node.lineno

    @property
    def subject(self) -> Value:
        """The receiver's value."""
        return self.receiver.value if self.receiver else UNKNOWN

    @property
    def first(self) -> Value:
        return self.positional[0].value if self.positional else UNKNOWN

    @property
    def values(self) -> list[Value]:
        return [argument.value for argument in (*self.positional, *self.keywords.values())]

    def argument(self, position: int, *keywords: str) -> Argument | None:
        if position < len(self.positional):
            return self.positional[position]
        return next((self.keywords[keyword] for keyword in keywords if keyword in self.keywords), None)

    def option(self, keyword: str, default: bool) -> bool | None:
        """Whether a keyword argument is true, or None if it is not a constant."""
        if keyword not in self.keywords:
            return default
        constant = self.keywords[keyword].value.constant
        return bool(constant[0]) if constant else None


def group_of(argument: Argument | None) -> tuple[str, str]:
    """Returns a group argument's text and the parameter that it came from. The text is empty for the default group."""
    if argument is None:
        return "", ""
    value = argument.value
    if value.constant == (None,) or value.kind is Kind.WORLD or value.imported.endswith(".WORLD"):
        return "", value.parameter
    return UNNAMED_GROUP if value.kind is Kind.SOLO else text_of(argument.node), value.parameter


def mark_agreed(frame: Frame, path: str) -> None:
    """Records that a collective overwrote this variable in place, so that it is now the same on all ranks."""
    path = path.removesuffix(".data")
    for shared in [path, *frame.aliases.get(path, ())] if path else []:
        root = shared.partition(".")[0]
        if frame.variables.get(root, UNKNOWN).parameter == root:
            frame.agrees[shared] = None
        before = frame.variables.get(shared, UNKNOWN)
        frame.assign(shared, Value(agreed=True, graph=before.graph, group=before.group))


def invoke(frame: Frame, call: Call, function: Scope, instance: Argument | None = None) -> Value:
    """Apply the summary of a function of this file. `instance` is bound to its `self`."""
    facts = frame.facts
    given = [instance, *call.positional] if instance and function.takes_self else call.positional
    bound = dict(zip(function.positional, given, strict=False))
    bound |= {name: argument for name, argument in call.keywords.items() if name in function.parameters}
    for name, argument in bound.items():
        facts.arguments.add(function, name, argument.value)
    facts.callers[function].add(frame.scope)
    if frame.joined:
        facts.joined[function] = frame.joined

    summary = facts.summaries.get(function, Summary())
    binding = _Binding(frame, call, function, bound)
    inner = summary.flow
    hazard = binding.origin(inner.hazard)
    after_hazard = binding.trace(inner.after_hazard) if hazard else Trace()
    frame.add_flow(Flow(binding.trace(inner.trace), frozenset(), not inner.always_raises, hazard, after_hazard))
    result = binding.value(summary.result)
    for path in summary.agrees:
        root, dot, rest = path.partition(".")
        if root in bound and (outer := path_of(bound[root].node)):
            mark_agreed(frame, outer + dot + rest)
    return result


@dataclass
class _Binding:
    """Restates a callee's summary in terms of one caller's arguments."""

    frame: Frame
    call: Call
    function: Scope
    bound: dict[str, Argument]

    def origin(self, origin: Origin | None) -> Origin | None:
        if origin is None or origin.parameter is None or origin.parameter[0] is not self.function:
            return origin
        argument = self.bound.get(origin.parameter[1])
        if argument and argument.value.kind is Kind.LOADER and origin.cause is Cause.DATA:
            return origin._replace(parameter=None)
        return argument.value.truth_varies if argument else None

    def value(self, value: Value) -> Value:
        items = tuple((key, self.value(item)) for key, item in value.items)
        varies, uneven = self.origin(value.varies), self.origin(value.uneven)
        # Only a batch straight from its loader may be None on some ranks. A returned one counts as ordinary data.
        kind = None if value.kind is Kind.BATCH else value.kind
        return value._replace(varies=varies, uneven=uneven, kind=kind, items=items, parameter="")

    def trace(self, trace: Trace) -> Trace:
        possible = trace.keeping(lambda site: all(self._truth(name) in (None, truth) for name, truth in site.flags))
        sites = tuple(map(self._site, possible.sites))
        return Trace(sites, None if any(site.group for site in sites) else possible.sequence)

    def _argument(self, parameter: str) -> Argument | None:
        default = self.function.defaults.get(parameter)
        if parameter not in self.bound and isinstance(default, ast.Constant) and not self.call.unpacks:
            return Argument(default, Value(constant=(default.value,)))
        return self.bound.get(parameter)

    def _truth(self, parameter: str) -> bool | None:
        argument = self._argument(parameter)
        return bool(argument.value.constant[0]) if argument and argument.value.constant else None

    def _site(self, site: Site) -> Site:
        argument = self._argument(site.group_parameter)
        group, parameter = group_of(argument) if argument else (site.group, "")
        passed_on = ((self.bound[name].value.parameter, truth) for name, truth in site.flags if name in self.bound)
        flags = frozenset(flag for flag in passed_on if flag[0])
        site = site._replace(group=group, group_parameter=parameter, flags=flags)
        recursive = self.function is self.frame.scope
        return site if recursive else site.called_from(self.call.line, self.frame.scope.name)
