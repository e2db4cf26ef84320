"""`stallwatch analyze` diagnoses a job from saved files, after it has ended or on another machine."""

import json
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from stallwatch.cli.options import Json, fail
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import printable

PROGRESS_EVERY_S = 2.0


def analyze(
    path: Annotated[
        Path, typer.Argument(help="An incident's folder, or a folder with one Flight Recorder dump for each rank.")
    ],
    as_json: Json = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write an HTML report to this file.")] = None,
) -> None:
    """Find the cause of a past hang from saved files.

    The Flight Recorder is PyTorch's log of a rank's recent collectives, and a dump is that log saved to a file.

    The dumps can come from any job, even one that stallwatch did not watch. This command does not need torch.
    """
    from stallwatch.postmortem.analysis import CannotAnalyze, analyze_folder
    from stallwatch.report.terminal import verdict_text

    shown_at = time.monotonic()

    def progress(done: int, total: int) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= PROGRESS_EVERY_S:
            shown_at = time.monotonic()
            print(f"stallwatch: read {done:,} of {total:,} files", file=sys.stderr, flush=True)

    try:
        analysis = analyze_folder(path, progress)
    except CannotAnalyze as error:
        fail(str(error))
    for file, why in analysis.skipped.items():
        print(printable(f"stallwatch: skipped {file}: {why}"), file=sys.stderr)
    if as_json:
        print(json.dumps({**analysis.record.to_json(), "skipped_files": analysis.skipped_files}, indent=1))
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
