"""Builds the Typer application from its commands."""

from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

from stallwatch import __version__

# In the order of `--help`. Each is a module of this package, and has that name in it.
COMMANDS = (
    *("run", "agent", "coordinator", "status", "stack", "profile", "dump", "analyze", "lint", "probe", "check_index"),
    *("mcp", "doctor", "demo", "node_check", "summary", "incidents"),
)


def build_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    """An application with these commands. The others are not imported."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(stallwatch)
    for name in names:
        command = getattr(import_module(f"stallwatch.cli.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(context_settings={"allow_interspersed_args": False} if name == "run" else None)(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"stallwatch {__version__}")
        raise typer.Exit


def stallwatch(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Find the rank, the line and the cause of a distributed PyTorch hang.

    To see it work, run `stallwatch demo`. To watch your own job, put `stallwatch run --` before its command.
    """
