"""Stacks laid out as Python prints them, with the source that the ranks sent."""

from collections.abc import Mapping
from itertools import groupby
from textwrap import dedent
from typing import NamedTuple

from stallwatch.model.frames import Frame, Stack, is_user_file, user_frame
from stallwatch.model.text import source_lines
from stallwatch.report.html.words import clip

CONTEXT_LINES = 3
MAX_LINE_LENGTH = 200
INNER_FRAMES, OUTER_FRAMES = 36, 12


class Line(NamedTuple):
    """One numbered line of source."""

    number: int
    text: str


class Step(NamedTuple):
    """One frame of the user's code, a run of library frames, or a count of frames left out."""

    frames: Stack = ()
    own: bool = False
    lines: tuple[Line, ...] = ()
    skipped: int = 0


class Sources:
    """Looks up the source lines for frames and stacks."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files
        self._lines: dict[str, list[str]] = {}

    def around(self, frame: Frame, context: int = CONTEXT_LINES) -> tuple[Line, ...]:
        """A frame's line and its neighbours, or nothing if the source is not in the evidence."""
        if frame.file not in self._lines:
            content = self._files.get(frame.file, "").rstrip()
            self._lines[frame.file] = source_lines(content) if content else []
        lines = self._lines[frame.file]
        if not 1 <= frame.line <= len(lines):
            return ()
        start = max(1, frame.line - context)
        chosen = (line[: 2 * MAX_LINE_LENGTH].expandtabs(4) for line in lines[start - 1 : frame.line + context])
        texts = dedent("\n".join(chosen)).split("\n")
        shown = [Line(number, clip(text, MAX_LINE_LENGTH)) for number, text in enumerate(texts, start)]
        filled = [frame.line, *(line.number for line in shown if line.text)]
        return tuple(line for line in shown if min(filled) <= line.number <= max(filled))

    def steps(self, stack: Stack) -> list[Step]:
        """A stack's parts, outermost first. The user's innermost frame also gets the lines around it."""
        focus = user_frame(stack)
        skipped = len(stack) - INNER_FRAMES - OUTER_FRAMES
        if skipped <= 0:
            return self._steps(stack, focus)
        inner, outer = stack[:INNER_FRAMES], stack[-OUTER_FRAMES:]
        if focus is None or focus in inner or focus in outer:
            return [*self._steps(outer, focus), Step(skipped=skipped), *self._steps(inner, focus)]
        below = stack.index(focus) - INNER_FRAMES
        middle = [Step(skipped=skipped - below - 1), *self._steps((focus,), focus), Step(skipped=below)]
        return [*self._steps(outer, None), *(step for step in middle if step != Step()), *self._steps(inner, None)]

    def _steps(self, stack: Stack, focus: Frame | None) -> list[Step]:
        steps: list[Step] = []
        focus_depth = stack.index(focus) if focus in stack else None
        for own, run in groupby(enumerate(stack), lambda item: is_user_file(item[1].file)):
            if not own:
                steps.append(Step(tuple(frame for _, frame in run)[::-1]))
                continue
            for depth, frame in run:
                steps.append(Step((frame,), True, self.around(frame, CONTEXT_LINES if depth == focus_depth else 0)))
        return steps[::-1]
