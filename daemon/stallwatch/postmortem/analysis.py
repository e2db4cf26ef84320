"""Diagnoses what a job left behind: its logs, its Flight Recorder dumps, or an incident that stallwatch saved."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from stallwatch.diagnosis import diagnose
from stallwatch.incidents import files
from stallwatch.incidents.record import IncidentRecord
from stallwatch.incidents.saved import CannotRead, FromNewerRelease, read_incident
from stallwatch.model.evidence import Evidence
from stallwatch.model.incident import Document, Incident
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Confidence
from stallwatch.postmortem.inputs import STANDARD_INPUT, InputReader, TooLarge
from stallwatch.postmortem.logs.evidence import are_of_another_attempt, evidence_of, logged_job
from stallwatch.postmortem.sources import Sources, record_in
from stallwatch.recorder.decode import MAX_DUMP_BYTES
from stallwatch.recorder.folder import DumpLoader, LoadedDumps, list_skipped
from stallwatch.recorder.reader import DumpReaders

Progress = Callable[[int, int], None]  # is given the number of files and of bytes that have been read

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
    """The input cannot be diagnosed. The message says why."""


@dataclass(frozen=True)
class Analysis:
    """The result of diagnosing saved files."""

    incident: Incident
    diagnosed: Evidence  # where it is from dumps, its entries lack their times
    record: IncidentRecord
    skipped: Mapping[str, str]  # file name -> why it was not used
    dumps: LoadedDumps | None = None  # those in `diagnosed`

    @cached_property
    def evidence(self) -> Evidence:
        """The whole evidence, which a report needs."""
        with _no_garbage_collection():
            return self.dumps.with_times(self.diagnosed) if self.dumps else self.diagnosed

    @property
    def skipped_files(self) -> list[Document]:
        """`skipped`, in the form that the JSON outputs use."""
        return [{"file": file, "reason": why} for file, why in self.skipped.items()]

    @property
    def confidence(self) -> Confidence | None:
        """How sure the blame is. None if no fault was found."""
        verdict = self.incident.verdict
        if verdict is None:
            return None
        if verdict.undecided or not (verdict.culprits or verdict.nodes):
            return Confidence.UNKNOWN
        return Confidence.PROVEN if verdict.proven else Confidence.LIKELY

    @property
    def blame(self) -> Document:
        """What the JSON outputs add to the record."""
        nodes = self.incident.verdict.nodes if self.incident.verdict else ()
        return {"confidence": self.confidence and self.confidence.value, "culprit_nodes": list(nodes)}


@dataclass
class _Found:
    """The evidence, and what is known of how it was read."""

    evidence: Evidence | None = None
    stored: IncidentRecord | None = None
    dumped: tuple[int, ...] = ()
    skipped: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    are_ranks_guessed: bool = False
    dumps: LoadedDumps | None = None


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Dumps become millions of small tuples with no cycles, which the collector would only scan repeatedly."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def analyze_folder(path: Path) -> Analysis:
    """Diagnoses one path. Raises CannotAnalyze."""
    return analyze_paths([path])


def analyze_paths(
    paths: Sequence[Path], progress: Progress = lambda files, size: None, readers: DumpReaders | None = None
) -> Analysis:
    """Gives one verdict on all that the paths hold. Raises CannotAnalyze."""
    paths = [path.parent if path.name == files.DOCUMENT else path for path in paths]
    try:
        with _no_garbage_collection():
            found = _read(paths, progress, readers)
            assert found.evidence is not None
            evidence, stored = found.evidence, found.stored
            verdict = _with_notes(diagnose(evidence), found)
    except TooLarge as error:
        raise CannotAnalyze(str(error)) from None
    except OSError as error:
        raise CannotAnalyze(f"cannot read {error.filename or paths[0]}: {error.strerror}") from None
    name = "stdin" if paths[0] == STANDARD_INPUT else paths[0].resolve().name
    without_dump = set(range(evidence.world_size)).difference(found.dumped) if evidence.has_dumps else ()
    incident = Incident(
        stored.id if stored else name,
        stored.job if stored else name,
        evidence.world_size,
        verdict,
        dumped=found.dumped,
        missing_dumps=dict.fromkeys(sorted(without_dump), "no readable file"),
    )
    record = IncidentRecord.of(incident)
    if stored:
        kept = _KEPT_FROM_STORED_RECORD & stored.model_fields_set
        if stored.fingerprint == record.fingerprint:  # its action also rests on the job's earlier attempts
            kept |= {"action", "action_reason", "faulty_nodes"} & stored.model_fields_set
        record = record.with_changes(**{field: getattr(stored, field) for field in kept})
    return Analysis(incident, evidence, record, found.skipped, found.dumps)


def _with_notes(verdict: Verdict | None, found: _Found) -> Verdict | None:
    if verdict is None:
        return None
    return replace(
        verdict, notes=(*verdict.notes, *found.notes), undecided=verdict.undecided or found.are_ranks_guessed
    )


def _read(paths: list[Path], progress: Progress, readers: DumpReaders | None) -> _Found:
    found, given = _Found(), paths
    if missing := [path for path in paths if path != STANDARD_INPUT and not path.exists()]:
        raise CannotAnalyze(f"{missing[0]} does not exist")
    if len(paths) == 1 and paths[0] != STANDARD_INPUT and paths[0].is_dir():
        folder = paths[0]
        found.stored = _stored_record(folder, found.skipped)
        if (file := folder / files.EVIDENCE).is_file():
            with file.open("rb") as stream:
                _unpack_evidence(file.name, stream.read(MAX_DUMP_BYTES + 1), found)
        if found.evidence:
            return found
        if os.path.lexists(folder / files.DOCUMENT) and (folder / files.DUMPS).is_dir():
            paths = [folder / files.DUMPS]
    with DumpLoader(readers) as loader:
        sources = Sources(loader)
        reader = InputReader(sources.use, sources.skip, progress)
        for path in paths:
            is_only_folder = len(paths) == 1 and path.is_dir()
            reader.read(path, "stdin" if path == STANDARD_INPUT else "" if is_only_folder else str(path))
        dumps = loader.finish()
    _read_incident(sources, found)
    if found.evidence:
        logs = {event.line.file for event in sources.logs.events}
        found.skipped |= dict.fromkeys(sorted(logs), "the incident's own evidence was used instead")
        return found
    found.skipped = {**dumps.skipped, **sources.skipped, **found.skipped}
    _combine(dumps, sources, found)
    if found.evidence is None:
        where = ", ".join("standard input" if path == STANDARD_INPUT else str(path) for path in given[:5])
        raise CannotAnalyze(
            f"no Flight Recorder dump in {where}, and no log of a failure{list_skipped(found.skipped)}\n"
            "Give the job's log, or its dumps: PyTorch's files of each rank's recent collectives, such as trace_0."
        )
    return found


def _combine(dumps: LoadedDumps, sources: Sources, found: _Found) -> None:
    job = logged_job(sources.logs)
    of_dumps = dumps.untimed if dumps.untimed.ranks else None
    if of_dumps and job.has_failed and (dumps.are_ranks_guessed or are_of_another_attempt(of_dumps, job)):
        why = "its rank is not certain" if dumps.are_ranks_guessed else "it is from another attempt than the log's"
        found.skipped |= dict.fromkeys(dumps.names, why)
        of_dumps = None
    if of_dumps:
        found.dumped, found.notes, found.are_ranks_guessed = tuple(of_dumps.ranks), dumps.notes, dumps.are_ranks_guessed
        found.dumps = dumps
    if job.has_failed or (sources.has_text and not of_dumps and not dumps.skipped):
        found.evidence = evidence_of(job, of_dumps)
        found.notes += job.notes
    else:
        found.evidence = of_dumps
        found.skipped |= dict.fromkeys(sources.logs.files, "it is neither a dump nor a log that shows a failure")


def _read_incident(sources: Sources, found: _Found) -> None:
    """Takes an incident from an archive or a subfolder."""
    if len(sources.incident_files) > 1:
        first = next(iter(sources.incident_files))
        raise CannotAnalyze(f"there are several incidents. Give the folder of one incident, such as {first}.")
    for folder, contents in sources.incident_files.items():
        for name, data in contents.items():
            if (path := str(Path(folder, name))) in found.skipped:
                continue
            if name == files.EVIDENCE:
                _unpack_evidence(path, data, found)
                continue
            try:
                found.stored = record_in(path, data)
            except FromNewerRelease as error:
                raise CannotAnalyze(str(error)) from None
            except CannotRead as error:
                found.skipped[path] = str(error)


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


def _unpack_evidence(name: str, data: bytes, found: _Found) -> None:
    """The evidence that the live diagnosis used. It is preferred to the dumps, which lack stacks and exits."""
    from stallwatch.wire import codec, saved

    try:
        if len(data) > MAX_DUMP_BYTES:
            raise codec.BadMessage(f"it is larger than {MAX_DUMP_BYTES >> 20} MB")
        found.evidence = saved.unpack(data)
        found.dumped = tuple(found.evidence.ranks)
    except codec.BadMessage as error:
        found.skipped[name] = str(error)
