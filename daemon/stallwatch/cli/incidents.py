"""`stallwatch incidents` lists past incidents, and `stallwatch incidents show` prints one."""

import json
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from stallwatch.cli import stored
from stallwatch.cli.api import asking
from stallwatch.cli.fetch import fetch
from stallwatch.cli.options import Config, Http, IncidentId, IncidentsOptions, Json, StateDir, fail
from stallwatch.model.incident import Document
from stallwatch.model.text import listed

if TYPE_CHECKING:
    from stallwatch.incidents.filters import Filter
    from stallwatch.incidents.rows import Row
    from stallwatch.incidents.saved import SavedIncident, UnreadableIncident
    from stallwatch.settings.schema import Settings

incidents = typer.Typer(
    help="List or show incidents: the hangs and other faults that stallwatch has found.\n\n"
    "They are read from the state folder. With --http, or if there is no state folder here, a running stallwatch is "
    "asked for them."
)


@incidents.callback(invoke_without_command=True)
def list_incidents(
    context: typer.Context,
    job: stored.Job = None,
    node: stored.Node = None,
    cause: stored.CauseWord = None,
    since: stored.Since = None,
    team: stored.Team = None,
    bug: stored.Bug = None,
    search: stored.Search = None,
    as_json: Json = False,
    state_dir: StateDir = None,
    http: Http = None,
    config: Config = None,
) -> None:
    """List past incidents, newest last."""
    wanted = stored.filter_from(job=job, node=node, cause=cause, since=since, team=team, bug=bug, search=search)
    if context.invoked_subcommand:
        if wanted.given:
            fail(f"--{min(wanted.given)} filters the list, and cannot be given with `{context.invoked_subcommand}`")
        context.obj = IncidentsOptions(state_dir, http, config, as_json)
        return
    from stallwatch.report.terminal import table

    settings, asks_server = stored.source_of(state_dir, http, config)
    rows, documents, unreadable = (_list_from_server if asks_server else _list_from_folder)(settings, wanted)
    stored.report_unreadable(unreadable)
    if as_json:
        print(json.dumps({"incidents": list(documents)}, indent=1))
    elif rows:
        print("\n".join(table([["ID", "JOB", "STATUS", "CAUSE", "REASON", "RANKS", "NODE", "PLACE"], *_cells(rows)])))
    else:
        print("No incident matches." if wanted.given else "No readable incidents." if unreadable else "No incidents.")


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
    """Show one incident or snapshot: its verdict, its evidence, its cost, and what has happened since."""
    from stallwatch.report.terminal import account_text, evidence_text, history_text, verdict_text

    outer: IncidentsOptions = context.obj
    as_json = as_json or outer.as_json
    if as_json and markdown:
        fail("give either --json or --markdown, not both")
    settings, asks_server = stored.source_of(state_dir or outer.state_dir, http or outer.http, config or outer.config)
    saved, is_local = _find(settings, asks_server, incident), not (asks_server and settings.http)
    if as_json:
        print(json.dumps(saved.written, indent=1))
    elif markdown:
        print(_markdown(saved, is_local), end="")
    else:
        record = saved.record
        print(verdict_text(record), evidence_text(record, str(saved.folder)), account_text(record), sep="\n")
        print(history_text(record))


class _Listed(NamedTuple):
    rows: list["Row"]
    documents: Iterable[Document]  # of the same incidents, read only if they are wanted
    unreadable: list["UnreadableIncident"]


def _list_from_folder(settings: "Settings", wanted: "Filter") -> _Listed:
    found = stored.read_state_folder(settings)
    rows = [row for row in wanted.apply(found.rows, time.time()) if not row.is_pruned]
    documents = (saved.written for row in rows if (saved := _read(found.folder_of(row.id))))
    return _Listed(rows, documents, found.unreadable)


def _list_from_server(settings: "Settings", wanted: "Filter") -> _Listed:
    from stallwatch.incidents.rows import row_of
    from stallwatch.service.remote_incidents import list_incidents

    with asking():
        found = list_incidents(settings, wanted)
    if found.left_out:
        print(f"stallwatch: {found.left_out:,} older ones are left out; narrow the list with a filter", file=sys.stderr)
    written = {saved.id: saved.written for saved in found.readable}
    rows = wanted.apply((row_of(saved.record) for saved in found.readable), time.time())
    return _Listed(rows, (written[row.id] for row in rows), found.unreadable)


def _find(settings: "Settings", asks_server: bool, wanted: str) -> "SavedIncident":
    """An incident, or else a snapshot."""
    from stallwatch.incidents.files import SNAPSHOTS
    from stallwatch.incidents.saved import UnreadableIncident

    matches: Sequence[SavedIncident | UnreadableIncident | Path]
    if asks_server:
        from stallwatch.service.remote_incidents import find_incidents

        with asking():
            matches = find_incidents(settings, wanted)
    else:
        matches = stored.read_state_folder(settings).matching(wanted)
        if not matches and wanted != "last":
            matches = stored.read_state_folder(settings, SNAPSHOTS).matching(wanted)
    if len(matches) != 1:
        fail(f"{len(matches) or 'no'} incidents match {wanted!r}; `stallwatch incidents` lists them", 1)
    if isinstance(found := matches[0], UnreadableIncident):
        fail(found.problem)
    return (_read(found) or fail(f"{found} has just been deleted", 1)) if isinstance(found, Path) else found


def _read(folder: Path) -> "SavedIncident | None":
    """None if it was pruned since it was listed."""
    from stallwatch.incidents.saved import CannotRead, read_incident, record_file

    try:
        return read_incident(folder, file) if (file := record_file(folder)) else None
    except CannotRead as error:
        fail(str(error))


def _cells(rows: list["Row"]) -> Iterable[list[str]]:
    from stallwatch.incidents.state import STATE_TEXTS

    return ([x.id, x.job, STATE_TEXTS[x.state], x.cause, x.reason, x.ranks, listed(x.nodes, 2), x.place] for x in rows)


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


incidents.command()(fetch)
