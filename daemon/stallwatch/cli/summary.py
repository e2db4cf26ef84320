"""`stallwatch summary` adds up past incidents and the GPU time that they have cost."""

import json
import time
from typing import Annotated

import typer

from stallwatch.cli import stored
from stallwatch.cli.api import asking, reading_answer
from stallwatch.cli.options import Config, Http, Json, StateDir, fail
from stallwatch.model.incident import Document
from stallwatch.model.text import duration


def summary(
    since: stored.Since = None,
    by: Annotated[str, typer.Option(metavar="job|team|node|cause|bug", help="What to group the incidents by.")] = "job",
    job: stored.Job = None,
    node: stored.Node = None,
    cause: stored.CauseWord = None,
    team: stored.Team = None,
    as_json: Json = False,
    state_dir: StateDir = None,
    http: Http = None,
    config: Config = None,
) -> None:
    """Add up incidents and the GPU time that they have cost, worst first. Pruned incidents count too.

    GPU TIME LOST is the time lost, times the job's ranks. Its parts run from the fault TO the VERDICT, on TO the
    RESTART (or the job's recovery or end), and on TO TRAINING again.

    WITH TIMEOUT is an estimate of the loss if each job had waited for PyTorch's timeout.

    AGAINST NODE leaves out faults of the code or the data, which say nothing about a node.
    """
    from stallwatch.incidents.filters import BadFilter
    from stallwatch.incidents.sums import parse_by, summarise

    wanted = stored.filter_from(since=since, job=job, node=node, cause=cause, team=team)
    try:
        grouping = parse_by(by)
    except BadFilter as error:
        fail(f"--{error}")
    settings, asks_server = stored.source_of(state_dir, http, config)
    if asks_server:
        from stallwatch.service.remote_incidents import ask_summary

        with asking():
            sums = ask_summary(settings, wanted, grouping)
    else:
        found = stored.read_state_folder(settings)
        stored.report_unreadable(found.unreadable)
        sums = summarise(wanted.apply(found.rows, time.time()), grouping)
    if as_json:
        print(json.dumps(sums, indent=1))
    elif sums:
        from stallwatch.report.accounts import summary_table
        from stallwatch.report.terminal import table

        with reading_answer():
            print(*table(summary_table(sums, grouping)), "", _total_text(sums), sep="\n")
    else:
        print("No incident matches." if wanted.given else "No incidents.")


def _total_text(sums: list[Document]) -> str:
    lost, estimate = (duration(sum(each[key] for each in sums)) for key in ("lost_gpu_s", "timeout_estimate_gpu_s"))
    text = f"GPU time lost in all: {lost}. Estimate, had each job waited for PyTorch's timeout: {estimate}."
    is_more = any(each["incomplete"] for each in sums)
    return text + "\n+ means at least this much: a job still hangs, or its end was not seen." * is_more
