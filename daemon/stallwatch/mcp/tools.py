"""The MCP tools. A coding agent reads their names, parameters and docstrings, so those are written for it."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from stallwatch.incidents.filters import Filter
from stallwatch.incidents.record import IncidentRecord
from stallwatch.incidents.state import state_of
from stallwatch.incidents.sums import parse_by
from stallwatch.mcp import code
from stallwatch.mcp.cases import Cases
from stallwatch.mcp.comparison import compare
from stallwatch.mcp.folders import Folders, Refused
from stallwatch.mcp.history import History
from stallwatch.mcp.jobs import live_jobs
from stallwatch.mcp.ranks import gpu_rows, stack_rows
from stallwatch.mcp.replies import paged
from stallwatch.model.incident import Document
from stallwatch.model.ranks import rank_ranges
from stallwatch.postmortem.analysis import Analysis
from stallwatch.settings.schema import Settings

PAGE, MAX_PAGE = 50, 500
MAX_ARGUMENT = 4096
_INCIDENT = "An incident's id, a unique part of one, 'last', or the path of an incident, a log or dumps."
_VERDICT_FIELDS = set(IncidentRecord.model_fields) - {"progress_markers"}
_VERDICT_LISTS = ("culprits", "sides", "waits", "quotes", "notes", "missing_dumps", "revisions", "actions")

Incident = Annotated[str, Field(min_length=1, max_length=MAX_ARGUMENT, description=_INCIDENT)]
ReadablePath = Annotated[
    str,
    Field(
        min_length=1,
        max_length=MAX_ARGUMENT,
        description="A path: absolute, or relative to the first folder that the server may read.",
    ),
]
Name = Annotated[str | None, Field(max_length=MAX_ARGUMENT)]
Rank = Annotated[int | None, Field(ge=0, lt=1 << 31, description="A global rank, as in torch.distributed.get_rank().")]
Since = Annotated[str | None, Field(max_length=64, description="Only this recent period, such as 12h or 7d.")]
Offset = Annotated[int, Field(ge=0, description="For the next page, pass the previous reply's next_offset.")]
Limit = Annotated[int, Field(ge=1, le=MAX_PAGE, description="The most items to return from each list.")]


class Tools:
    """Each public method is one tool, and returns one page of JSON."""

    def __init__(self, folders: Folders, settings: Settings) -> None:
        self._folders, self._settings, self._cases = folders, settings, Cases(folders, settings)
        self._history = History(folders, self._cases, settings)

    def list_jobs(self, job: Name = None, offset: Offset = 0, limit: Limit = PAGE) -> str:
        """List the jobs that are running now, with their open incidents. Give a job's name or id to get its ranks."""
        return paged({}, live_jobs(self._settings, job), offset, limit)

    def list_incidents(
        self,
        job: Name = None,
        offset: Offset = 0,
        limit: Limit = PAGE,
        node: Name = None,
        cause: Name = None,
        since: Since = None,
        team: Name = None,
        bug: Name = None,
        search: Name = None,
    ) -> str:
        """List saved incidents, newest first. Start here.

        Filter by a job's name or id, a culprit's node, a cause or reason, a team, a `bug` (the `fingerprint`, which is
        the same for the same bug), or words to `search` for. `state` says what became of the job: `open` (it still
        hangs), `resolved`, `moved_on`, `ended` or `unknown`.
        """
        given = {"job": job, "node": node, "cause": cause, "since": since, "team": team, "bug": bug, "search": search}
        head, rows = self._history.incidents(Filter.parse(given))
        return paged({"folders": list(map(str, self._folders.roots)), **head}, {"incidents": rows}, offset, limit)

    def get_summary(
        self,
        by: Annotated[str, Field(max_length=20, description="job, team, node, cause or bug.")] = "job",
        since: Since = None,
        job: Name = None,
        node: Name = None,
        cause: Name = None,
        team: Name = None,
        offset: Offset = 0,
        limit: Limit = PAGE,
    ) -> str:
        """Add up incidents and the GPU seconds that they have cost, worst first. Null means unknown.

        By bug, a row says how often one bug has occurred, and when first and last. `timeout_estimate_gpu_s` is an
        estimate of the loss if each job had waited for PyTorch's timeout. Only `against_node` speaks against a node.
        """
        wanted = Filter.parse({"job": job, "node": node, "cause": cause, "since": since, "team": team})
        head, sums = self._history.summary(wanted, parse_by(by))
        return paged(head, {"summary": sums}, offset, limit)

    def list_warnings(self, job: Name = None, offset: Offset = 0, limit: Limit = PAGE) -> str:
        """List the latest warnings, such as a slow rank or a loss of NaN, newest first. Filter by a job's name or id.

        The last part of `evidence` is the id of a snapshot, which the other tools take as their `incident`.
        """
        head, warnings = self._history.warnings(job)
        return paged(head, {"warnings": warnings}, offset, limit)

    def get_verdict(self, incident: Incident = "last", offset: Offset = 0, limit: Limit = PAGE) -> str:
        """Get an incident's verdict: the cause, the culprits (the ranks to blame) with file and line, and advice.

        `sides` says what each set of ranks did. `quotes` holds the relevant source lines, such as a condition that was
        true on only some ranks. If `undecided` is true, the culprits are only candidates. If `proven` is false, the job
        may only have been slow. `revisions` holds earlier verdicts that this one replaced. `actions` holds what
        stallwatch did to the job, such as an abort.
        """
        folder = self._cases.locate(incident)
        return _verdict(self._cases.verdict(folder), folder, {}, offset, limit)

    def compare_ranks(
        self,
        incident: Incident = "last",
        group: Name = None,
        collective: Annotated[
            int | None, Field(ge=1, lt=1 << 63, description="The collective's number in its process group.")
        ] = None,
        around: Annotated[int, Field(ge=0, le=20, description="How many collectives to show before and after it.")] = 2,
        offset: Offset = 0,
        limit: Limit = PAGE,
    ) -> str:
        """Compare which collectives the ranks of a process group called, and from which lines.

        By default this shows the group and the collective at fault. `groups` in the reply lists every group. Ranks that
        did the same thing share a row. The state `outstanding` means called but not finished, `not issued` means not
        called, and `failed` means that it ended in an error. `unknown` means that evidence is missing, which is no
        reason to blame the rank.
        """
        case = self._cases.open(incident)
        head, lists = compare(case, group, collective, around)
        return paged(head | _gaps(case.analysis), lists, offset, limit)

    def get_stacks(
        self, incident: Incident = "last", rank: Rank = None, offset: Offset = 0, limit: Limit = PAGE
    ) -> str:
        """Get each rank's state, Python stack (innermost frame first) and exception. Culprits come first.

        Give a rank to get its other threads and more library frames. Collectives on a GPU return before they finish,
        so a rank's stack may be well past the faulty call. compare_ranks gives the line that made that call.
        """
        case = self._cases.open(incident)
        return paged(_gaps(case.analysis), {"stacks": stack_rows(case, rank)}, offset, limit)

    def get_source(
        self,
        file: ReadablePath,
        line: Annotated[int, Field(ge=1, lt=1 << 31)],
        incident: Annotated[Name, Field(description=_INCIDENT)] = None,
        around: Annotated[int, Field(ge=0, le=200, description="How many lines to show before and after it.")] = 10,
        offset: Offset = 0,
        limit: Limit = MAX_PAGE,
    ) -> str:
        """Get the lines around a line of a Python file.

        If you give an incident that saved a copy of the file, the lines come from that copy (`origin` is `incident`).
        Otherwise they come from the file on disk (`origin` is `disk`), which may have changed since the job ran.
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

        Give a rank to get its readings, newest first. A GPU that is only waiting in a NCCL collective still shows
        100% utilisation.
        """
        case = self._cases.open(incident)
        lists = gpu_rows(case, rank)
        head = (
            {}
            if lists["gpus"]
            else {"note": "No GPU readings were saved. This does not mean that the GPUs were healthy."}
        )
        return paged(head | _gaps(case.analysis), lists, offset, limit)

    def analyze_dumps(self, path: ReadablePath, offset: Offset = 0, limit: Limit = PAGE) -> str:
        """Diagnose any failed job from its log, its Flight Recorder dumps, or a folder or an archive of them.

        The reply has the same form as that of get_verdict. `cause` is null if no fault was found. `confidence` is
        proven, likely or unknown, and `quotes` holds the deciding lines of a log. To study the same files with the
        other tools, pass the path as their `incident`.
        """
        folder = self._cases.folder(path)
        analysis = self._cases.analyze(folder)
        lists = {"culprit_nodes": analysis.blame["culprit_nodes"], "skipped_files": analysis.skipped_files}
        return _verdict(analysis.record, folder, lists, offset, limit, confidence=analysis.blame["confidence"])

    def lint(self, path: ReadablePath, offset: Offset = 0, limit: Limit = PAGE) -> str:
        """Search a Python file or a folder for collectives that only some ranks will call. The code is not run.

        A finding has the line where the ranks take different paths, the calls from there to the collective, and the
        usual fix. Run it again after an edit.
        """
        report = asdict(code.lint_report(self._folders, path))
        lists = {name: report.pop(name) for name in ("findings", "unreadable")}
        return paged(report, lists, offset, limit)


def _verdict(
    record: IncidentRecord, folder: Path, more: dict[str, Sequence[Any]], offset: int, limit: int, **facts: object
) -> str:
    # Unlike to_json, this gives every field, so a reply has the same keys whichever release stored the record.
    head = record.model_dump(include=_VERDICT_FIELDS)
    lists = {name: head.pop(name) for name in _VERDICT_LISTS}
    facts |= {"state": state_of(record, time.time()), "folder": str(folder)}
    return paged(head | facts, lists | more, offset, limit)


def _gaps(analysis: Analysis) -> Document:
    """What is missing from the evidence, if anything is."""
    gaps = {
        "no_evidence_from": rank_ranges(analysis.incident.missing_dumps),
        "skipped_files": analysis.skipped_files,
    }
    return {name: gap for name, gap in gaps.items() if gap}
