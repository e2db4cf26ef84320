"""`stallwatch incidents` lists past incidents, and `stallwatch incidents show` prints one."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stallwatch.cli.api import call_all
from stallwatch.cli.options import Config, Http, IncidentId, IncidentsOptions, Json, StateDir, fail, settings_from
from stallwatch.model.ranks import rank_ranges
from stallwatch.model.text import printable

if TYPE_CHECKING:
    from stallwatch.incidents.saved import FoundIncident, SavedIncident

incidents = typer.Typer(
    help="List or show incidents: the hangs and other faults that stallwatch has found.\n\n"
    "They are read from the state folder. With --http, or if there is no state folder here, a running stallwatch is "
    "asked for them."
)


@incidents.callback(invoke_without_command=True)
def list_incidents(
    context: typer.Context, as_json: Json = False, state_dir: StateDir = None, http: Http = None, config: Config = None
) -> None:
    """List past incidents, newest last."""
    if context.invoked_subcommand:
        context.obj = IncidentsOptions(state_dir, http, config, as_json)
        return
    from stallwatch.incidents.saved import SavedIncident
    from stallwatch.report.terminal import table

    found, _ = _load(state_dir, http, config)
    readable = []
    for incident in found:
        if isinstance(incident, SavedIncident):
            readable.append(incident)
        else:
            print(printable(f"stallwatch: {incident.problem}"), file=sys.stderr)
    if as_json:
        print(json.dumps({"incidents": [saved.written for saved in readable]}, indent=1))
    elif readable:
        print("\n".join(table([["ID", "JOB", "STATUS", "CAUSE", "REASON", "RANKS", "PLACE"], *map(_row, readable)])))
    else:
        print("No readable incidents." if found else "No incidents.")


@incidents.command()
def show(
    context: typer.Context,
    incident: IncidentId,
    as_json: Json = False,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print the verdict and its evidence as Markdown, for a ticket or a chat.")
    ] = False,
    state_dir: StateDir = None,
    http: Http = None,
    config: Config = None,
) -> None:
    """Show one incident: its verdict, where its evidence is, and what has happened since."""
    from stallwatch.incidents.saved import UnreadableIncident, matching
    from stallwatch.report.terminal import evidence_text, history_text, verdict_text

    outer: IncidentsOptions = context.obj
    as_json = as_json or outer.as_json
    if as_json and markdown:
        fail("give either --json or --markdown, not both")
    found, is_local = _load(state_dir or outer.state_dir, http or outer.http, config or outer.config)
    matches = matching(found, incident)
    if len(matches) != 1:
        fail(f"{len(matches) or 'no'} incidents match {incident!r}; `stallwatch incidents` lists them", 1)
    saved = matches[0]
    if isinstance(saved, UnreadableIncident):
        fail(saved.problem)
    if as_json:
        print(json.dumps(saved.written, indent=1))
    elif markdown:
        print(_markdown(saved, is_local), end="")
    else:
        record = saved.record
        print(verdict_text(record), evidence_text(record, str(saved.folder)), history_text(record), sep="\n")


def _load(state_dir: Path | None, http: str | None, config: Path | None) -> tuple[list["FoundIncident"], bool]:
    """The incidents, oldest first, and whether their folders are on this node.

    They come from a running stallwatch if --http names one, or if there is no state folder here. Otherwise they come
    from the state folder.
    """
    from stallwatch.incidents.saved import CannotRead, find_incidents, oldest_first
    from stallwatch.service.sockets import api_sockets

    settings = settings_from(config, state_dir=state_dir, http=http)
    if state_dir and not http and not state_dir.is_dir():
        fail(f"{state_dir} is not a folder")
    if http or (not state_dir and not settings.state_dir.is_dir() and (settings.http or api_sockets())):
        answers = call_all("GET", "/api/incidents", http=http, config=config)
        return oldest_first(incident for answer in answers for incident in _in_answer(answer)), not settings.http
    try:
        return find_incidents([settings.state_dir]), True
    except CannotRead as error:
        fail(str(error))


def _in_answer(answer: Any) -> list["FoundIncident"]:
    """The incidents in an answer to GET /api/incidents."""
    from stallwatch.incidents.saved import CannotRead, SavedIncident, UnreadableIncident, parse_record
    from stallwatch.service.client import NOT_STALLWATCH

    try:
        listed = [(each["id"], Path(answer["folder"], each["id"]), each) for each in answer["incidents"]]
    except (KeyError, TypeError):
        fail(NOT_STALLWATCH, 1)
    found: list[FoundIncident] = []
    for name, folder, written in listed:
        try:
            found.append(SavedIncident(name, folder, parse_record(written, f"incident {name}"), written))
        except CannotRead as error:
            found.append(UnreadableIncident(name, folder, str(error)))
    return found


def _row(saved: "SavedIncident") -> list[str]:
    from stallwatch.report.terminal import short_place

    record = saved.record
    words = [str(word or "") for word in (record.status, record.cause, record.reason)]
    place = short_place(record.culprits[0]) if record.culprits else ""
    return [saved.id, record.job, *words, rank_ranges(record.culprit_ranks), place]


def _markdown(saved: "SavedIncident", is_local: bool) -> str:
    from stallwatch.postmortem.analysis import CannotAnalyze, analyze_folder
    from stallwatch.report.markdown import render_markdown

    folder = str(saved.folder)
    # The folder of an incident from another node is not opened: the same path here would hold something else.
    if not is_local:
        advice = "Only the verdict is shown. For the evidence too, run this with --state-dir on the node that has it."
        return render_markdown(saved.record, folder, problems=[advice])
    try:
        analysis = analyze_folder(saved.folder)
    except CannotAnalyze as error:
        problems = f"Only the verdict is shown, because the evidence cannot be read:\n{error}".splitlines()
        return render_markdown(saved.record, folder, problems=problems)
    problems = [f"Skipped {file}: {why}" for file, why in analysis.skipped.items()]
    return render_markdown(saved.record, folder, (analysis.incident, analysis.evidence), problems)
