"""The command line, with one file for each command.

A command imports its slow modules inside its function, so that `--help` and the other commands start quickly.
"""

import io
import sys


def main() -> None:
    """The entry point of the `stallwatch` program."""
    from stallwatch.cli.commands import COMMANDS, build_app

    given = [name for name in COMMANDS if sys.argv[1:2] == [name.replace("_", "-")]]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a job's text may hold characters that the locale lacks
    build_app(given or COMMANDS)(prog_name="stallwatch")
