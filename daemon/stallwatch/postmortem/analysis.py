"""The diagnosis over a folder: an incident's, or anybody's dumps."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from stallwatch.diagnosis import diagnose
from stallwatch.incidents import files as store
from stallwatch.model.evidence import Evidence
from stallwatch.model.incident import FORMAT, Document, Incident
from stallwatch.recorder.decode import MAX_DUMP_BYTES
from stallwatch.recorder.folder import NoDumps, load_folder

_KEPT_FROM_INCIDENT = (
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
)


class CannotAnalyze(Exception):
    pass


@dataclass(frozen=True)
class Analysis:
    incident: Incident
    evidence: Evidence
    document: Document
    skipped: Mapping[str, str] = field(default_factory=dict)  # file name -> why


def analyze_folder(path: Path, progress: Callable[[int, int], None] = lambda done, total: None) -> Analysis:
    if path.name == store.DOCUMENT:
        path = path.parent
    if not path.is_dir():
        raise CannotAnalyze(f"{path} is not a folder" if path.exists() else f"{path} does not exist")
    stored = store.read_document(path / store.DOCUMENT) or {}
    if isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
        raise CannotAnalyze(f"{path} has format {stored['format']}, from a newer stallwatch; this one reads {FORMAT}")
    skipped: dict[str, str] = {}
    # Millions of small tuples and no cycles: the collector would only rescan them.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        evidence = _saved_evidence(path / store.EVIDENCE, skipped)
        if evidence is None:
            loaded = load_folder(path / store.DUMPS if (path / store.DUMPS).is_dir() else path, progress)
            evidence = loaded.evidence
            skipped.update(loaded.skipped)
        verdict = diagnose(evidence)
    except NoDumps as error:
        hint = (
            "; name one incident's folder" if (path / store.INCIDENTS).is_dir() or path.name == store.INCIDENTS else ""
        )
        damage = "".join(f"{name}: {why}\n" for name, why in skipped.items())
        raise CannotAnalyze(f"{damage}{error}{hint}") from None
    except OSError as error:
        raise CannotAnalyze(f"cannot read {error.filename or path}: {error.strerror}") from None
    finally:
        if was_collecting:
            gc.enable()
    name = path.resolve().name
    missing = {rank: "no readable file" for rank in range(evidence.world_size) if rank not in evidence.ranks}
    incident = Incident(
        str(stored.get("id", name)),
        str(stored.get("job", name)),
        evidence.world_size,
        verdict,
        dumped=tuple(evidence.ranks),
        missing_dumps=missing,
    )
    document = incident.document() | {key: stored[key] for key in _KEPT_FROM_INCIDENT if key in stored}
    document["skipped_files"] = [{"file": file, "reason": why} for file, why in skipped.items()]
    return Analysis(incident, evidence, document, skipped)


def _saved_evidence(file: Path, skipped: dict[str, str]) -> Evidence | None:
    """What the live diagnosis saw, with the stacks and exits that dumps lack."""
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
