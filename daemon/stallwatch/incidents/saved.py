"""Reads the record of one stored incident. It never writes.

A disk or an editor may have damaged a record. Such an incident is listed with its problem, and is not left out.
"""

import json
import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from stallwatch.incidents import files
from stallwatch.incidents.record import BadRecord, IncidentRecord, NewerRecord
from stallwatch.model.incident import Document

MAX_RECORD_BYTES = 32 << 20


class CannotRead(Exception):
    """A file or a folder cannot be used. The message names it and gives the cause."""


class FromNewerRelease(CannotRead):
    """A record has a format that this release does not know."""


@dataclass(frozen=True)
class SavedIncident:
    """An incident whose record was read and checked."""

    id: str
    folder: Path
    record: IncidentRecord
    written: Document  # the JSON exactly as it was stored, for `--json`


@dataclass(frozen=True)
class UnreadableIncident:
    """An incident whose record could not be read, and why."""

    id: str
    folder: Path
    problem: str


class _HasId(Protocol):
    @property
    def id(self) -> str: ...


_Listed = TypeVar("_Listed", bound=_HasId)


def record_file(folder: Path) -> Path | None:
    """The file that holds an incident's record: `incident.json`, or `pending.json` until the dumps have arrived."""
    return next((folder / name for name in (files.DOCUMENT, files.PENDING) if os.path.lexists(folder / name)), None)


def parse_record(written: object, origin: object) -> IncidentRecord:
    """Checks decoded JSON. Raises CannotRead, with a message that starts with `origin`."""
    try:
        return IncidentRecord.from_json(written)
    except NewerRecord as error:
        raise FromNewerRelease(f"{origin} {error}") from None
    except BadRecord as error:
        raise CannotRead(f"{origin} {error}") from None


def read_incident(folder: Path, file: Path) -> SavedIncident:
    """Reads the record in `file`, which belongs to the incident in `folder`. Raises CannotRead."""
    try:
        info = file.stat()
        if not stat.S_ISREG(info.st_mode):
            raise CannotRead(f"{file} is not a regular file")
        if info.st_size > MAX_RECORD_BYTES:
            raise CannotRead(f"{file} is larger than {MAX_RECORD_BYTES >> 20} MB")
        written = json.loads(file.read_bytes())
    except OSError as error:
        raise CannotRead(f"cannot read {file}: {error.strerror}") from None
    except RecursionError:
        raise CannotRead(f"{file} is damaged: it is nested too deeply") from None
    except ValueError as error:
        raise CannotRead(f"{file} is damaged: it is not JSON ({str(error)[:200]})") from None
    return SavedIncident(folder.name, folder, parse_record(written, file), written)


def matching(incidents: Sequence[_Listed], wanted: str) -> Sequence[_Listed]:
    """The incidents that `wanted` selects. It is an id, a part of an id, or 'last' for the end of the list."""
    part = wanted.lower()
    return incidents[-1:] if wanted == "last" else [each for each in incidents if part in each.id.lower()]
