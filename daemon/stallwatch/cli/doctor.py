"""`stallwatch doctor` prints whether each thing that stallwatch needs works on this machine."""

import typer

from stallwatch.cli.options import Config, settings_from
from stallwatch.model.text import printable


def doctor(config: Config = None) -> None:
    """Check that stallwatch can work here, and say how to fix each problem.

    Run it on the machine, and in the Python environment, that the job uses. The exit status is 1 if a check fails.
    """
    from stallwatch.service.doctor import run_checks

    results = run_checks(settings_from(config))
    for result in results:
        print(printable(f"{'ok  ' if result.ok else 'FAIL'}  {result.subject}: {result.detail}"))
        if not result.ok:
            print(printable(f"      fix: {result.fix}"))
    raise typer.Exit(0 if all(result.ok for result in results) else 1)
