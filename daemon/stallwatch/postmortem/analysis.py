"""Diagnoses a folder: either an incident that stallwatch saved, or Flight Recorder dumps from any job."""

import gc
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from stallwatch.diagnosis import diagnose
from stallwatch.incidents import files
from stallwatch.incidents.record import IncidentRecord
from stallwatch.incidents.saved import CannotRead, FromNewerRelease, read_incident
from stallwatch.model.evidence import Evidence
from stallwatch.model.incident import Document, Incident
from stallwatch.recorder.decode import MAX_DUMP_BYTES
from stallwatch.recorder.folder import NoDumps, load_folder

# These describe the incident and not its verdict, so a new diagnosis takes them from the stored record.
_KEPT_FROM_STORED_RECORD = {
    "id",
    "job",
    "job_id",
    "namespace",
    "status",
    "began_at",
    "detected_at",
    "timeout_left_s",
    "dumps",
    "missing_dumps",
}


class CannotAnalyze(Exception):
    """A folder cannot be diagnosed. The message says why."""


@dataclass(frozen=True)
class Analysis:
    """The result of diagnosing a folder."""

    incident: Incident
    evidence: Evidence
    record: IncidentRecord
    skipped: Mapping[str, str]  # file name -> why it was not used

    @property
    def skipped_files(self) -> list[Document]:
        """`skipped`, in the form that the JSON outputs use."""
        return [{"file": file, "reason": why} for file, why in self.skipped.items()]


def analyze_folder(path: Path, progress: Callable[[int, int], None] = lambda done, total: None) -> Analysis:
    """Reads the folder and diagnoses it. Calls `progress` after each dump. Raises CannotAnalyze."""
    if path.name == files.DOCUMENT:
        path = path.parent
    if not path.is_dir():
        raise CannotAnalyze(f"{path} is not a folder" if path.exists() else f"{path} does not exist")
    skipped: dict[str, str] = {}
    stored = _stored_record(path, skipped)
    # The dumps become millions of small tuples with no cycles. The garbage collector would only scan them repeatedly.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        evidence = _saved_evidence(path / files.EVIDENCE, skipped)
        if evidence is None:
            loaded = load_folder(path / files.DUMPS if (path / files.DUMPS).is_dir() else path)
            evidence = loaded.evidence
            skipped = {**loaded.skipped, **skipped}
        verdict = diagnose(evidence)
    except NoDumps as error:
        damage = "".join(f"{name}: {why}\n" for name, why in skipped.items())
        raise CannotAnalyze(f"{damage}{error}\n{_what_to_give(path)}") from None
    except OSError as error:
        raise CannotAnalyze(f"cannot read {error.filename or path}: {error.strerror}") from None
    finally:
        if was_collecting:
            gc.enable()
    name = path.resolve().name
    incident = Incident(
        stored.id if stored else name,
        stored.job if stored else name,
        evidence.world_size,
        verdict,
        dumped=tuple(evidence.ranks),
        missing_dumps={rank: "no readable file" for rank in range(evidence.world_size) if rank not in evidence.ranks},
    )
    record = IncidentRecord.of(incident)
    if stored:
        kept = _KEPT_FROM_STORED_RECORD & stored.model_fields_set
        record = record.with_changes(**{field: getattr(stored, field) for field in kept})
    return Analysis(incident, evidence, record, skipped)


def _stored_record(folder: Path, skipped: dict[str, str]) -> IncidentRecord | None:
    """The folder's own record, if it has one. A damaged record is skipped, since the evidence is enough."""
    file = folder / files.DOCUMENT
    if not os.path.lexists(file):
        return None
    try:
        return read_incident(folder, file).record
    except FromNewerRelease as error:
        raise CannotAnalyze(str(error)) from None
    except CannotRead as error:
        skipped[file.name] = str(error)
        return None


def _saved_evidence(file: Path, skipped: dict[str, str]) -> Evidence | None:
    """The evidence that the live diagnosis used. It is preferred to the dumps, which lack stacks and exits."""
    if not file.is_file():
        return None
    from stallwatch.wire import codec, saved

    try:
        if file.stat().st_size > MAX_DUMP_BYTES:
            raise codec.BadMessage(f"it is larger than {MAX_DUMP_BYTES >> 20} MB")
        return saved.unpack(file.read_bytes())
    except codec.BadMessage as error:
        skipped[file.name] = str(error)
        return None


def _what_to_give(path: Path) -> str:
    incidents = path if path.name == files.INCIDENTS else path / files.INCIDENTS
    if incidents.is_dir():
        return f"Give the folder of one incident, such as {incidents}/ID."
    return "A dump is PyTorch's log of one rank's recent collectives, in a file such as trace_0 for rank 0."
