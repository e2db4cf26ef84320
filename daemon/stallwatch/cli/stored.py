"""What `incidents` and `summary` share: their filters, and the choice between the state folder and a server."""

import gc
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stallwatch.cli.options import fail, settings_from
from stallwatch.model.text import printable

if TYPE_CHECKING:
    from stallwatch.incidents.filters import Filter
    from stallwatch.incidents.finding import StoredIncidents
    from stallwatch.incidents.saved import UnreadableIncident
    from stallwatch.settings.schema import Settings

Job = Annotated[str | None, typer.Option(metavar="NAME", help="Only those of the job with this name or id.")]
Node = Annotated[str | None, typer.Option(metavar="NAME", help="Only those with a culprit on this node.")]
CauseWord = Annotated[
    str | None,
    typer.Option(
        "--cause", metavar="CAUSE", help="Only those with this cause or reason, such as mismatch or gpu_fault."
    ),
]
Team = Annotated[str | None, typer.Option(metavar="NAME", help="Only those of this team's jobs.")]
Bug = Annotated[str | None, typer.Option(metavar="FINGERPRINT", help="Only those of this bug.")]
Search = Annotated[str | None, typer.Option(metavar="WORDS", help="Only those in which all these words occur.")]
Since = Annotated[
    str | None, typer.Option(metavar="DURATION", help="Only those of this recent period, such as 12h or 7d.")
]


def filter_from(**given: str | None) -> "Filter":
    from stallwatch.incidents.filters import BadFilter, Filter

    try:
        return Filter.parse(given)
    except BadFilter as error:
        fail(f"--{error}")


def source_of(state_dir: Path | None, http: str | None, config: Path | None) -> tuple["Settings", bool]:
    """The settings, and whether to ask a running stallwatch: if --http names one, or if there is no state folder."""
    settings = settings_from(config, state_dir=state_dir, http=http)
    if state_dir and not http and not state_dir.is_dir():
        fail(f"{state_dir} is not a folder")
    if http or state_dir or settings.state_dir.is_dir():
        return settings, bool(http)
    from stallwatch.service.sockets import api_sockets

    return settings, bool(settings.http or api_sockets())


def read_state_folder(settings: "Settings", kind: str = "incidents") -> "StoredIncidents":
    from stallwatch.incidents.finding import StoredIncidents
    from stallwatch.incidents.saved import CannotRead

    gc.disable()  # it would keep scanning the rows, which have no cycles
    try:
        return StoredIncidents([settings.state_dir], kind)
    except CannotRead as error:
        fail(str(error))
    finally:
        gc.freeze()
        gc.enable()


def report_unreadable(incidents: Iterable["UnreadableIncident"]) -> None:
    for each in incidents:
        print(printable(f"stallwatch: {each.problem}"), file=sys.stderr)
