"""Counts the parts of a message before it is parsed.

Two bytes on the wire can become an object of hundreds in memory, so a limit on bytes does not limit the work.
"""

from functools import cache
from typing import Any

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_TABLE = "table"
_BYTES_PER_TABLE_PART = 8  # its items are parsed later, into frames and ranges


def check_parts(data: bytes, descriptor: Any, limit: int) -> None:
    """Raises ValueError or IndexError."""
    if len(data) > 2 * limit and _count_down(data, 0, len(data), descriptor, limit) < 0:
        raise ValueError(f"it has more than {limit:,} parts")


@cache
def _layout(descriptor: Any) -> dict[int, tuple[Any, int]]:
    """For each field that can hold many parts: its message type, or else the bytes that count as a part."""
    layout: dict[int, tuple[Any, int]] = {}
    for field in descriptor.fields:
        if field.message_type:
            if _layout(field.message_type):
                layout[field.number] = field.message_type, 0
        elif field.name == _TABLE:
            layout[field.number] = None, _BYTES_PER_TABLE_PART
        elif _is_repeated(field) and field.type not in (field.TYPE_STRING, field.TYPE_BYTES):
            layout[field.number] = None, 8 if field.type == field.TYPE_DOUBLE else 2
    if any(map(_is_repeated, descriptor.fields)):
        layout[0] = None, 0  # no field has this number: it only marks the type as worth entering
    return layout


def _is_repeated(field: Any) -> bool:
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return value, at
    raise ValueError("a number does not end")


def _count_down(data: bytes, at: int, end: int, descriptor: Any, budget: int) -> int:
    """Returns what is left of the budget. Our messages do not recurse, so neither does this for long."""
    layout = _layout(descriptor)
    while at < end and budget >= 0:
        budget -= 1
        tag, at = _varint(data, at)
        if tag & 7 in (_FIXED64, _FIXED32):
            at += 8 if tag & 7 == _FIXED64 else 4
        elif tag & 7 == _VARINT:
            at = _varint(data, at)[1]
        elif tag & 7 == _SIZED:
            size, at = _varint(data, at)
            inner, bytes_per_part = layout.get(tag >> 3, (None, 0))
            if inner:
                budget = _count_down(data, at, min(at + size, end), inner, budget)
            elif bytes_per_part:
                budget -= size // bytes_per_part
            at += size
        else:
            raise ValueError("a field has an unknown wire type")
    return budget
