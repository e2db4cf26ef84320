"""The tools. Their names, arguments and docstrings are what an agent sees."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from stallwatch.incidents.record import IncidentRecord
from stallwatch.incidents.saved import FoundIncident, UnreadableIncident
from stallwatch.mcp import code
from stallwatch.mcp.cases import Cases
from stallwatch.mcp.comparison import compare
from stallwatch.mcp.folders import Folders, Refused
from stallwatch.mcp.jobs import live_jobs
from stallwatch.mcp.ranks import gpu_rows, stack_rows
from stallwatch.mcp.replies import paged
from stallwatch.model.incident import Document
from stallwatch.model.ranks import rank_ranges
from stallwatch.postmortem.analysis import Analysis
from stallwatch.settings.schema import Settings

PAGE, MAX_PAGE = 50, 500
MAX_ARGUMENT = 4096
_INCIDENT = "An incident's id, a unique part of one, 'last', or the path of an incident's folder or a folder of dumps."
_LISTED_FIELDS = {"job", "status", "cause", "reason", "proven", "summary", "detected_at"}
_VERDICT_FIELDS = set(IncidentRecord.model_fields) - {"progress_markers"}
_VERDICT_LISTS = ("culprits", "sides", "waits", "quotes", "notes", "missing_dumps", "revisions", "actions")

Incident = Annotated[str, Field(min_length=1, max_length=MAX_ARGUMENT, description=_INCIDENT)]
Place = Annotated[
    str, Field(min_length=1, max_length=MAX_ARGUMENT, description="Absolute, or relative to the first readable folder.")
]
Name = Annotated[str | None, Field(max_length=MAX_ARGUMENT)]
Rank = Annotated[int | None, Field(ge=0, lt=1 << 31, description="A global rank.")]
Offset = Annotated[int, Field(ge=0, description="The previous reply's next_offset.")]
Limit = Annotated[int, Field(ge=1, le=MAX_PAGE, description="The most items of each list.")]


class Tools:
    def __init__(self, folders: Folders, settings: Settings) -> None:
        self._folders, self._settings, self._cases = folders, settings, Cases(folders)

    def list_jobs(self, job: Name = None, offset: Offset = 0, limit: Limit = PAGE) -> str:
        """List the jobs that are running now, with their open incidents. Give a job's name or id to get its ranks."""
        return paged({}, live_jobs(self._settings, job), offset, limit)

    def list_incidents(self, job: Name = None, offset: Offset = 0, limit: Limit = PAGE) -> str:
        """List saved incidents, newest first, of every job or of the one with this name or id. Start here."""
        rows = [
            _listed(found)
            for found in reversed(self._cases.incidents())
            if not job or isinstance(found, UnreadableIncident) or job in (found.record.job, found.record.job_id)
        ]
        return paged({"folders": list(map(str, self._folders.roots))}, {"incidents": rows}, offset, limit)

    def get_verdict(self, incident: Incident = "last", offset: Offset = 0, limit: Limit = PAGE) -> str:
        """Get the cause, the culprits with file and line, what each side did, and advice.

        `quotes` holds the lines that bear on it, such as the condition that only some ranks passed. With `undecided`,
        the culprits are only candidates. Unless `proven`, the job may have been merely slow. `revisions` holds earlier
        verdicts that this one replaced, and `actions` what stallwatch did to the job, such as an abort.
        """
        folder = self._cases.locate(incident)
        return _verdict(self._cases.verdict(folder), folder, {}, offset, limit)

    def compare_ranks(
        self,
        incident: Incident = "last",
        group: Name = None,
        collective: Annotated[int | None, Field(ge=1, lt=1 << 63, description="Its number within the group.")] = None,
        around: Annotated[int, Field(ge=0, le=20, description="Collectives on each side.")] = 2,
        offset: Offset = 0,
        limit: Limit = PAGE,
    ) -> str:
        """Compare what the ranks of a process group issued around one collective, and from which line.

        The defaults are the group and the collective at fault; `groups` names the others. Ranks that did the same
        share a row. The state `unknown` is a gap in the evidence, and no sign of guilt.
        """
        case = self._cases.open(incident)
        head, lists = compare(case, group, collective, around)
        return paged(head | _gaps(case.analysis), lists, offset, limit)

    def get_stacks(
        self, incident: Incident = "last", rank: Rank = None, offset: Offset = 0, limit: Limit = PAGE
    ) -> str:
        """Get each rank's state, Python stack (innermost frame first) and exception. Culprits come first.

        Give a rank to get its other threads and more library frames. On a GPU a rank may wait far past the faulty
        call: compare_ranks says where that was issued.
        """
        case = self._cases.open(incident)
        return paged(_gaps(case.analysis), {"stacks": stack_rows(case, rank)}, offset, limit)

    def get_source(
        self,
        file: Place,
        line: Annotated[int, Field(ge=1, lt=1 << 31)],
        incident: Annotated[Name, Field(description=_INCIDENT)] = None,
        around: Annotated[int, Field(ge=0, le=200, description="Lines on each side.")] = 10,
        offset: Offset = 0,
        limit: Limit = MAX_PAGE,
    ) -> str:
        """Get the lines around a line of a Python file.

        With an incident, they come from the copy that it saved, if it has one (`origin` is `incident`). Otherwise they
        come from the readable folders (`disk`), where the file may differ from what the job ran.
        """
        sources = self._cases.open(incident).analysis.evidence.sources if incident else {}
        if name := code.saved_name(sources, file):
            head, content = {"file": name, "origin": "incident"}, sources[name]
        else:
            try:
                path, content = code.read_python(self._folders, file)
            except Refused as error:
                raise Refused(f"the incident has no copy of that file, and {error}" if incident else error) from None
            head = {"file": str(path), "origin": "disk"}
        return paged(head, {"lines": code.lines_around(content, line, around)}, offset, limit)

    def get_gpu_history(
        self, incident: Incident = "last", rank: Rank = None, offset: Offset = 0, limit: Limit = PAGE
    ) -> str:
        """Get the faults, slowdowns and range of readings of each rank's GPU before the incident.

        Give a rank to get its readings, newest first. A waiting NCCL kernel reads as full utilisation.
        """
        case = self._cases.open(incident)
        lists = gpu_rows(case, rank)
        head = (
            {} if lists["gpus"] else {"note": "No GPU readings were saved. That does not show the GPUs were healthy."}
        )
        return paged(head | _gaps(case.analysis), lists, offset, limit)

    def analyze_dumps(self, path: Place, offset: Offset = 0, limit: Limit = PAGE) -> str:
        """Diagnose a folder of PyTorch Flight Recorder dumps from any job. The reply is that of get_verdict.

        `cause` is null for healthy dumps. The other tools take the same path as their `incident`.
        """
        folder = self._cases.folder(path)
        analysis = self._cases.analyze(folder)
        return _verdict(analysis.record, folder, {"skipped_files": analysis.skipped_files}, offset, limit)

    def lint(self, path: Place, offset: Offset = 0, limit: Limit = PAGE) -> str:
        """Search a Python file or a folder for collectives that only some ranks will reach, without running it.

        A finding has the guarding line, the calls from there to the collective, and the usual fix. Run it again after
        an edit.
        """
        report = asdict(code.lint_report(self._folders, path))
        lists = {name: report.pop(name) for name in ("findings", "unreadable")}
        return paged(report, lists, offset, limit)


def _listed(found: FoundIncident) -> Document:
    if isinstance(found, UnreadableIncident):
        return {"id": found.id, "problem": found.problem}
    record = found.record
    role = "candidate_ranks" if record.undecided else "culprit_ranks"
    return {"id": found.id, **record.model_dump(include=_LISTED_FIELDS), role: rank_ranges(record.culprit_ranks)}


def _verdict(record: IncidentRecord, folder: Path, more: dict[str, Sequence[Any]], offset: int, limit: int) -> str:
    # Unlike to_json, this gives every field, so a reply has the same keys whichever release stored the record.
    head = record.model_dump(include=_VERDICT_FIELDS)
    lists = {name: head.pop(name) for name in _VERDICT_LISTS}
    return paged({**head, "folder": str(folder)}, lists | more, offset, limit)


def _gaps(analysis: Analysis) -> Document:
    gaps = {
        "no_evidence_from": rank_ranges(analysis.incident.missing_dumps),
        "skipped_files": analysis.skipped_files,
    }
    return {name: gap for name, gap in gaps.items() if gap}
