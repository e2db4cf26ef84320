"""`stallwatch incidents fetch` copies the dumps that were left on the nodes into an incident's folder."""

import json
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from stallwatch.cli.api import asking, call
from stallwatch.cli.options import Config, Http, IncidentId, IncidentsOptions, Json, fail, settings_from
from stallwatch.model.text import counted, printable


def fetch(
    context: typer.Context,
    incident: IncidentId,
    ranks: Annotated[str, typer.Option(metavar="0,8-15", help="The ranks whose dumps to fetch (default: all).")] = "",
    output: Annotated[
        Path | None, typer.Option(metavar="FILE.zip", help="Then download the whole incident to this new file.")
    ] = None,
    as_json: Json = False,
    http: Http = None,
    config: Config = None,
) -> None:
    """Copy an incident's remaining dumps from the nodes to the coordinator, and with --output to this machine.

    A dump is PyTorch's log of a rank's recent collectives. In a large job, most dumps stay on their nodes at first.
    """
    outer: IncidentsOptions = context.obj
    http, config, fetched = http or outer.http, config or outer.config, 0
    while True:  # the coordinator fetches only a limited number for each request
        path = f"/api/incidents/{quote(incident, safe='')}/fetch?ranks={quote(ranks, safe='')}"
        result = call("POST", path, http=http, config=config)
        incident, fetched = result["id"], fetched + result["fetched"]
        if not (result["remaining"] and result["fetched"]):
            break
    if output:
        _download(incident, output, http, config)
    if as_json or outer.as_json:
        print(json.dumps({**result, "fetched": fetched}, indent=1))
    else:
        held = f"{result['dumps']:,} of {result['world_size']:,} ranks"
        print(
            printable(f"Fetched {counted(fetched, 'dump')}. {result['folder']}/dumps/ now holds the dumps of {held}.")
        )
        how = "To copy the incident to this machine, add --output FILE.zip."
        print(printable(f"Saved the incident as {output}. `stallwatch analyze` reads it.") if output else how)
    if result["problem"] or result["missing"]:
        fail(result["problem"] or f"no connected node has a dump of these ranks: {result['missing']}", 1)


def _download(incident: str, output: Path, http: str | None, config: Path | None) -> None:
    from stallwatch.service.client import download

    settings = settings_from(config, http=http)
    try:
        file = output.open("xb")
    except OSError as error:
        fail(f"cannot create {output}: {error.strerror}")
    try:
        with file, asking():
            download(settings, f"/incidents/{quote(incident, safe='')}/archive", file)
    except BaseException:
        output.unlink()
        raise
