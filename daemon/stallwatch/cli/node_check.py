"""`stallwatch node-check` says whether this node is fit to run jobs."""

import json
from pathlib import Path
from typing import Annotated

import typer

from stallwatch.cli.options import Config, Http, fail, settings_from
from stallwatch.model.text import printable

_RESULTS = {True: (0, "is fit"), False: (1, "is not fit"), None: (2, "may or may not be fit")}


def node_check(
    as_json: Annotated[bool, typer.Option("--json", help="Print the answer as JSON.")] = False,
    clear: Annotated[
        bool, typer.Option("--clear", help="First forget the node's faults, because it has been serviced.")
    ] = False,
    state_dir: Annotated[
        Path | None, typer.Option(help="The agent's state folder, whose saved faults count while it is not running.")
    ] = None,
    http: Http = None,
    config: Config = None,
) -> None:
    """Say whether this node's GPUs are fit to run jobs.

    It is meant for a Slurm prolog or health check, and for node-problem-detector.

    Exit status: 0 if the node is fit, 1 if it is not, 2 if that cannot be told.
    """
    from stallwatch.service import node_check as checker

    settings = settings_from(config, state_dir=state_dir, http=http)
    if clear:
        try:
            checker.clear(settings)
        except OSError as error:
            fail(f"cannot clear the node's faults: {error}")
    answer = checker.check(settings)
    status, words = _RESULTS[answer["fit"]]
    typer.echo(json.dumps(answer) if as_json else printable(f"Node {answer['node']} {words}. {answer['summary']}"))
    raise typer.Exit(status)
