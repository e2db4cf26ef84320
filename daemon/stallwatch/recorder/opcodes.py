"""The bytes in which PyTorch pickles an entry. The source of Python's `pickletools` explains each opcode."""

import pickle
import re
from collections.abc import Mapping
from typing import NamedTuple

PROTOCOL_2 = pickle.PROTO + b"\x02"
BETWEEN_ENTRIES = pickle.SETITEMS + pickle.EMPTY_DICT + pickle.MARK
MARKER_BYTES = 13

# For each way to write a number: the length of its opcode, and how `struct` reads some count of such values.
_FORMATS = {
    pickle.BININT1: (1, "<%dB"),
    pickle.BININT2: (1, "<%dH"),
    pickle.BININT: (1, "<%di"),
    pickle.LONG1: (2, "<%dq"),
    pickle.BINFLOAT: (1, ">%dd"),
}
_NUMBER = rb"K.|M..|J....|\x8a\x08.{8}|G.{8}"
_REFERENCE = rb"h.|j...."
_ATOM = rb"(?:%b|%b|[N\x88\x89]|C%c.{%d})" % (_REFERENCE, _NUMBER, MARKER_BYTES, MARKER_BYTES)
_LIST = rb"\](?:\(%(item)b*e|%(item)ba)?"
_LISTS = _LIST % {b"item": rb"(?:%b|%b)" % (_ATOM, _LIST % {b"item": _ATOM})}
_VALUE = rb"%b(?:%b\x86)?|%b" % (_ATOM, _ATOM, _LISTS)  # or a pair of them, or a list, or a list of lists
_FIELD = re.compile(rb"(%b)(?:(%b)|%b)" % (_REFERENCE, _NUMBER, _VALUE), re.DOTALL)
_FIELDS = re.compile(rb"(?:(?:%b)(?:%b))*" % (_REFERENCE, _VALUE), re.DOTALL)


class Number(NamedTuple):
    """Where a number lies among the bytes of an entry."""

    name: str
    start: int  # of its opcode
    digits: int  # where its value starts
    stop: int
    format: str


def defines_nothing(fields: bytes) -> bool:
    """Whether an entry's fields are whole, and only refer to strings and frames. Then no other entry depends on it."""
    return _FIELDS.fullmatch(fields) is not None


def numbers_in(fields: bytes, names: Mapping[bytes, str]) -> list[Number]:
    """The numbers among an entry's fields whose keys are in `names`, as far as the entry defines nothing."""
    numbers, at = [], 0
    while field := _FIELD.match(fields, at):
        at = field.end()
        if field[2] and field[1] in names:
            length, format = _FORMATS[field[2][:1]]
            numbers.append(Number(names[field[1]], field.start(2), field.start(2) + length, at, format))
    return numbers


def reference_to(text: str, data: bytes) -> bytes | None:
    """The opcode by which a pickle seems to refer to a string that it has defined."""
    written = pickle.BINUNICODE + len(text).to_bytes(4, "little") + text.encode()
    if (start := data.find(written)) < 0:
        return None
    index = start + len(written) + 1
    if data[index - 1 : index] == pickle.BINPUT:
        return pickle.BINGET + data[index : index + 1]
    return pickle.LONG_BINGET + data[index : index + 4] if data[index - 1 : index] == pickle.LONG_BINPUT else None
