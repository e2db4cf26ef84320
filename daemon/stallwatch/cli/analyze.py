"""`stallwatch analyze` diagnoses a job from saved files, after it has ended or on another machine."""

import contextlib
import gc
import json
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stallwatch.cli.options import Json, fail
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import counted, printable

if TYPE_CHECKING:
    from stallwatch.postmortem.analysis import Analysis

PROGRESS_EVERY_S = 2.0
MAX_SKIPPED = 20


def analyze(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            help="Logs, Flight Recorder dumps or an incident: as files, folders or archives, or - for standard input.",
        ),
    ],
    as_json: Json = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write an HTML report to this file.")] = None,
) -> None:
    """Find why a job failed or hung, from its log or its dumps.

    The Flight Recorder is PyTorch's list of a rank's recent collectives, and a dump is that list saved to a file.

    The files can come from any job, even one that stallwatch did not watch. This command does not need torch.
    """
    gc.disable()  # nearly all that is imported and read stays in use until the command ends
    try:
        _analyze(paths, as_json, report)
    finally:
        gc.freeze()
        gc.enable()


def _diagnose(paths: list[Path]) -> "Analysis":
    from stallwatch.recorder.reader import DumpReaders

    shown_at = time.monotonic()

    def progress(files: int, size: int) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= PROGRESS_EVERY_S:
            shown_at = time.monotonic()
            print(f"stallwatch: read {size / 1e6:,.0f} MB of {counted(files, 'file')}", file=sys.stderr, flush=True)

    with contextlib.closing(DumpReaders()) as readers:
        if any(map(os.path.isdir, paths)):
            readers.start()  # they get ready on other cores, while the diagnosis is imported on this one
        from stallwatch.postmortem.analysis import CannotAnalyze, analyze_paths

        try:
            return analyze_paths(paths, progress, readers)
        except CannotAnalyze as error:
            fail(str(error))


def _analyze(paths: list[Path], as_json: bool, report: Path | None) -> None:
    analysis = _diagnose(paths)
    for file, why in list(analysis.skipped.items())[:MAX_SKIPPED]:
        print(printable(f"stallwatch: skipped {file}: {why}"), file=sys.stderr)
    if (more := len(analysis.skipped) - MAX_SKIPPED) > 0:
        print(f"stallwatch: skipped {counted(more, 'more file')}; --json lists them all", file=sys.stderr)
    if as_json:
        document = {**analysis.record.to_json(), **analysis.blame, "skipped_files": analysis.skipped_files}
        print(json.dumps(document, indent=1))
    else:
        from stallwatch.report.terminal import log_verdict_text, verdict_text

        if analysis.diagnosed.log:
            print(log_verdict_text(analysis.record, analysis.confidence, analysis.blame["culprit_nodes"]))
        else:
            print(verdict_text(analysis.record))
        if analysis.incident.missing_dumps:
            print(f"  No dump from {name_ranks(analysis.incident.missing_dumps)}.")
    if report:
        from stallwatch.report.html import render_report

        try:
            report.parent.mkdir(parents=True, exist_ok=True)
            # Written directly. Renaming a temporary file would replace a pipe, a link or /dev/stdout.
            report.write_bytes(render_report(analysis.incident, analysis.evidence).encode(errors="replace"))
        except OSError as error:
            fail(f"cannot write {report}: {error.strerror}")
