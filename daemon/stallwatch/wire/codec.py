"""Converts model values to protobuf bytes and back.

A model class and its message are matched by name, and so are their fields. The proto is public and cannot change, so a
class that has another name in Python is listed in `_MESSAGE_NAMES`.
"""

import math
import types
import typing
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache, lru_cache
from typing import Any, TypeVar

from google.protobuf.message import DecodeError

from stallwatch.model.collectives import Call, Group
from stallwatch.model.frames import Frame, Stack
from stallwatch.model.ranks import MAX_WORLD_SIZE, Members
from stallwatch.model.text import escape_surrogates
from stallwatch.wire.parts import check_parts
from stallwatch.wire.v1 import stallwatch_pb2

MAX_TEXT = 4096
_MAX_CACHED_BYTES = 16 << 10
_SHARED: tuple[Any, ...] = (Group, Call, Stack)
_LONG_TEXT = "content"
_MESSAGE_NAMES = {
    "CollectEvidence": "Look",
    "ExtensionMessage": "Note",
    "InspectRank": "Inspect",
    "RecorderStatus": "Lane",
    "SequenceCounter": "Counter",
    "WaitShare": "Pace",
}
_READ_PLAINLY = {
    **dict.fromkeys((int, bool, bytes), "{}"),
    float: "_read_number({})",
    str: "{}[:MAX_TEXT]",
    Members: "_read_members({})",
}
_READ_MANY = {float: "_read_numbers({}[:])", Group: "items.get_many(Group, {}[:])"}

T = TypeVar("T")
_Convert = Callable[[Any, Any], Any]  # (value, table) -> value


class BadMessage(ValueError):
    """A message is damaged, or breaks a limit."""


def encode(value: Any) -> bytes:
    table = _Table()
    kind: Any = type(value)
    fields = _encoder(kind)(value, table)
    return bytes(_message_class(kind)(**fields, table=list(table.indexes)).SerializeToString())


def encode_merged(parts: Sequence[Any]) -> bytes:
    """One message from several of one kind, whose lists are joined. That takes less memory than a single large one."""
    table = _Table()
    kind: Any = type(parts[0])
    message = _message_class(kind)
    data = [message(**_encoder(kind)(part, table)).SerializeToString() for part in parts]
    return b"".join([*data, message(table=list(table.indexes)).SerializeToString()])


def decode(kind: type[T], data: bytes, max_parts: int | None = None) -> T:
    """The data is untrusted. Raises BadMessage."""
    try:
        if max_parts:
            check_parts(data, _message_class(kind).DESCRIPTOR, max_parts)
        message = _message_class(kind).FromString(data)
        value: T = _decoder(typing.cast(Any, kind))(message, _Items(message.table))
    except (DecodeError, ValueError, IndexError, UnicodeError) as error:
        raise BadMessage(f"bad {kind.__name__} message: {str(error)[:200]}") from None
    return value


class _Table:
    def __init__(self) -> None:
        self.indexes: dict[bytes, int] = {}
        self._by_identity: dict[int, int] = {}

    def add(self, value: Any) -> int:
        if not value:
            return 0
        if id(value) not in self._by_identity:
            if isinstance(value, tuple):
                message = _message_class(Stack)(frames=[_encoder(Frame)(frame, self) for frame in value])
            else:
                kind: Any = type(value)
                message = _message_class(kind)(**_encoder(kind)(value, self))
            self._by_identity[id(value)] = self.indexes.setdefault(message.SerializeToString(), len(self.indexes) + 1)
        return self._by_identity[id(value)]


class _Items:
    def __init__(self, table: Any) -> None:
        self._table = table
        self._decoded: dict[tuple[int, int], Any] = {}

    def get(self, kind: Any, index: int) -> Any:
        if index == 0:
            raise ValueError("a reference is missing")
        key = id(kind), index
        if key not in self._decoded:
            data = self._table[index - 1]
            self._decoded[key] = (_cached_item if len(data) <= _MAX_CACHED_BYTES else _item)(kind, data)
        return self._decoded[key]

    def get_many(self, kind: Any, indexes: list[int]) -> tuple[Any, ...]:
        found = {index: self.get(kind, index) for index in set(indexes)}
        return tuple(map(found.__getitem__, indexes))


def _item(kind: Any, data: bytes) -> Any:
    message = _message_class(kind).FromString(data)
    if kind == Stack:
        return tuple(_decoder(Frame)(frame, None) for frame in message.frames)
    return _decoder(kind)(message, None)


_cached_item = lru_cache(maxsize=1 << 13)(_item)


def message_name(kind: Any) -> str:
    """The name of the proto message that carries a model class."""
    name: str = "Stack" if kind == Stack else kind.__name__
    return _MESSAGE_NAMES.get(name, name)


def _message_class(kind: Any) -> Any:
    return getattr(stallwatch_pb2, message_name(kind))


def _bare(hint: Any) -> Any:
    """X for `X | None` and for `tuple[X, ...]`."""
    return typing.get_args(hint)[0] if hint != Stack and typing.get_origin(hint) else hint


def wire_name(name: str, hint: Any) -> str:
    return f"{name}_ref" if _bare(hint) in _SHARED else name


def _is_many(hint: Any) -> bool:
    return hint != Stack and typing.get_origin(hint) is tuple


def _compile(lines: list[str], names: dict[str, Any]) -> _Convert:
    """A loop over a class's fields would take three times as long. The source comes from our classes alone."""
    scope = {**globals(), **names}
    exec("\n    ".join(lines), scope)
    convert: _Convert = scope["convert"]
    return convert


@cache
def _encoder(kind: Any) -> _Convert:
    names: dict[str, Any] = {}
    lines = ["def convert(value, table):", "fields = {}"]
    for name, hint in typing.get_type_hints(kind).items():
        written = _writing(_bare(hint), names)
        if _is_many(hint) and written != "item":
            written = f"[{written} for item in item]"
        # proto3 leaves out what is zero or empty, except in an optional field.
        is_set = "is not None" if isinstance(hint, types.UnionType) else ""
        lines.append(f"if (item := value.{name}) {is_set}: fields[{wire_name(name, hint)!r}] = {written}")
    return _compile([*lines, "return fields"], names)


def _writing(bare: Any, names: dict[str, Any]) -> str:
    """An expression that turns `item` into its field."""
    if bare in (int, float, bool, bytes):
        return "item"
    if bare in _SHARED:
        return "table.add(item)"
    if bare is Members:
        return "_write_members(item)"
    if issubclass(bare, str):
        return "_write_text(item)"
    names[f"write_{bare.__name__}"] = _encoder(bare)
    return f"write_{bare.__name__}(item, table)"


def _write_members(members: Members) -> list[int]:
    return [number for run in members.runs for number in (run.start, len(run), run.step)]


def _write_text(text: str) -> str:
    # File names can hold lone surrogates, which are not UTF-8.
    return str(text) if text.isascii() else escape_surrogates(text)


@cache
def _decoder(kind: Any) -> _Convert:
    names: dict[str, Any] = {"kind": kind}
    values = {}
    for name, hint in typing.get_type_hints(kind).items():
        bare, field = _bare(hint), f"message.{wire_name(name, hint)}"
        read = "{}" if name == _LONG_TEXT else _reading(bare, names)
        if _is_many(hint):
            # A slice is the quick way through a repeated field.
            each = f"{field}[:]" if read == "{}" else f"[{read.format('item')} for item in {field}[:]]"
            values[name] = _READ_MANY[bare].format(field) if bare in _READ_MANY else f"tuple({each})"
        elif hint == Stack or isinstance(hint, types.UnionType):
            is_set = field if bare in _SHARED else f"message.HasField({name!r})"
            values[name] = f"{read.format(field)} if {is_set} else {() if hint == Stack else None}"
        else:
            values[name] = read.format(field)
    if issubclass(kind, tuple):
        body = [f"return tuple.__new__(kind, ({', '.join(values.values())},))"]
    elif hasattr(kind, "__slots__") and not hasattr(kind, "__post_init__"):
        # A frozen class is slow to fill, so fill one of the same layout that is not, and then freeze it.
        names["Thawed"] = type("Thawed", (), {"__slots__": kind.__slots__})
        fill = [f"value.{name} = {value}" for name, value in values.items()]
        body = ["value = Thawed()", *fill, "value.__class__ = kind", "return value"]
    else:
        body = [f"return kind({', '.join(values.values())})"]
    return _compile(["def convert(message, items):", *body], names)


def _reading(bare: Any, names: dict[str, Any]) -> str:
    """An expression, with {} for the field."""
    if bare in _SHARED:
        return f"items.get({'Stack' if bare == Stack else bare.__name__}, {{}})"
    if bare in _READ_PLAINLY:
        return _READ_PLAINLY[bare]
    if issubclass(bare, Enum):
        # An older peer leaves out a field that it does not have, and a newer one may use a word that we lack.
        names[bare.__name__], names[f"words_{bare.__name__}"] = bare, {word.value: word for word in bare}
        return f"words_{bare.__name__}.get({{}}, {bare.__name__}.UNKNOWN)"
    names[f"read_{bare.__name__}"] = _decoder(bare)
    return f"read_{bare.__name__}({{}}, items)"


def _read_number(number: float) -> float:
    if not math.isfinite(number):
        raise ValueError("a number is not finite")
    return number


def _read_numbers(numbers: list[float]) -> tuple[float, ...]:
    if not all(map(math.isfinite, numbers)):
        raise ValueError("a number is not finite")
    return tuple(numbers)


def _read_members(numbers: Any) -> Members:
    triples = zip(*[iter(numbers)] * 3, strict=True)
    runs = []
    for start, count, step in triples:
        last = start + (count - 1) * step
        if not (count > 0 and step and 0 <= start < MAX_WORLD_SIZE and 0 <= last < MAX_WORLD_SIZE):
            raise ValueError(f"a group has a rank outside 0 to {MAX_WORLD_SIZE - 1:,}")
        runs.append(range(start, start + count * step, step))
    members = Members(tuple(runs))
    if len(members) > MAX_WORLD_SIZE:
        raise ValueError(f"a group has more than {MAX_WORLD_SIZE:,} members")
    return members
