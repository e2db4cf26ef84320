"""The command line, with one file for each command.

A command imports its slow modules inside its function, so that `--help` and the other commands start quickly.
"""

import io
import sys


def main() -> None:
    """The entry point of the `stallwatch` program."""
    from stallwatch.cli.app import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a job's text may hold characters that the locale lacks
    app(prog_name="stallwatch")
