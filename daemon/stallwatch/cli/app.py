"""Registers every command with Typer."""

from typing import Annotated

import typer

from stallwatch import __version__
from stallwatch.cli.agent import agent
from stallwatch.cli.analyze import analyze
from stallwatch.cli.check_index import check_index
from stallwatch.cli.coordinator import coordinator
from stallwatch.cli.demo import demo
from stallwatch.cli.doctor import doctor
from stallwatch.cli.dump import dump
from stallwatch.cli.fetch import fetch
from stallwatch.cli.incidents import incidents
from stallwatch.cli.lint import lint
from stallwatch.cli.mcp import mcp
from stallwatch.cli.node_check import node_check
from stallwatch.cli.probe import probe
from stallwatch.cli.profile import profile
from stallwatch.cli.run import run
from stallwatch.cli.stack import stack
from stallwatch.cli.status import status

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(context_settings={"allow_interspersed_args": False})(run)
for command in (agent, coordinator, status, stack, profile, dump, analyze, lint, probe, check_index, mcp, doctor, demo):
    app.command()(command)
app.command()(node_check)
incidents.command()(fetch)
app.add_typer(incidents, name="incidents")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"stallwatch {__version__}")
        raise typer.Exit


@app.callback()
def stallwatch(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Find the rank, the line and the cause of a distributed PyTorch hang.

    To see it work, run `stallwatch demo`. To watch your own job, put `stallwatch run --` before its command.
    """
