"""Reads a JSON Schema from a dict, a file or a pydantic model."""

import json
import os
from collections.abc import Mapping
from typing import Any

from stallwatch.model.checks import MAX_SCHEMA_BYTES

_MAX_FILE_BYTES = 20 * MAX_SCHEMA_BYTES  # room for indentation


def schema_text(source: Any) -> str:
    """Returns the schema as compact JSON. The agent checks later whether it is a valid schema."""
    if isinstance(source, str | os.PathLike):
        schema = _read(os.fspath(source))
    elif hasattr(source, "model_json_schema"):
        schema = source.model_json_schema()
    else:
        schema = source
    if not isinstance(schema, Mapping):
        raise TypeError(f"a schema is a dict, a file with a JSON object or a pydantic model, not {schema!r:.60}")
    try:
        text = json.dumps(dict(schema), separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from None
    if len(text) > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema has {len(text):,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}")
    return text


def _read(path: str) -> Any:
    with open(path, "rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"the schema file {path} is larger than {_MAX_FILE_BYTES:,} bytes")
    try:
        return json.loads(content)  # given bytes, it accepts a byte order mark
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the schema file {path} is not JSON: {error}") from None
