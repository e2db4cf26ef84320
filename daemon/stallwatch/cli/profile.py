"""`stallwatch profile` shows where a running job's time goes, and how its slow ranks differ."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from stallwatch.cli.api import JobName, call_job, reading_answer
from stallwatch.cli.options import Config, Http, Json, fail
from stallwatch.model.incident import Document
from stallwatch.model.ranks import name_ranks
from stallwatch.model.steps import MAX_PROFILE_S, parse_profile_length
from stallwatch.model.text import duration, printable, step_time


def profile(
    job: JobName,
    seconds: Annotated[
        str | None,
        typer.Option(metavar="N", help=f"How long to sample, up to {MAX_PROFILE_S:.0f} s (default: about 5 s)."),
    ] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the HTML report here.")] = None,
    as_json: Json = False,
    http: Http = None,
    config: Config = None,
) -> None:
    """Sample all ranks of a running job for some seconds, and show how the slow ones differ.

    Each row is a share of a rank's time. The same is saved as a report in the state folder.
    """
    try:
        query = "" if seconds is None else f"?seconds={parse_profile_length(seconds):f}"
    except ValueError as error:
        fail(f"--seconds: {error}", 2)
    for answer in call_job(job, f"profile{query}", http=http, config=config):
        with reading_answer():
            text = json.dumps(answer, indent=1) if as_json else "\n".join(map(printable, _lines(answer)))
        print(text)
        if report:
            _write_report(report, answer)


def _write_report(path: Path, answer: Document) -> None:
    from stallwatch.report.html import render_profile

    try:
        path.write_text(render_profile(answer), encoding="utf-8")
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}", 1)


def _lines(answer: Document) -> Iterator[str]:
    from stallwatch.report.terminal import table

    steps = f", {step_time(answer['step_s'])} a step" if answer["step_s"] else ""
    yield f"job {answer['job']} ({answer['job_id']}), sampled for {duration(answer['seconds'])}{steps}"
    yield ""
    yield from answer["findings"]
    if answer["missing_ranks"]:
        yield f"There is no profile of {name_ranks(answer['missing_ranks'])}. Try `stallwatch stack`."
    yield ""
    slow = answer["slow_ranks"]
    heading = [f"SLOW ({name_ranks(slow)})", "OTHERS"] if slow else ["ALL RANKS"]
    rows = [
        [
            *(f"{row[key]:.0%}" for key in ("slow_share", "other_share") if row[key] is not None),
            f"{row['most_share']:.0%} on rank {row['most_on_rank']}",
            row["what"],
        ]
        for row in answer["rows"]
    ]
    yield from table([[*heading, "MOST", "WHERE"], *rows], "  ")
    yield ""
    yield f"Report: {answer['report']}" if answer["report"] else f"The report was not saved: {answer['problem']}"
