"""Finds the `if`, loop, jump or `except` in the user's source that sent two ranks different ways.

Stacks show where the ranks are, and not how they got there. So where several lines could explain it, the one is chosen
whose condition can differ between ranks. A line that no rank was seen on is marked as a guess.
"""

import ast
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from stallwatch.diagnosis.outline import Block, Outline, Suspicion, outline_of
from stallwatch.model.frames import Frame, Stack, is_user_file
from stallwatch.model.text import sentence, source_lines
from stallwatch.model.verdict import Quote

MAX_GUESSES = 2
_MAX_JUMPS = 64
_JUMP_EFFECTS = {ast.Continue: "skipped the rest of a step", ast.Break: "left the loop", ast.Return: "returned early"}

Sources = Mapping[str, str]
_lines = lru_cache(maxsize=16)(source_lines)


class _Guard(NamedTuple):
    """A branch around the line of one frame."""

    frame: Frame
    block: Block
    suspicion: Suspicion


def source_line(sources: Sources, place: Frame) -> str:
    """The text of a frame's line, or an empty string if its source is not in the evidence."""
    lines = _lines(sources.get(place.file, ""))
    return lines[place.line - 1].strip()[:300] if 0 < place.line <= len(lines) else ""


def quote(sources: Sources, claim: str, place: Frame, line: int = 0, guessed: bool = False) -> Quote:
    """A guess says so in its claim, so that it is marked wherever the claim is shown."""
    place = replace(place, line=line or place.line)
    return Quote(f"{claim} (a guess)" if guessed else claim, place, source_line(sources, place), guessed)


def is_under_linted_guard(sources: Sources, stack: Stack) -> bool:
    """Whether lint has found that only some ranks reach this call."""
    return any(guard.suspicion is Suspicion.FOUND_BY_LINT for guard in _guards(sources, _own(stack)))


def separating_quotes(
    sources: Sources, ours: Stack, theirs: Stack, us: str, them: str, passed: Stack = ()
) -> list[Quote] | None:
    """Quotes the lines that explain why some ranks (`us`) have one stack and others (`them`) another.

    `passed` is where we have just been, so we took its branches too. Returns None if the stacks do not part within one
    function of the user's code.
    """
    if (parted := _parted(ours, theirs)) is None:
        return None
    (mine, *my_callees), (other, *their_callees) = parted
    outline = _outline(sources, mine)
    only_ours = [block for block in outline.around(mine.line) if other.line not in block]
    only_theirs = [block for block in outline.around(other.line) if mine.line not in block]
    our_guards = [x for x in _guards(sources, [mine]) if x.block in only_ours]
    their_guards = [x for x in _guards(sources, [other]) if x.block in only_theirs]
    our_guards += [x for x in _guards(sources, my_callees) if x.suspicion]
    their_guards += [x for x in _guards(sources, their_callees) if x.suspicion]
    their_guards = [x for x in their_guards if not any(y.file == x.frame.file and y.line in x.block for y in passed)]
    jumps = jump_quotes(sources, theirs, us, only_suspect=True)
    is_forked = any(x.block.node is y.block.node for x in our_guards for y in their_guards)
    if any(x.suspicion or x.block.is_handler for x in our_guards) or (our_guards and (is_forked or not jumps)):
        return _guard_quotes(sources, our_guards, their_guards, f"Only {us} {{}}")
    if loop := next((block for block in only_ours if block.is_loop), None):
        stayed = quote(sources, f"{sentence(us)} stayed in this loop after {them} left it", mine, loop.line)
        return [stayed, *jump_quotes(sources, ours, them)]
    if loop := next((block for block in only_theirs if block.is_loop), None):
        left = quote(sources, f"{sentence(us)} left this loop before {them} did", mine, loop.line)
        return [*jumps, left] if jumps else [left, *jump_quotes(sources, theirs, us)]
    if any(x.suspicion for x in their_guards) or (their_guards and not jumps):
        return _guard_quotes(sources, their_guards, [], f"{sentence(them)} {{}}, but {us} did not")
    # Both are in the same block, so one of them has jumped over a part of it.
    if jumps := jumps or jump_quotes(sources, theirs, us):
        return jumps
    loops = [block for block in outline.around(mine.line) if block.is_loop]
    low, high = (loops[-1].first, loops[-1].last) if loops else sorted((mine.line, other.line))
    between = [block for block in outline.branches if low <= block.line <= high]
    if len(between) == 1:
        return [quote(sources, "The ranks took different branches here", mine, between[0].line, guessed=True)]
    return [quote(sources, f"{sentence(them)} reached line {other.line}, but {us} reached this line", mine)]


def unvisited_guard(sources: Sources, ours: Stack, visited: Collection[Frame], us: str) -> list[Quote]:
    """Quotes an `if` around our call in which the other ranks were never seen.

    This is for stacks that cannot be compared: a framework called the user's callback on our side only, or backward()
    called the other ranks' operation.
    """
    guards = [
        guard
        for guard in _guards(sources, _own(ours))
        if isinstance(guard.block.node, ast.If)
        if not any(other.file == guard.frame.file and other.line in guard.block for other in visited)
    ]
    claim = f"{sentence(us)} made the call under this condition"
    best = max(reversed(guards), key=lambda guard: guard.suspicion, default=None)
    return [quote(sources, claim, best.frame, best.block.line)] if best else []


def steering_guard(sources: Sources, ours: Stack) -> list[Quote]:
    """Quotes an `if` on the rank that sets an attribute in a method. That is how a callback steers its framework."""
    quotes = []
    for frame in {frame.file: frame for frame in _own(ours)}.values():
        outline = _outline(sources, frame)
        for block in outline.branches:
            sets = (x for x in ast.walk(block.node) if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store))
            if any(sets) and outline.suspicion(block) and (function := outline.function_of(block.line)):
                claim = "This condition depends on the rank, and changes what the framework does"
                quotes.append(quote(sources, claim, replace(frame, function=function.name), block.line, guessed=True))
    return list(dict.fromkeys(quotes))[:MAX_GUESSES]


def jump_quotes(sources: Sources, stack: Stack, who: str, only_suspect: bool = False) -> list[Quote]:
    """Quotes each `continue`, `break`, `return` or `except` by which `who` may have missed the call in `stack`."""
    found: list[tuple[Suspicion, list[Quote]]] = []
    for frame in _own(stack):
        outline = _outline(sources, frame)
        for jump in [x for x in outline.jumps if _may_skip(outline, x, frame.line)][:_MAX_JUMPS]:
            guards = [x for x in _guards(sources, [replace(frame, line=jump.lineno)]) if frame.line not in x.block]
            if guard := max(reversed(guards), key=lambda each: each.suspicion, default=None):
                claims = {guard.block.line: _verb(guard.block), jump.lineno: f"{_JUMP_EFFECTS[type(jump)]} here"}
                quotes = [quote(sources, f"{sentence(who)} {x}", frame, line, True) for line, x in claims.items()]
                found.append((guard.suspicion, quotes))
        for handler in outline.handlers_for(frame.line):
            if not any(isinstance(x, (ast.Raise, *_JUMP_EFFECTS)) for x in ast.walk(handler.node)):
                claim = f"{sentence(who)} caught an exception here, and went on"
                found.append((outline.suspicion(handler), [quote(sources, claim, frame, handler.line, True)]))
    strongest = max((suspicion for suspicion, _ in found), default=Suspicion.NONE)
    best = [quotes for suspicion, quotes in found if suspicion == strongest and (suspicion or not only_suspect)]
    return list(dict.fromkeys(each for quotes in best[:MAX_GUESSES] for each in quotes))


def has_left_loop(sources: Sources, ours: Stack, theirs: Stack) -> bool:
    """Whether we are outside a loop that they are in."""
    if (parted := _parted(ours, theirs)) is None:
        return False
    mine, other = parted[0][0], parted[1][0]
    return any(block.is_loop and mine.line not in block for block in _outline(sources, other).around(other.line))


def catching_handler(sources: Sources, frames: Stack, kind: str) -> Frame | None:
    """The `except` in the user's code that would catch an exception of this type from these frames."""
    for frame in reversed(_own(frames)):
        for handler in _outline(sources, frame).handlers_for(frame.line):
            text = source_line(sources, replace(frame, line=handler.line))
            if text.startswith("except:") or any(name in text for name in (kind, "Exception", "RuntimeError")):
                return replace(frame, line=handler.line)
    return None


def _may_skip(outline: Outline, jump: ast.stmt, line: int) -> bool:
    """Whether a rank that takes this jump reaches the line less often than the others."""
    if outline.function_of(jump.lineno) != outline.function_of(line):
        return False
    loops = [block for block in outline.around(jump.lineno) if block.is_loop]
    if isinstance(jump, ast.Return):
        return jump.lineno < line or any(line in loop for loop in loops)
    return bool(loops) and line in loops[-1]


def _guard_quotes(sources: Sources, guards: list[_Guard], others: Sequence[_Guard], claim: str) -> list[Quote]:
    """The guard that differs between the ranks. If the source does not tell, the innermost few, as guesses."""

    def weight(guard: _Guard) -> tuple[bool, Suspicion, bool]:
        return guard.block.is_handler, guard.suspicion, any(guard.block.node is other.block.node for other in others)

    best = max(guards, key=weight)
    is_clear = len(guards) == 1 or any(weight(best))
    chosen = [best] if is_clear else guards[::-1][:MAX_GUESSES]
    return [quote(sources, claim.format(_verb(x.block)), x.frame, x.block.line, not is_clear) for x in chosen]


def _verb(block: Block) -> str:
    return "entered this except block" if block.is_handler else "took this branch"


def _guards(sources: Sources, frames: Sequence[Frame]) -> list[_Guard]:
    return [
        _Guard(frame, block, _outline(sources, frame).suspicion(block))
        for frame in frames
        for block in _outline(sources, frame).around(frame.line)
        if not block.is_loop
    ]


def _parted(ours: Stack, theirs: Stack) -> tuple[list[Frame], list[Frame]] | None:
    """The user's frames of each stack from where they first differ, if that is within one function."""
    mine, other = _own(ours), _own(theirs)
    for depth, (one, two) in enumerate(zip(mine, other, strict=False)):
        if one != two:
            return (mine[depth:], other[depth:]) if (one.file, one.function) == (two.file, two.function) else None
    return None


def _own(stack: Stack) -> list[Frame]:
    """The user's frames, the outermost first."""
    return [frame for frame in reversed(stack) if is_user_file(frame.file)]


def _outline(sources: Sources, frame: Frame) -> Outline:
    return outline_of(sources.get(frame.file, ""))
