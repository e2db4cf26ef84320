"""stallwatch incidents"""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stallwatch.cli.api import call_all
from stallwatch.cli.options import Config, Http, IncidentId, IncidentsOptions, Json, StateDir, fail, settings_from
from stallwatch.model.ranks import rank_ranges
from stallwatch.model.text import printable
from stallwatch.report.terminal import evidence_text, place, table, verdict_text

if TYPE_CHECKING:
    from stallwatch.mcp.documents import Saved

incidents = typer.Typer(help="List past incidents, or show one.")


def _load(state_dir: Path | None, http: str | None, config: Path | None) -> tuple[list["Saved"], bool]:
    """From a running stallwatch if one is named, or if there is no state folder here.

    Also says whether their folders are on this node. A path from another node means nothing here, so it is not opened.
    """
    from stallwatch.mcp.documents import saved_incidents
    from stallwatch.mcp.folders import Refused
    from stallwatch.service.sockets import api_sockets

    settings = settings_from(config, state_dir=state_dir, http=http)
    if state_dir and not http and not state_dir.is_dir():
        fail(f"{state_dir} is not a folder")
    if http or (not state_dir and not settings.state_dir.is_dir() and (settings.http or api_sockets())):
        answers = call_all("GET", "/api/incidents", http=http, config=config)
        known = [saved for answer in answers for saved in _answered(answer)]
        return sorted(known, key=lambda saved: saved.order), not settings.http
    try:
        return saved_incidents([settings.state_dir]), True
    except Refused as error:
        fail(str(error))


def _answered(answer: Any) -> list["Saved"]:
    from stallwatch.mcp.documents import Saved, checked
    from stallwatch.mcp.folders import Refused

    try:
        found = [(each["id"], Path(answer["folder"], each["id"]), each) for each in answer["incidents"]]
    except (KeyError, TypeError):
        fail("what answered is not stallwatch", 1)
    known = []
    for name, folder, written in found:
        try:
            known.append(Saved(name, folder, written, checked(written, f"incident {name}")))
        except Refused as error:
            known.append(Saved(name, folder, problem=str(error)))
    return known


@incidents.callback(invoke_without_command=True)
def list_incidents(
    context: typer.Context, as_json: Json = False, state_dir: StateDir = None, http: Http = None, config: Config = None
) -> None:
    """List past incidents, newest last."""
    if context.invoked_subcommand:
        context.obj = IncidentsOptions(state_dir, http, config, as_json)
        return
    known, _ = _load(state_dir, http, config)
    for saved in known:
        if saved.problem:
            print(printable(f"stallwatch: {saved.problem}"), file=sys.stderr)
    sound = [saved for saved in known if not saved.problem]
    if as_json:
        print(json.dumps({"incidents": [saved.written for saved in sound]}, indent=1))
        return
    rows = [
        [
            saved.id,
            *(saved.document[key] or "" for key in ("job", "status", "cause", "reason")),
            rank_ranges(culprit["rank"] for culprit in saved.document["culprits"]),
            place(next(iter(saved.document["culprits"]), {})),
        ]
        for saved in sound
    ]
    if rows:
        print("\n".join(table([["ID", "JOB", "STATUS", "CAUSE", "REASON", "RANKS", "PLACE"], *rows])))
    else:
        print("No readable incidents." if known else "No incidents.")


@incidents.command()
def show(
    context: typer.Context,
    incident: IncidentId,
    as_json: Json = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print a brief for a ticket or a chat.")] = False,
    state_dir: StateDir = None,
    http: Http = None,
    config: Config = None,
) -> None:
    """Show one incident's verdict."""
    from stallwatch.mcp.documents import matching

    outer: IncidentsOptions = context.obj
    as_json = as_json or outer.as_json
    if as_json and markdown:
        fail("--json and --markdown ask for different outputs")
    known, is_local = _load(state_dir or outer.state_dir, http or outer.http, config or outer.config)
    found = matching(known, incident)
    if len(found) != 1:
        fail(f"{len(found) or 'no'} incidents match {incident!r}; `stallwatch incidents` lists them", 1)
    saved = found[0]
    if saved.problem:
        fail(saved.problem)
    if as_json:
        print(json.dumps(saved.written, indent=1))
    elif markdown:
        print(_brief(saved, is_local), end="")
    else:
        print(f"{verdict_text(saved.document)}\n{evidence_text(saved.document, str(saved.folder))}")


def _brief(saved: "Saved", is_local: bool) -> str:
    from stallwatch.postmortem.analysis import CannotAnalyze, analyze_folder
    from stallwatch.report.markdown import render_brief

    found, problems = (
        None,
        ["This is the verdict alone. For the evidence too, use --state-dir on the node that has it."],
    )
    if is_local:
        try:
            analysis = analyze_folder(saved.folder)
            found = analysis.incident, analysis.evidence
            problems = [f"Skipped {file}: {why}" for file, why in analysis.skipped.items()]
        except CannotAnalyze as error:
            problems = f"This is the verdict alone: {error}".splitlines()
    return render_brief(saved.document, str(saved.folder), found, problems)
