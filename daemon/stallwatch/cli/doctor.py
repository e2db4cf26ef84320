"""`stallwatch doctor` prints whether each thing that stallwatch needs works on this machine."""

import itertools
import os
from typing import Annotated

import typer

from stallwatch.cli.options import Config, Insecure, fail
from stallwatch.model.text import printable


def doctor(
    coordinator: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The coordinator to try, with the agent's token and TLS.")
    ] = None,
    insecure: Insecure = False,
    config: Config = None,
) -> None:
    """Check that stallwatch can work here, and say how to fix each problem.

    Run it on the machine, and in the Python environment, that the job uses. The exit status is 1 if a check fails.
    """
    from stallwatch.service.doctor import run_checks
    from stallwatch.service.doctor.variables import check_variables
    from stallwatch.settings.load import SettingsError

    try:
        variables, settings = check_variables(config, os.environ, coordinator=coordinator, insecure=insecure or None)
    except SettingsError as error:
        fail(str(error))
    has_failed = False
    for result in itertools.chain(variables, run_checks(settings)):
        print(printable(f"{'ok  ' if result.ok else 'FAIL'}  {result.subject}: {result.detail}"), flush=True)
        if not result.ok:
            has_failed = True
            print(printable(f"      fix: {result.fix}"), flush=True)
    raise typer.Exit(int(has_failed))
