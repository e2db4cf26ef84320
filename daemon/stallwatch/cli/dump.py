"""`stallwatch dump` saves the evidence of a running job on request, whether or not the job has a fault."""

import json
from typing import Annotated

import typer

from stallwatch.cli.api import JobName, call_job
from stallwatch.cli.options import Config, Http, Json, fail
from stallwatch.model.text import printable


def dump(
    job: JobName,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Take dumps even from a moving job that uses legacy NCCL (PyTorch's ordinary nccl backend). "
            "This can harm the job.",
        ),
    ] = False,
    as_json: Json = False,
    http: Http = None,
    config: Config = None,
) -> None:
    """Save a snapshot of a running job, without harming it.

    The snapshot has each rank's stack, its Flight Recorder dump (PyTorch's log of recent collectives), and a report.
    """
    from stallwatch.incidents.saved import CannotRead, parse_record
    from stallwatch.report.terminal import evidence_text

    answers = call_job(job, f"dump?force={int(force)}", http=http, config=config)
    # Each answer is a record with two more keys, `folder` and `problem`.
    for answer in answers:
        try:
            record = parse_record(answer, "the snapshot")
        except CannotRead as error:
            fail(str(error), 1)
        if as_json:
            print(json.dumps(answer, indent=1))
        else:
            print(printable(f"Snapshot of job {record.job}:"))
            print(evidence_text(record, answer["folder"], answer["problem"]))
    if any(answer["problem"] for answer in answers):
        raise typer.Exit(1)
