"""Finds the `if`, loop or `except` in the user's source that separates two stacks."""

import ast
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from stallwatch.model.frames import Frame, Stack, is_user_file
from stallwatch.model.text import sentence, source_lines
from stallwatch.model.verdict import Quote

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_JUMPS = (ast.Continue, ast.Break, ast.Return, ast.Raise)
_ABOUT_RANK = re.compile(r"rank|main_process|global_zero|master", re.IGNORECASE)


@dataclass(frozen=True)
class _Arm:
    """Lines that run only when control takes one way."""

    node: ast.AST
    line: int
    first: int
    last: int

    def __contains__(self, line: int) -> bool:
        return self.first <= line <= self.last


_lines = lru_cache(maxsize=16)(source_lines)


def source_line(sources: Mapping[str, str], place: Frame) -> str:
    lines = _lines(sources.get(place.file, ""))
    return lines[place.line - 1].strip()[:300] if 0 < place.line <= len(lines) else ""


def parting(ours: Stack, theirs: Stack) -> tuple[Frame, Frame] | None:
    """The outermost function of the user's that both stacks share, at different lines."""
    pairs = zip(
        *([frame for frame in reversed(stack) if is_user_file(frame.file)] for stack in (ours, theirs)), strict=False
    )
    for mine, other in pairs:
        if mine != other:
            return (mine, other) if (mine.file, mine.function) == (other.file, other.function) else None
    return None


def unvisited_guard(sources: Mapping[str, str], ours: Stack, visited: Collection[Frame], us: str) -> list[Quote]:
    """An `if` around our call in which the other side was not seen, for when the two have no lines to compare.

    That is so where a framework has called the user back on our side only, or where backward issued their operation.
    """
    places = [
        replace(frame, line=arm.line)
        for frame in ours
        if is_user_file(frame.file)
        for arm in reversed(_arms(sources.get(frame.file, "")))
        if isinstance(arm.node, ast.If) and frame.line in arm and arm.line > _def_line(sources, frame)
        if not any(other.file == frame.file and other.line in arm for other in visited)
    ]
    places.sort(key=lambda place: not _ABOUT_RANK.search(source_line(sources, place)))
    return [Quote(f"{sentence(us)} made the call under this condition", x, source_line(sources, x)) for x in places[:1]]


def _def_line(sources: Mapping[str, str], frame: Frame) -> int:
    """An `if` around the function's definition did not decide this call."""
    if frame.function == "<module>":
        return 0
    start = re.compile(rf"\s*(async\s+)?def\s+{re.escape(frame.function)}\b")
    lines = _lines(sources.get(frame.file, ""))[: frame.line]
    return max((number for number, line in enumerate(lines, 1) if start.match(line)), default=frame.line)


def separating_quotes(sources: Mapping[str, str], mine: Frame, other: Frame, us: str, them: str) -> list[Quote]:
    """`us` and `them` name the ranks at `mine` and at `other`."""
    arms = _arms(sources.get(mine.file, ""))

    def quote(claim: str, line: int) -> Quote:
        place = replace(mine, line=line)
        return Quote(claim, place, source_line(sources, place))

    only_ours = [arm for arm in arms if mine.line in arm and other.line not in arm]
    only_theirs = [arm for arm in arms if other.line in arm and mine.line not in arm]
    for arm in only_ours:
        if not isinstance(arm.node, _LOOPS):
            deed = "entered this except block" if isinstance(arm.node, ast.ExceptHandler) else "took this branch"
            return [quote(f"Only {us} {deed}", arm.line)]
    for loops, claim in (
        (only_ours, f"{sentence(us)} stayed in this loop after {them} left it"),
        (only_theirs, f"{sentence(us)} left this loop before {them} did"),
    ):
        if loops and isinstance(loops[0].node, _LOOPS):
            exits = [
                quote("This line can end an iteration early", arm.line)
                for arm in arms
                if _jumps(arm) and arm.line in loops[0]
            ]
            return [quote(claim, loops[0].line), *exits[:2]]
    if only_theirs:
        return [quote(f"{sentence(them)} took this branch, but {us} did not", only_theirs[0].line)]
    # Both are in the same block, so one of them has jumped over a part of it.
    shared = [arm for arm in arms if mine.line in arm and isinstance(arm.node, _LOOPS)]
    low, high = (shared[-1].first, shared[-1].last) if shared else sorted((mine.line, other.line))
    jumps = [arm for arm in arms if low <= arm.line <= high and _jumps(arm)]
    if jumps:
        return [quote("This line can make some ranks skip code that others run", arm.line) for arm in jumps[:2]]
    between = [arm for arm in arms if low <= arm.line <= high and not isinstance(arm.node, _LOOPS)]
    return [quote("The ranks may have taken different branches here", between[0].line)] if len(between) == 1 else []


def _jumps(arm: _Arm) -> bool:
    return (
        isinstance(arm.node, (ast.If, ast.ExceptHandler))
        and isinstance(arm.node.body[-1], _JUMPS)
        and arm.first == arm.node.body[0].lineno
    )


@lru_cache(maxsize=16)
def _arms(source: str) -> list[_Arm]:
    """Outermost first."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source.removeprefix("\ufeff"))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    return sorted((arm for node in ast.walk(tree) for arm in _arms_of(node)), key=lambda arm: (arm.first, -arm.last))


def _arms_of(node: ast.AST) -> Iterator[_Arm]:
    def arm(body: list[ast.stmt], line: int) -> _Arm:
        return _Arm(node, line, body[0].lineno, body[-1].end_lineno or body[-1].lineno)

    if isinstance(node, ast.If):
        yield arm(node.body, node.lineno)
        is_elif = len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If)
        if node.orelse and not is_elif:
            yield arm(node.orelse, node.lineno)
    elif isinstance(node, _LOOPS):
        yield _Arm(node, node.lineno, node.lineno, node.end_lineno or node.lineno)
    elif isinstance(node, ast.ExceptHandler):
        yield arm(node.body, node.lineno)
    elif isinstance(node, ast.match_case):
        yield arm(node.body, node.pattern.lineno)
