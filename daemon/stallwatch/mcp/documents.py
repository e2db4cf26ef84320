"""Finds saved incidents and checks their documents, which a disk or an editor may have damaged."""

import json
import os
import stat
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from stallwatch.incidents import files as store
from stallwatch.mcp.folders import Refused
from stallwatch.model.incident import FORMAT, Document, parse_timestamp

MAX_DOCUMENT_BYTES = 32 << 20


def _time(text: str) -> str:
    if parse_timestamp(text).tzinfo is None:
        raise ValueError("a time needs its zone, as in 2026-12-25T05:12:32.100Z")
    return text


_Time = Annotated[str, AfterValidator(_time)]
_Number = Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Place(_Strict):
    file: str | None = None
    line: _Number | None = None
    function: str | None = None


class _Culprit(_Place):
    rank: _Number
    host: str | None = None
    pod: str | None = None
    approximate: bool = False
    library: _Place | None = None


class _Side(_Place):
    ranks: str
    action: str
    arguments: str = ""


class _Wait(_Strict):
    ranks: str
    peers: str
    what: str


class _Exception(_Strict):
    type: str
    message: str
    frames: list[_Place] = []


class _Quote(_Strict):
    claim: str
    text: str
    file: str
    line: _Number
    function: str | None = None


class _MissingDump(_Strict):
    rank: _Number
    reason: str


class _Document(_Strict):
    id: str
    job: str
    job_id: str | None = None
    namespace: str | None = None
    workload: str | None = None
    world_size: _Number
    status: str
    cause: str | None
    reason: str | None
    proven: bool
    summary: str
    culprits: list[_Culprit]
    undecided: bool = False
    group: str | None = None
    collective: _Number | None = None
    sides: list[_Side] = []
    waits: list[_Wait] = []
    exception: _Exception | None = None
    quotes: list[_Quote] = []
    notes: list[str] = []
    advice: str = ""
    began_at: _Time | None = None
    detected_at: _Time | None = None
    resolved_at: _Time | None = None
    moved_on_at: _Time | None = None
    ended_at: _Time | None = None
    timeout_left_s: float | None = None
    dumps: _Number = 0
    dumps_on_nodes: bool = False
    missing_dumps: list[_MissingDump] = []


@dataclass(frozen=True)
class Saved:
    """One incident, with either its document or its problem."""

    id: str
    folder: Path
    written: Document = field(default_factory=dict)
    document: Document = field(default_factory=dict)  # the known fields only, each present and of the right type
    problem: str = ""

    @property
    def order(self) -> tuple[str, ...]:
        """Ids tell the time to a second. A damaged incident keeps its place, so `last` never means an older one."""
        return self.id.partition("-")[0], self.document.get("detected_at") or "~", self.id


def checked(written: object, origin: object) -> Document:
    if not isinstance(written, dict):
        raise Refused(f"{origin} is damaged: it is not a JSON object")
    if isinstance(version := written.get("format"), int) and version > FORMAT:
        raise Refused(f"{origin} has format {version}, from a newer stallwatch; this one reads {FORMAT}")
    try:
        return _Document.model_validate(written).model_dump()
    except ValidationError as error:
        first = error.errors()[0]
        why = "should be an object" if first["type"] == "model_type" else first["msg"][:200]
        raise Refused(f"{origin} is damaged: {'.'.join(map(str, first['loc']))}: {why}") from None


def document_file(folder: Path) -> Path | None:
    """While the dumps are coming in, the verdict is in the journal."""
    return next((folder / name for name in (store.DOCUMENT, store.PENDING) if os.path.lexists(folder / name)), None)


def read_incident(folder: Path, file: Path) -> Saved:
    try:
        state = file.stat()
        if not stat.S_ISREG(state.st_mode) or state.st_size > MAX_DOCUMENT_BYTES:
            raise Refused(f"{file} is not a regular file of at most {MAX_DOCUMENT_BYTES >> 20} MB")
        written = json.loads(file.read_bytes())
    except OSError as error:
        raise Refused(f"cannot read {file}: {error.strerror}") from None
    except RecursionError:
        raise Refused(f"{file} is damaged: it is nested too deeply") from None
    except ValueError as error:
        raise Refused(f"{file} is damaged: it is not JSON ({str(error)[:200]})") from None
    return Saved(folder.name, folder, written, checked(written, file))


def saved_incidents(state_folders: Iterable[Path], resolve: Callable[[Path], Path] = Path) -> list[Saved]:
    """Oldest first. `resolve` sees each path before it is read, and may refuse it."""
    found: dict[str, Saved] = {}
    for state in state_folders:
        for folder in _incident_folders(state, resolve):
            try:
                if folder.name not in found and (file := document_file(resolve(folder))):
                    found[folder.name] = read_incident(folder, resolve(file))
            except Refused as error:
                found[folder.name] = Saved(folder.name, folder, problem=str(error))
    return sorted(found.values(), key=lambda saved: saved.order)


def _incident_folders(state: Path, resolve: Callable[[Path], Path]) -> list[Path]:
    try:
        return [path for path in resolve(state / store.INCIDENTS).iterdir() if store.ID.fullmatch(path.name)]
    except (FileNotFoundError, NotADirectoryError, Refused):
        return []
    except OSError as error:
        raise Refused(f"cannot read {state / store.INCIDENTS}: {error.strerror}") from None


def matching(known: Sequence[Saved], wanted: str) -> Sequence[Saved]:
    """`wanted` is an id, a part of one, or 'last'."""
    return known[-1:] if wanted == "last" else [saved for saved in known if wanted.lower() in saved.id.lower()]
