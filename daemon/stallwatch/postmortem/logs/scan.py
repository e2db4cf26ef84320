"""Finds the few lines of a large log that hold a keyword, without looking at the others one by one."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import IO

from ahocorasick_rs import BytesAhoCorasick

CHUNK_BYTES = 1 << 20
# Of a longer line, only this much on either side of a keyword is read. That bounds the time of every pattern.
REACH_BYTES = 2048
_WRAP_WIDTHS = range(60, 301)
_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,20}[A-Za-z]")  # grep puts these in the middle of a keyword
_DIGITS = re.compile(r"\d+")
_LINE_START = re.compile(r"\[rank\d|\[?[EWIF]\d{3,4} \d\d:|\[E |\S{1,99}:\d+:\d+ \[|srun: |slurmstepd|Traceback")


class Scanner:
    """Gives each line with a keyword, and also the lines after it for as long as `wants_more` says so."""

    def __init__(self, stream: IO[bytes], keywords: BytesAhoCorasick, wants_more: Callable[[int], bool]) -> None:
        self._stream, self.keywords, self._wants_more = stream, keywords, wants_more
        self._chunk, self._start, self.number = b"", 0, 1

    def __iter__(self) -> Iterator[tuple[int, str]]:
        for chunk in self._chunks():
            self._chunk = chunk
            yield from self._lines(chunk)

    def previous_line(self) -> tuple[int, str] | None:
        """The last line with any text before the line that was just given, if it is near."""
        before = self._chunk[max(0, self._start - REACH_BYTES) : self._start]
        text = before.rstrip()
        if not text:
            return None
        return self.number - before.count(b"\n", len(text)), text.splitlines()[-1].decode(errors="replace")

    def _lines(self, chunk: bytes) -> Iterator[tuple[int, str]]:
        hits = iter(self.keywords.find_matches_as_indexes(chunk))
        done = self._start = 0
        while done < len(chunk):
            if self._wants_more(self.number):
                at = done
            elif (at := next((start for _, start, _ in hits if start >= done), -1)) < 0:
                break
            earliest = max(done, at - REACH_BYTES)
            start = chunk.rfind(b"\n", earliest, at) + 1 or earliest
            end = chunk.find(b"\n", at, at + REACH_BYTES)
            done = end + 1 if end >= 0 else at + REACH_BYTES
            self.number += chunk.count(b"\n", self._start, start)
            self._start = start
            yield self.number, chunk[start:done].decode(errors="replace")
        self.number += chunk.count(b"\n", self._start)

    def _chunks(self) -> Iterator[bytes]:
        """Pieces that end with a line, or with a redrawn progress bar. If reading fails, what was read comes first."""
        pending, is_first = bytearray(), True
        try:
            while part := self._stream.read1(CHUNK_BYTES):  # type: ignore[attr-defined]
                pending += part
                if len(pending) >= CHUNK_BYTES:
                    end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1 or len(pending)
                    chunk, pending, is_first = bytes(memoryview(pending)[:end]), pending[end:], False
                    yield chunk
        except (OSError, EOFError):
            yield bytes(pending)
            raise
        # A log of one piece may have been copied from a terminal.
        yield _COLOUR.sub(b"", _unwrapped(bytes(pending))) if is_first else bytes(pending)


def _unwrapped(data: bytes) -> bytes:
    """Joins the lines that a terminal broke at its width, in text that was copied from one. Line numbers are kept."""
    lines = [line.rstrip("\r") for line in data.decode("utf-8-sig", "replace").split("\n")]
    width = max(map(len, lines))
    if width not in _WRAP_WIDTHS:
        return data
    joined = [[lines[0]]]
    for before, line in pairwise(lines):
        is_rest = len(before) == width and line and not before.endswith("  ") and not _LINE_START.match(line)
        if is_rest and _shape(line) != _shape(joined[-1][0]):
            joined[-1].append(line)
        else:
            joined.append([line])
    # Ranks print the same message with other numbers, so the longest lines may also be equally long by chance.
    broken = [part for parts in joined for part in parts[:-1] if not part.endswith((".", ")"))]
    if len(broken) < max(2, 0.6 * sum(len(line) == width for line in lines)):
        return data
    return "".join("".join(parts) + "\n" * len(parts) for parts in joined).encode()


def _shape(line: str) -> str:
    return _DIGITS.sub("0", line[:40])[:8]
