"""Turns what a model returns into JSON."""

import dataclasses
import json
import math
from collections.abc import Mapping, Set
from datetime import date, time
from decimal import Decimal
from enum import Enum
from typing import Any

MAX_DEPTH = 64


def json_safe(value: Any) -> Any:
    """Returns a copy that `json.dumps` writes as valid JSON.

    Tensors and arrays become lists. NaN and infinities become None.
    """
    return _plain(value, keep_non_finite=False, depth=0)


def as_text(output: Any) -> str:
    """The text to validate.

    Text is unchanged. Anything else becomes JSON that keeps its NaNs, for the agent to find.
    """
    if isinstance(output, str):
        return output
    if isinstance(output, bytes | bytearray):
        return output.decode()
    return json.dumps(_plain(output, keep_non_finite=True, depth=0), ensure_ascii=False)


def _plain(value: Any, keep_non_finite: bool, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"the value contains itself, or is nested more than {MAX_DEPTH} deep")
    if isinstance(value, float):
        return float(value) if keep_non_finite or math.isfinite(value) else None
    if isinstance(value, Enum):
        return _plain(value.value, keep_non_finite, depth + 1)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {_key(key): _plain(item, keep_non_finite, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | Set | range):
        return [_plain(item, keep_non_finite, depth + 1) for item in value]
    return _plain(_unwrapped(value), keep_non_finite, depth + 1)


def _key(key: Any) -> str:
    plain = _plain(key, keep_non_finite=True, depth=0)
    return plain if isinstance(plain, str) else json.dumps(plain)


def _unwrapped(value: Any) -> Any:
    if hasattr(value, "tolist"):  # tensors, arrays and their scalars
        listed = value.tolist()
        return float(listed) if type(listed) is type(value) else listed  # numpy's longdouble returns itself
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    raise TypeError(f"a value of type {type(value).__name__} has no JSON form")
