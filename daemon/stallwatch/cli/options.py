"""The options that several commands have, and how a command loads its settings and reports an error."""

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, NoReturn

import typer

from stallwatch.model.spelling import parse_duration
from stallwatch.model.text import printable

if TYPE_CHECKING:
    from stallwatch.settings.schema import Settings

Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A YAML file of settings. Flags and STALLWATCH_* variables override it."),
]
StateDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The state folder, where incidents are saved (default: .stallwatch)."),
]
Http = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="The HTTP address of the agent or coordinator to ask (default: those on this node).",
    ),
]
Insecure = Annotated[
    bool,
    typer.Option(
        "--insecure", help="Allow connections between machines without TLS or tokens. Only for a network you trust."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
IncidentId = Annotated[
    str, typer.Argument(metavar="ID", help="An incident's id, a part of it that no other id has, or 'last'.")
]

# The options of every command that watches jobs: `run`, `agent` and `coordinator`. Each is named after its setting.
_WATCHING_OPTIONS = {
    "state_dir": StateDir,
    "stall_after": Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="Report a stall once a rank has kept others waiting this long with no sign of work, "
            "such as 90s or 25m (default: 60s).",
        ),
    ],
    "hard_limit": Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="Report any wait that lasts this long, even if the late rank is working (default: no limit).",
        ),
    ],
    "on_incident": Annotated[
        str | None,
        typer.Option(
            metavar="report|abort|recover",
            help="What to do about a hang. report leaves the job running (the default). "
            "abort ends its ranks once the evidence is saved. "
            "recover also decides whether the job is stopped, tried again, or moved off a node.",
        ),
    ],
    "http": Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to serve the web pages, the JSON API and /metrics.")
    ],
    "log_level": Annotated[
        str | None,
        typer.Option(
            metavar="LEVEL",
            help="debug, info, warning or error (default: warning for run, otherwise info). "
            "debug says why a suspected hang was or was not reported.",
        ),
    ],
    "config": Config,
}

_Command = Callable[..., None]


class IncidentsOptions(NamedTuple):
    """The options given between `incidents` and its subcommand. They apply to the subcommand too."""

    state_dir: Path | None
    http: str | None
    config: Path | None
    as_json: bool


def duration_option(help: str, at_most: float = float("inf")) -> Any:
    """An option that takes a duration, such as 90 or 25m, and gives the command seconds."""

    def parse(text: object) -> float:
        try:
            seconds = parse_duration(str(text))
        except ValueError as error:
            raise typer.BadParameter(f"{error}, not '{printable(str(text), 60)}'") from None
        if not 0 <= seconds <= at_most:
            raise typer.BadParameter("should not be negative" if seconds < 0 else f"should be at most {at_most:g}s")
        return seconds

    return typer.Option(parser=parse, metavar="DURATION", help=help)


def fail(message: str, status: int = 2) -> NoReturn:
    """Prints an error and ends the command with this exit status."""
    print("stallwatch: " + "\n".join(printable(line) for line in message.splitlines()), file=sys.stderr)
    raise typer.Exit(status)


def settings_from(config: Path | None, **flags: object) -> "Settings":
    """Merges the file, the environment and the flags. A flag that is None was not given. Fails on a bad setting."""
    from stallwatch.settings.load import SettingsError, load_settings

    try:
        return load_settings(config, **flags)  # type: ignore[arg-type]
    except SettingsError as error:
        fail(str(error))


def watches_jobs(**own_options: object) -> Callable[[_Command], _Command]:
    """Gives a command `own_options`, and the options that all commands which watch jobs share.

    Each option is named after a setting. The command receives the merged settings as its parameter `settings`.
    """
    options = {**own_options, **_WATCHING_OPTIONS}

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def with_settings(**arguments: Any) -> None:
            flags = {name: arguments.pop(name) for name in options}
            given = {name: value for name, value in flags.items() if value is not False}  # False: a switch not given
            command(settings=settings_from(**given), **arguments)

        # Typer reads a command's options from its signature and its annotations.
        parameters = [each for each in inspect.signature(command).parameters.values() if each.name != "settings"]
        for name, option in options.items():
            default = False if option is Insecure else None
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=option)
            )
        with_settings.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_settings.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_settings

    return decorate
