"""Reads the values that a frame's source line names, without running any of the job's code."""

import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*")
_ONLY_THE_FRAME_AND_WE = 3  # references to a frame's dict of locals, counting getrefcount's own


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of the frame's variables.

    Before Python 3.13, reading them leaves a copy in the frame, which would keep the job's tensors alive.
    """
    variables = frame.f_locals
    copy = dict(variables)
    code = frame.f_code
    is_snapshot = type(variables) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_snapshot and frame.f_trace is None and sys.getrefcount(variables) <= _ONLY_THE_FRAME_AND_WE:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return copy


def line_of(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)


def value_of(dotted: str, frame: FrameType, variables: dict[str, Any]) -> Any:
    """The value of a name such as `self.lock`, or None. A property is not called."""
    first, *attributes = dotted.split(".")
    value = variables.get(first, frame.f_globals.get(first))
    for attribute in attributes:
        value = inspect.getattr_static(value, attribute, None)
    return value


def named_on_line(frame: FrameType, variables: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each name on the frame's line with its value: for `self.lock.acquire`, also `self` and `self.lock`."""
    for dotted in _NAME.findall(line_of(frame).partition("#")[0][:300]):
        parts = dotted.split(".")
        for length in range(1, len(parts) + 1):
            name = ".".join(parts[:length])
            yield name, value_of(name, frame, variables)


def attributes_of(value: Any) -> dict[str, Any]:
    """The attributes that an object stores itself."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}
