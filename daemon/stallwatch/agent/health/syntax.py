"""Finds where and why a text is not valid JSON.

Python's own parser would not do: it gives no JSON path, accepts NaN, and does not tell a truncated text from a
malformed one.
"""

import json
import math
import re
from collections.abc import Iterable
from enum import Enum, auto

from stallwatch.model.checks import Outcome, Result

MAX_DEPTH = 64
MAX_NUMBER_DIGITS = 4000
EXCERPT_CHARS = 80

_SPACE = re.compile(r"[ \t\r\n]*")
_OPEN_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*'
_INTEGER = r"-?(?:0|[1-9][0-9]*)"
_STRING = re.compile(_OPEN_STRING + '"')
_TRUNCATED_STRING = re.compile(_OPEN_STRING + r"(?:\\(?:u[0-9a-fA-F]{0,3})?)?\Z")
_NUMBER = re.compile(_INTEGER + r"(?P<inexact>(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)")
_WORD = re.compile(r"true|false|null")
_TRUNCATED_VALUE = re.compile(rf"(?:-|{_INTEGER}(?:\.|(?:\.[0-9]+)?[eE][+-]?)|t|tr|tru|f|fa|fal|fals|n|nu|nul)\Z")
_NON_FINITE = re.compile(r"[-+]?(?:nan|infinity|inf)(?=[ \t\r\n]*(?:[,\]}]|\Z))", re.IGNORECASE)


class _Expect(Enum):
    """What the scanner expects next."""

    VALUE = auto()
    KEY = auto()
    COLON = auto()
    SEPARATOR = auto()


class _Fault(Exception):
    """The scanner's first finding."""

    def __init__(self, result: Result, detail: str) -> None:
        self.result, self.detail = result, detail


_TRUNCATED = (Result.TRUNCATED, "the text ends early")


def json_path(steps: Iterable[str | int]) -> str:
    """Formats keys and indices as a path, such as $.items[2].confidence."""
    return "$" + "".join(_path_step(step) for step in steps)


def _path_step(step: str | int) -> str:
    if isinstance(step, int):
        return f"[{step}]"
    return f".{step[:60]}" if step.isidentifier() else f"[{json.dumps(step[:60])}]"


def syntax_fault(text: str) -> Outcome | None:
    """The first error in the text, or None if it is strictly valid JSON."""
    scanner = _Scanner(text.rstrip(" \t\r\n"))
    try:
        scanner.scan()
    except _Fault as fault:
        centre = len(scanner.text) if fault.result is Result.TRUNCATED else scanner.position
        start = max(0, centre - EXCERPT_CHARS // 2)
        path = json_path(step for step in scanner.path if step is not None)
        return Outcome(fault.result, path, fault.detail, scanner.text[start : start + EXCERPT_CHARS])
    return None


class _Scanner:
    """Reads a text token by token and keeps the JSON path of its position."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self.path: list[str | int | None] = []  # an index in an array; a key, or None between keys, in an object

    def scan(self) -> None:
        steps = {
            _Expect.VALUE: self._value,
            _Expect.KEY: self._key,
            _Expect.COLON: self._colon,
            _Expect.SEPARATOR: self._separator,
        }
        expect = _Expect.VALUE
        while self._peek():
            expect = steps[expect]()
        if self.path or expect is not _Expect.SEPARATOR:
            raise _Fault(*_TRUNCATED) if self.text else _Fault(Result.TRUNCATED, "the text is empty")

    def _peek(self) -> str:
        self._take(_SPACE)
        return self.text[self.position : self.position + 1]

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.position):
            self.position = match.end()
        return match

    def _take_char(self, char: str) -> bool:
        found = self._peek() == char
        self.position += found
        return found

    def _unexpected(self, wanted: str) -> _Fault:
        return _Fault(Result.NOT_JSON, f"expected {wanted} at character {self.position:,}")

    def _value(self) -> _Expect:
        for opener, closer, step, inside in (("[", "]", 0, _Expect.VALUE), ("{", "}", None, _Expect.KEY)):
            if self._take_char(opener):
                if len(self.path) == MAX_DEPTH:
                    raise _Fault(Result.TOO_LARGE, f"it is nested more than {MAX_DEPTH} deep")
                if self._take_char(closer):
                    return _Expect.SEPARATOR
                self.path.append(step)
                return inside
        if _TRUNCATED_VALUE.match(self.text, self.position):
            raise _Fault(*_TRUNCATED)
        if _NON_FINITE.match(self.text, self.position):
            raise _Fault(Result.NON_FINITE, "NaN and Infinity are not JSON")
        if number := self._take(_NUMBER):
            if len(number[0]) > MAX_NUMBER_DIGITS:
                raise _Fault(Result.TOO_LARGE, f"a number has more than {MAX_NUMBER_DIGITS:,} digits")
            if number["inexact"] and math.isinf(float(number[0])):
                raise _Fault(Result.NON_FINITE, "the number overflows to infinity")
        elif not self._take(_WORD):
            self._string("a value")
        return _Expect.SEPARATOR

    def _string(self, wanted: str) -> str:
        if string := self._take(_STRING):
            return string[0]
        if _TRUNCATED_STRING.match(self.text, self.position):
            raise _Fault(*_TRUNCATED)
        raise self._unexpected("a well-formed string" if self._peek() == '"' else wanted)

    def _key(self) -> _Expect:
        self.path[-1] = json.loads(self._string("a key in double quotes"))
        return _Expect.COLON

    def _colon(self) -> _Expect:
        if not self._take_char(":"):
            raise self._unexpected("':'")
        return _Expect.VALUE

    def _separator(self) -> _Expect:
        if not self.path:
            raise self._unexpected("the end of the text")
        step = self.path[-1]
        closer = "]" if isinstance(step, int) else "}"
        if self._take_char(closer):
            self.path.pop()
            return _Expect.SEPARATOR
        if not self._take_char(","):
            raise self._unexpected(f"',' or '{closer}'")
        self.path[-1] = step + 1 if isinstance(step, int) else None
        return _Expect.VALUE if isinstance(step, int) else _Expect.KEY
