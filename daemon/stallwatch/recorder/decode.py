"""Decodes a dump's bytes into the dictionary that PyTorch wrote.

Run it only in the worker process: a crafted pickle can use up all memory or CPU time.
"""

import io
import json
import pickle
from typing import Any, NoReturn

MAX_DUMP_BYTES = 256 << 20
_PICKLE_START = b"\x80"


class BadDump(Exception):
    """A dump that cannot be read. The message says why, and is shown after the file's name."""


class _PlainUnpickler(pickle.Unpickler):
    """Loads only plain data. It refuses every class and function, so a pickle cannot run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise BadDump(
            f"the pickle would load the Python object {module[:80]}.{name[:80]}, and a real dump has only data"
        )


def decode(data: bytes) -> dict[str, Any]:
    if not data:
        raise BadDump("the file is empty")
    if len(data) > MAX_DUMP_BYTES:
        raise BadDump(f"it is larger than {MAX_DUMP_BYTES >> 20} MB")
    dump = _unpickle(data) if data.startswith(_PICKLE_START) else _parse_json(data)
    if not isinstance(dump, dict) or "version" not in dump or not {"entries", "pg_config", "pg_status"} & dump.keys():
        raise BadDump("it is not a Flight Recorder dump")
    return dump


def _unpickle(data: bytes) -> object:
    try:
        # Without a buffer to peek into, the unpickler makes a call for each opcode.
        return _PlainUnpickler(io.BufferedReader(io.BytesIO(data), 1 << 17)).load()
    except (BadDump, MemoryError):
        raise
    except Exception as error:
        raise BadDump(f"the pickle is truncated or damaged ({str(error)[:100]})") from None


def _parse_json(data: bytes) -> object:
    if b"{" not in data[:256]:
        raise BadDump("it is neither a pickle nor JSON")
    try:
        return json.loads(data)  # detects a BOM and UTF-16
    except RecursionError:
        raise BadDump("the JSON is nested too deeply") from None
    except ValueError as error:
        raise BadDump(f"the JSON is truncated or damaged ({str(error)[:100]})") from None
