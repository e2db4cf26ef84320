"""Lints one parsed file and writes the messages of its findings."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from stallwatch.lint import catalog, findings
from stallwatch.lint.divergence import Divergence, divergences, may_select_group_members
from stallwatch.lint.findings import Finding, Hop, Report
from stallwatch.lint.flow import Block, Guard, SiteKind
from stallwatch.lint.frame import FileFacts
from stallwatch.lint.scopes import Class, Index, Scope
from stallwatch.lint.source import Source
from stallwatch.lint.statements import walk
from stallwatch.lint.values import RANK_ZERO, Cause, Origin, Side, may_cover_job


def analyse(source: Source) -> Report:
    """Returns the file's findings, except those that a `# stallwatch: ignore` comment suppresses."""
    found = list(_search(source)) if source.words & catalog.COLLECTIVE_WORDS else []
    silenced = source.suppressions() if found else {}
    # Report one finding per line. Prefer the creation of a group, which explains the collectives on that group.
    by_line: dict[int, Divergence] = {}
    for divergence in sorted(found, key=lambda each: each.site.kind is not SiteKind.NEW_GROUP):
        by_line.setdefault(divergence.guard.node.lineno, divergence)
    reported = []
    for _, divergence in sorted(by_line.items()):
        finding = _describe(source, divergence)
        node = divergence.guard.node
        last = node.lineno if isinstance(node, ast.ExceptHandler) else node.end_lineno or node.lineno
        lines = [*range(_header_line(source, node.lineno), last + 1), finding.path[0].line]
        if not any(line in silenced and (not silenced[line] or finding.rule in silenced[line]) for line in lines):
            reported.append(finding)
    return Report(tuple(reported), files=1, lines=len(source.lines), suppressed=len(by_line) - len(reported))


def _header_line(source: Source, line: int) -> int:
    """The first line of the statement. A formatter may put a long condition on the line after `if (`."""
    return line - 1 if line > 1 and source.quote(line - 1).partition("#")[0].rstrip().endswith("(") else line


def _search(source: Source) -> Iterator[Divergence]:
    facts = FileFacts(Index(source.tree), source.words)
    upward = facts.index.callees_first()
    bodies: dict[Scope, Block] = {}
    # Argument values flow from callers to callees, and summaries flow back, so the passes alternate in direction.
    # A fixed number of passes keeps the cost linear.
    for order in (upward[::-1], upward) * 2:
        facts.arguments.start_pass()
        facts.shared.start_pass()
        for scope in order:
            bodies[scope] = walk(facts, scope)
    found = [each for scope in upward for each in divergences(scope, bodies[scope])]
    found += _decorated(found, bodies)
    counterparts = _Counterparts(facts, found)
    for each in found:
        if (
            each.site.kind is not SiteKind.DECORATED
            and not may_select_group_members(each)
            and not counterparts.covers(each)
        ):
            yield each


def _decorated(found: list[Divergence], bodies: dict[Scope, Block]) -> list[Divergence]:
    """Finds collectives in functions that a decorator such as `rank_zero_only` runs on only some ranks.

    The decorator is recognised by its name, or by its definition if that is in this file.
    """
    own_decorators: set[str] = set()
    for each in found:
        if each.site.kind is SiteKind.DECORATED and each.rule is findings.RANK_BRANCH:
            enclosing = each.scope.parent
            while enclosing:
                own_decorators.add(enclosing.name.rpartition(".")[2])
                enclosing = enclosing.parent
    decorated = []
    for scope, body in bodies.items():
        for name, node in scope.decorators.items():
            if name in own_decorators or catalog.RANK_DECORATOR.fullmatch(name):
                guard = Guard(node, Origin(Cause.RANK, node.lineno))
                decorated += [Divergence(scope, findings.RANK_BRANCH, guard, site) for site in body.flow.trace.sites]
    return decorated


class _Counterparts:
    """Finds divergences that cancel out, such as `if rank != 0: barrier()` followed by `if rank == 0: barrier()`."""

    def __init__(self, facts: FileFacts, found: list[Divergence]) -> None:
        self._facts = facts
        self._issuers: dict[tuple[str, Side], set[Scope]] = defaultdict(set)
        self._related_to_issuers: dict[tuple[str, Side], set[Scope | Class]] = {}
        self._near: dict[tuple[Scope, str, Side], bool] = {}
        sides: dict[tuple[Scope, str], set[Side]] = defaultdict(set)
        for each in found:
            if each.side and not each.reordered:
                self._issuers[each.site.name, each.side].add(each.scope)
                if each.rule is findings.RANK_BRANCH:
                    sides[each.scope, each.site.name].add(each.side)
        self._covered = {key for key, each in sides.items() if len(each) > 1 and may_cover_job(each, facts.world_size)}

    def _related(self, scope: Scope) -> set[Scope | Class]:
        """The function, its class and its callers. Two functions are related if these sets overlap."""
        return {scope, scope.owner or scope, *self._facts.callers[scope]}

    def covers(self, found: Divergence) -> bool:
        """Whether the other ranks call the same collective somewhere else."""
        if found.side is None:
            return False
        name, opposite = found.site.name, found.side.opposite()
        if found.rule is findings.RANK_BRANCH and (found.scope, name) in self._covered:
            return True
        if opposite.test != RANK_ZERO or found.site.kind is SiteKind.NEW_GROUP:
            return found.scope in self._issuers[name, opposite]
        if (name, opposite) not in self._related_to_issuers:
            self._related_to_issuers[name, opposite] = set().union(*map(self._related, self._issuers[name, opposite]))
        key = found.scope, name, opposite
        if key not in self._near:
            self._near[key] = not self._related(found.scope).isdisjoint(self._related_to_issuers[name, opposite])
        return self._near[key]


def _describe(source: Source, found: Divergence) -> Finding:
    node, site = found.guard.node, found.site
    creates_group = site.kind is SiteKind.NEW_GROUP and found.rule is not findings.SET_ORDER
    rule = findings.PARTIAL_NEW_GROUP if creates_group else found.rule
    return Finding(
        file=source.name,
        line=node.lineno,
        column=source.column(node.lineno, node.col_offset),
        rule=rule.id,
        message=_message(found),
        condition=source.quote(node.lineno),
        collective=site.name,
        path=tuple(Hop(line, function, source.quote(line)) for line, function in site.path),
        fix=rule.fix,
    )


def _message(found: Divergence) -> str:
    name, origin = found.site.name, found.guard.origin
    if origin is None:
        return f"{name} is called in the order of a set, which can differ between processes"
    cause = origin.cause.value
    if origin.line != found.guard.node.lineno:
        cause += f" (from line {origin.line})"
    if found.rule is findings.UNEVEN_LOOP:
        return f"{name} runs once per iteration, and the number of iterations depends on {cause}"
    if found.rule is findings.SWALLOWED_EXCEPTION:
        return f"an exception that depends on {cause} is caught here, so only some ranks call {name}"
    if found.reordered:
        return f"the two branches call {name} a different number of times or in a different order, depending on {cause}"
    if found.skipped_by:
        return f"some ranks skip {name} because of an early {found.skipped_by.name.lower()} that depends on {cause}"
    return f"only some ranks reach {name}, depending on {cause}"
