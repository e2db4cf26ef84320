"""Keeps the row of each incident that is deleted to make room, so that sums do not shrink.

There is one file of JSON lines for each day on which such incidents happened.
"""

import contextlib
import json
import shutil
from functools import cache
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter

from stallwatch.incidents import files
from stallwatch.incidents.rows import Row, row_of
from stallwatch.incidents.saved import CannotRead, read_incident, record_file

MAX_BYTES = 128 << 20  # of all days together, which is about 150,000 incidents
MAX_SUMMARY = 300


def remove_keeping_row(store: files.Store, folder: Path) -> None:
    """Deletes a folder of the state folder. Raises OSError, and then leaves its record for the next try."""
    if folder.parent.name == files.INCIDENTS and not folder.is_symlink() and (file := record_file(folder)):
        with contextlib.suppress(CannotRead):
            row = row_of(read_incident(folder, file).record, folder.name)
            # The evidence goes first, since a full disk has no room for the row until then.
            shutil.rmtree(folder / files.DUMPS, ignore_errors=True)
            for name in (files.REPORT, files.EVIDENCE):
                (folder / name).unlink(missing_ok=True)
            line = json.dumps(row._replace(summary=row.summary[:MAX_SUMMARY], is_pruned=True)._asdict())
            store.append(store.root / files.PRUNED / f"{folder.name[:8]}.jsonl", line.encode() + b"\n")
    shutil.rmtree(folder)


def drop_oldest_days(store: files.Store) -> None:
    total = 0
    with contextlib.suppress(OSError):
        for file in sorted((store.root / files.PRUNED).glob("*.jsonl"), reverse=True):
            if total > MAX_BYTES:
                file.unlink()
            else:
                total += file.stat().st_size


def read_day(file: Path) -> tuple[list[Row], int]:
    """The rows in one file, and how many of its lines are damaged. Raises OSError."""
    with file.open("rb") as opened:
        lines = [line for line in opened.read(MAX_BYTES).splitlines() if line.strip()]
    rows = []
    for line in lines:
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            known = {name: value for name, value in json.loads(line).items() if name in Row._fields}
            rows.append(_row_type().validate_python(known)._replace(is_pruned=True))
    return rows, len(lines) - len(rows)


@cache
def _row_type() -> TypeAdapter[Row]:
    return TypeAdapter(Row, config=ConfigDict(allow_inf_nan=False))
