"""A rank's latest call on gloo, in the form in which the hook leaves it in shared memory.

Gloo aborts a process that receives more data than it expects, and the process's Flight Recorder dies with it. This
record survives, because the agent holds the memory open.
"""

import json
import struct
from typing import NamedTuple

from stallwatch.model.collectives import Call, Shape
from stallwatch.model.frames import Frame, Stack

MEMORY_NAME = "stallwatch-last-call"
SIZE = 8192
MAX_DIMENSIONS = 8
# The position, the length of the text that follows, and the tensor's dimensions with their count in front.
HEADER = struct.Struct(f"qqq{MAX_DIMENSIONS}q")


class LastCall(NamedTuple):
    """A collective that a rank has called from Python."""

    group: str  # its name
    position: int
    call: Call
    frames: Stack


def describe(group: str, size: int, operation: str, dtype: str, frames: Stack) -> bytes:
    """The part of the record that is the same for every call from one place. It is empty if it does not fit."""
    text = json.dumps([group, size, operation, dtype, [(x.file, x.line, x.function) for x in frames]]).encode()
    return text if HEADER.size + len(text) <= SIZE else b""


def parse(data: bytes) -> LastCall | None:
    """The data is untrusted. Returns None if it holds no call."""
    try:
        position, length, count, *dimensions = HEADER.unpack_from(data)
        group, size, operation, dtype, frames = json.loads(data[HEADER.size : HEADER.size + length])
        stack = tuple(Frame(str(file), int(line) % (1 << 31), str(function)) for file, line, function in frames)
        shape = tuple(dimensions[:count])
        output = (int(size) % (1 << 31), *shape) if operation == "all_gather" else shape
    except (struct.error, ValueError, TypeError, OverflowError, RecursionError):
        return None
    call = Call(str(operation), (Shape(shape),), (Shape(output),), str(dtype))
    return LastCall(str(group), position, call, stack) if position > 0 else None
