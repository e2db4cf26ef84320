"""The state of the analysis: what is known about the file, and about the function that is being walked."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from stallwatch.lint import catalog
from stallwatch.lint.flow import (
    NOTHING,
    Block,
    Branch,
    Flag,
    Flow,
    Guard,
    Plain,
    Site,
    SiteKind,
    Step,
    Trace,
    block,
    branch,
)
from stallwatch.lint.scopes import Class, Index, Scope
from stallwatch.lint.values import UNKNOWN, Origin, Side, Value, chosen, either

_MAX_TEXT = 80


class Summary(NamedTuple):
    """What a caller needs to know about a function, so that its body is not walked again for each call."""

    flow: Flow = NOTHING
    result: Value = UNKNOWN
    agrees: tuple[str, ...] = ()  # parameters, or their attributes, that it reduces in place


class SharedValues:
    """Values that one function writes and another reads, such as arguments and attributes.

    Only the current and the previous pass are kept, so that guesses from early passes are dropped.
    """

    def __init__(self) -> None:
        self._previous: dict[tuple[Scope | Class, str], Value] = {}
        self._current: dict[tuple[Scope | Class, str], Value] = {}

    def add(self, owner: Scope | Class, name: str, value: Value) -> None:
        value = value._replace(parameter="")
        self._current[owner, name] = either(self._current.get((owner, name), value), value)

    def get(self, owner: Scope | Class, name: str) -> Value | None:
        previous, current = self._previous.get((owner, name)), self._current.get((owner, name))
        return either(current, previous) if current and previous else current or previous

    def start_pass(self) -> None:
        self._previous, self._current = self._current, {}


@dataclass
class FileFacts:
    """What the analysis has learnt about the whole file. It is kept from one pass to the next."""

    index: Index
    words: frozenset[str]
    summaries: dict[Scope, Summary] = field(default_factory=dict)
    variables: dict[Scope, dict[str, Value]] = field(default_factory=dict)
    arguments: SharedValues = field(default_factory=SharedValues)
    shared: SharedValues = field(default_factory=SharedValues)  # attributes by class; `global` names by module
    loop_ends: dict[ast.AST, dict[str, Value]] = field(default_factory=dict)
    callers: dict[Scope, set[Scope]] = field(default_factory=lambda: defaultdict(set))
    joined: dict[Scope, frozenset[SiteKind]] = field(default_factory=dict)
    seeded_equally: dict[str, bool] = field(default_factory=dict)  # random number library -> same seed on all ranks
    star_imports: set[str] = field(default_factory=set)
    wraps_a_model: bool = False
    world_size: int | None = None  # as in `assert world_size == 2`

    @cached_property
    def mentions_buffers(self) -> bool:
        return any(map(catalog.BUFFER_WORD.fullmatch, self.words))


@dataclass
class Arm:
    """The steps and assignments of one branch, kept separate until the branches are merged."""

    block: Block = field(default_factory=Block)
    assigned: dict[str, Value] = field(default_factory=dict)


class Frame:
    """The state while one function is walked: its variables and the steps found so far."""

    def __init__(self, facts: FileFacts, scope: Scope) -> None:
        self.facts = facts
        self.scope = scope
        self.variables: dict[str, Value] = {}  # by path: `x`, `self.x`, `state['x']`
        self.steps: list[Step] = []
        self.results: list[Value] = []
        self.agrees: dict[str, None] = {}
        self.aliases: dict[str, list[str]] = {}  # a variable -> those whose memory it shares
        self.seeded_equally: dict[str, bool] = {}  # overrides FileFacts.seeded_equally in this function
        self.globals: set[str] = set()
        self.deciding: Value | None = None  # the innermost enclosing test that can differ between ranks
        self.yields = 0
        self.uneven_yields: Origin | None = None
        self.joined = facts.joined.get(scope, frozenset())
        self.silent: frozenset[SiteKind] = frozenset()  # kinds that call no collective here, under no_sync or no_grad
        self._undo: list[dict[str, Value | None]] = [{}]

    def assign(self, path: str, value: Value) -> None:
        self._undo[-1].setdefault(path, self.variables.get(path))
        self.variables[path] = value

    def lookup(self, name: str, line: int) -> Value:
        value = self.variables.get(name)
        scope = self.scope
        while value is None and scope.parent:
            scope = scope.parent
            if value := self.facts.variables.get(scope, {}).get(name):
                value = value._replace(parameter="")
        if scope.parent is None and (written := self.facts.shared.get(scope, name)):
            return either(value or written, written)
        if value:
            return value
        if "torch.distributed" in self.facts.star_imports and name in catalog.COLLECTIVE_WORDS:
            return Value(imported=f"torch.distributed.{name}")
        return catalog.by_name(name, line) or Value(imported=name)

    @contextmanager
    def arm(self, test: Value = UNKNOWN) -> Iterator[Arm]:
        """Collects the steps and assignments of the block in an Arm, and then undoes the assignments."""
        arm = Arm()
        outer_steps, outer_deciding = self.steps, self.deciding
        self.steps = []
        if test.truth_varies:
            self.deciding = test
        self._undo.append({})
        yield arm
        for path, before in self._undo.pop().items():
            arm.assigned[path] = self.variables.pop(path)
            if before is not None:
                self.variables[path] = before
        arm.block = block(self.steps)
        self.steps, self.deciding = outer_steps, outer_deciding

    def merge(self, test: Value, first: Arm, second: Arm, *, agreed_wins: bool = True) -> None:
        """Applies the assignments of the arms that can reach the code after the branch."""
        if first.block.flow.falls_through != second.block.flow.falls_through:
            reaching, leaving = (first, second) if first.block.flow.falls_through else (second, first)
            for path, value in reaching.assigned.items():
                self.assign(path, value)
            # `done = True; break` still decides what follows the loop.
            first = Arm(assigned={path: value for path, value in leaving.assigned.items() if value.constant})
            second = Arm()
        for path in first.assigned | second.assigned:
            before = self.variables.get(path)
            before = before._replace(agreed=False) if before else UNKNOWN
            values = [arm.assigned.get(path, before) for arm in (first, second)]
            if not agreed_wins:
                values = [value._replace(agreed=False) for value in values]
            self.assign(path, chosen(test, *values))

    def guard(self, node: ast.expr, test: Value) -> Guard | None:
        """A guard for the test, or None if it has the same outcome on all ranks."""
        origin = test.truth_varies
        return Guard(node, origin, test.side or Side(text_of(node)), self.joined) if origin else None

    def add_branch(self, node: ast.expr, test: Value, if_true: Arm, if_false: Arm) -> None:
        self.merge(test, if_true, if_false)
        if if_true.block.steps or if_false.block.steps:
            needs = self._flags(node, True), self._flags(node, False)
            self.steps.append(branch(self.guard(node, test), if_true.block, if_false.block, *needs))

    def add_alternatives(self, node: ast.expr, arms: list[tuple[Value, Arm]], fallback: Arm) -> None:
        """Adds a step in which one of `arms` runs, or else `fallback`."""
        for test, arm in [*arms, (UNKNOWN, fallback)]:
            self.merge(test, arm, Arm())
        flow = fallback.block.flow
        for _, arm in arms:
            flow = flow.otherwise(arm.block.flow)
        options = tuple((self.guard(node, test), arm.block) for test, arm in arms)
        self.steps.append(Branch(flow, options, fallback.block))

    def _flags(self, test: ast.expr, outcome: bool) -> frozenset[Flag]:
        """What this function's parameters must be for `test` to have that outcome."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return self._flags(test.operand, not outcome)
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == outcome:
            return frozenset(flag for operand in test.values[:8] for flag in self._flags(operand, outcome))
        if isinstance(test, ast.Name) and (parameter := self.variables.get(test.id, UNKNOWN).parameter):
            return frozenset({(parameter, outcome)})
        return frozenset()

    def add_flow(self, flow: Flow) -> None:
        if self.silent:
            trace, after_hazard = (each.without(self.silent) for each in (flow.trace, flow.after_hazard))
            flow = flow._replace(trace=trace, after_hazard=after_hazard)
        if flow != NOTHING:
            self.steps.append(Plain(flow))

    def add_collective(
        self, name: str, line: int, kind: SiteKind = SiteKind.EXPLICIT, group: str = "", group_parameter: str = ""
    ) -> None:
        site = Site(name, ((line, self.scope.name),), kind, group, group_parameter)
        # Ranks may split one model's forward and backward differently and still call the same collectives.
        ordered = not group and kind in (SiteKind.EXPLICIT, SiteKind.NEW_GROUP)
        self.add_flow(Flow(Trace((site,), (name,) if ordered else None)))


def path_of(node: ast.AST) -> str:
    """The variable that an expression names, or an empty string."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (base := path_of(node.value)):
        return f"{base}.{node.attr}"
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        key = node.slice.value
        if isinstance(key, str) and (base := path_of(node.value)):
            return f"{base}[{key!r}]"
    return ""


def text_of(node: ast.expr) -> str:
    """The expression as short text, so that two expressions can be compared. A long one becomes `...`."""
    if node.end_lineno != node.lineno or (node.end_col_offset or 0) - node.col_offset > _MAX_TEXT:
        return "..."
    try:
        return ast.unparse(node)
    except ValueError:  # an f-string that this version of Python cannot unparse
        return "..."
