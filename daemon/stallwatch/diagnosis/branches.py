"""Finds the `if`, loop or `except` in the user's source that sent two ranks different ways."""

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
class _Block:
    """The lines of one branch, loop or `except` block. `line` is the line of its condition."""

    node: ast.AST
    line: int
    first: int
    last: int

    def __contains__(self, line: int) -> bool:
        return self.first <= line <= self.last


_lines = lru_cache(maxsize=16)(source_lines)


def source_line(sources: Mapping[str, str], place: Frame) -> str:
    """The text of a frame's line, or an empty string if its source is not in the evidence."""
    lines = _lines(sources.get(place.file, ""))
    return lines[place.line - 1].strip()[:300] if 0 < place.line <= len(lines) else ""


def diverging_frames(ours: Stack, theirs: Stack) -> tuple[Frame, Frame] | None:
    """The two frames at which the stacks first differ, if both are in the same function of the user's code."""
    pairs = zip(
        *([frame for frame in reversed(stack) if is_user_file(frame.file)] for stack in (ours, theirs)), strict=False
    )
    for mine, other in pairs:
        if mine != other:
            return (mine, other) if (mine.file, mine.function) == (other.file, other.function) else None
    return None


def unvisited_guard(sources: Mapping[str, str], ours: Stack, visited: Collection[Frame], us: str) -> list[Quote]:
    """Quotes an `if` around our call in which the other ranks were never seen.

    This is for stacks that cannot be compared: a framework called the user's callback on our side only, or backward()
    called the other ranks' operation.
    """
    places = [
        replace(frame, line=block.line)
        for frame in ours
        if is_user_file(frame.file)
        for block in reversed(_blocks(sources.get(frame.file, "")))
        if isinstance(block.node, ast.If) and frame.line in block and block.line > _def_line(sources, frame)
        if not any(other.file == frame.file and other.line in block for other in visited)
    ]
    places.sort(key=lambda place: not _ABOUT_RANK.search(source_line(sources, place)))
    return [Quote(f"{sentence(us)} made the call under this condition", x, source_line(sources, x)) for x in places[:1]]


def _def_line(sources: Mapping[str, str], frame: Frame) -> int:
    """The line on which the frame's function is defined. An `if` above that line did not decide the call."""
    if frame.function == "<module>":
        return 0
    start = re.compile(rf"\s*(async\s+)?def\s+{re.escape(frame.function)}\b")
    lines = _lines(sources.get(frame.file, ""))[: frame.line]
    return max((number for number, line in enumerate(lines, 1) if start.match(line)), default=frame.line)


def separating_quotes(sources: Mapping[str, str], mine: Frame, other: Frame, us: str, them: str) -> list[Quote]:
    """Quotes the lines that explain why some ranks (`us`) are at `mine` and others (`them`) are at `other`."""
    blocks = _blocks(sources.get(mine.file, ""))

    def quote(claim: str, line: int) -> Quote:
        place = replace(mine, line=line)
        return Quote(claim, place, source_line(sources, place))

    only_ours = [block for block in blocks if mine.line in block and other.line not in block]
    only_theirs = [block for block in blocks if other.line in block and mine.line not in block]
    for block in only_ours:
        if not isinstance(block.node, _LOOPS):
            action = "entered this except block" if isinstance(block.node, ast.ExceptHandler) else "took this branch"
            return [quote(f"Only {us} {action}", block.line)]
    for loops, claim in (
        (only_ours, f"{sentence(us)} stayed in this loop after {them} left it"),
        (only_theirs, f"{sentence(us)} left this loop before {them} did"),
    ):
        if loops and isinstance(loops[0].node, _LOOPS):
            exits = [
                quote("This line can end an iteration early", block.line)
                for block in blocks
                if _jumps(block) and block.line in loops[0]
            ]
            return [quote(claim, loops[0].line), *exits[:2]]
    if only_theirs:
        return [quote(f"{sentence(them)} took this branch, but {us} did not", only_theirs[0].line)]
    # Both are in the same block, so one of them has jumped over a part of it.
    shared = [block for block in blocks if mine.line in block and isinstance(block.node, _LOOPS)]
    low, high = (shared[-1].first, shared[-1].last) if shared else sorted((mine.line, other.line))
    jumps = [block for block in blocks if low <= block.line <= high and _jumps(block)]
    if jumps:
        return [quote("This line can make some ranks skip code that others run", block.line) for block in jumps[:2]]
    between = [block for block in blocks if low <= block.line <= high and not isinstance(block.node, _LOOPS)]
    return [quote("The ranks may have taken different branches here", between[0].line)] if len(between) == 1 else []


def _jumps(block: _Block) -> bool:
    """Whether the block ends in continue, break, return or raise."""
    return (
        isinstance(block.node, (ast.If, ast.ExceptHandler))
        and isinstance(block.node.body[-1], _JUMPS)
        and block.first == block.node.body[0].lineno
    )


@lru_cache(maxsize=16)
def _blocks(source: str) -> list[_Block]:
    """Every block in the source, the outermost first."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source.removeprefix("\ufeff"))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    return sorted(
        (block for node in ast.walk(tree) for block in _blocks_of(node)), key=lambda block: (block.first, -block.last)
    )


def _blocks_of(node: ast.AST) -> Iterator[_Block]:
    def block(body: list[ast.stmt], line: int) -> _Block:
        return _Block(node, line, body[0].lineno, body[-1].end_lineno or body[-1].lineno)

    if isinstance(node, ast.If):
        yield block(node.body, node.lineno)
        is_elif = len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If)
        if node.orelse and not is_elif:
            yield block(node.orelse, node.lineno)
    elif isinstance(node, _LOOPS):
        yield _Block(node, node.lineno, node.lineno, node.end_lineno or node.lineno)
    elif isinstance(node, ast.ExceptHandler):
        yield block(node.body, node.lineno)
    elif isinstance(node, ast.match_case):
        yield block(node.body, node.pattern.lineno)
