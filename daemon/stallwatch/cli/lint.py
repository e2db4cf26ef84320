"""`stallwatch lint` searches source code for collectives that only some ranks will call."""

from enum import Enum
from typing import Annotated

import typer


class Format(str, Enum):
    """The choices of `--format`."""

    TEXT = "text"
    JSON = "json"
    SARIF = "sarif"


def lint(
    paths: Annotated[list[str], typer.Argument(metavar="PATH", help="Python files, or folders to search.")],
    output_format: Annotated[
        Format, typer.Option("--format", case_sensitive=False, help="How to print the findings.")
    ] = Format.TEXT,
    json: Annotated[bool, typer.Option("--json", help="Short for --format json.")] = False,
) -> None:
    """Search source code for collectives that only some ranks will call, which makes a job hang.

    The code is not run. Exit status: 0 if nothing is found, 1 if there are findings, 2 for bad usage or input.
    """
    from stallwatch.lint import as_json, as_sarif, as_text, lint_paths, printable

    if json and output_format is Format.SARIF:
        raise typer.BadParameter("give either --json or --format sarif, not both")
    report = lint_paths(paths)
    render = {Format.TEXT: as_text, Format.JSON: as_json, Format.SARIF: as_sarif}
    typer.echo(render[Format.JSON if json else output_format](report))
    for entry in report.unreadable:
        typer.echo(printable(f"stallwatch: {entry.file}: {entry.reason}"), err=True)
    if report.unreadable:
        raise typer.Exit(2)
    if not report.files:
        typer.echo(printable(f"stallwatch: no Python files under {', '.join(paths)}"), err=True)
        raise typer.Exit(2)
    if report.findings:
        raise typer.Exit(1)
