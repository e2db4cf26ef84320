"""Asks a running agent or coordinator about past incidents, for the commands and the MCP server.

Every function raises the client's Unreachable or Rejected.
"""

from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import quote, urlencode

from stallwatch.incidents import files
from stallwatch.incidents.filters import Filter
from stallwatch.incidents.record import Status
from stallwatch.incidents.rows import in_order, row_of
from stallwatch.incidents.saved import CannotRead, SavedIncident, UnreadableIncident, matching, parse_record
from stallwatch.incidents.sums import By
from stallwatch.model.incident import Document
from stallwatch.service.client import NOT_STALLWATCH, Rejected, ask_all, download
from stallwatch.settings.schema import Settings


class RemoteIncidents(NamedTuple):
    """What the servers have sent, oldest first. The folders are on their disks."""

    readable: list[SavedIncident]
    unreadable: list[UnreadableIncident]
    left_out: int  # older ones that also match


def list_incidents(settings: Settings, wanted: Filter) -> RemoteIncidents:
    """The first release ignores the filter, so apply it again."""
    query = f"?{urlencode(wanted.given)}" if wanted.given else ""
    return _incidents_in(ask_all(settings, "GET", f"/api/incidents{query}"))


def find_incidents(settings: Settings, wanted: str) -> list[SavedIncident | UnreadableIncident]:
    """The incidents or snapshots that an id, a part of one, or 'last' selects."""
    try:
        found = _incidents_in(ask_all(settings, "GET", f"/api/incidents/{quote(wanted, safe='', errors='replace')}"))
    except Rejected:  # the first release has only the list
        found = list_incidents(settings, Filter())
    every: list[SavedIncident | UnreadableIncident] = [*found.readable, *found.unreadable]
    return list(matching(sorted(every, key=lambda each: each.id[:16]), wanted))


def download_archive(settings: Settings, incident: SavedIncident, into: IO[bytes]) -> None:
    kind = files.SNAPSHOTS if incident.record.status is Status.SNAPSHOT else files.INCIDENTS
    download(settings, f"/{kind}/{quote(incident.id, safe='', errors='replace')}/archive", into)


def ask_summary(settings: Settings, wanted: Filter, by: By) -> list[Document]:
    answers = ask_all(settings, "GET", f"/api/summary?{urlencode({**wanted.given, 'by': by.value})}")
    by_folder = _lists_in(answers, "summary")
    if len(by_folder) > 1:
        raise Rejected("several processes with different state folders have answered; give --state-dir or --http")
    return next(iter(by_folder.values()))


def ask_warnings(settings: Settings) -> list[Document]:
    return [
        each for listed in _lists_in(ask_all(settings, "GET", "/api/warnings"), "warnings").values() for each in listed
    ]


def _lists_in(answers: list[Any], key: str) -> dict[object, list[Document]]:
    """Each answer's list, by its state folder if it names one."""
    try:
        return {str(each.get("folder", n)): [dict(item) for item in each[key]] for n, each in enumerate(answers)}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise Rejected(NOT_STALLWATCH) from None


def _incidents_in(answers: list[Any]) -> RemoteIncidents:
    try:
        listed = {x["id"]: (Path(each["folder"], x["id"]), x) for each in answers for x in each["incidents"]}
        left_out = sum(max(0, each.get("total", 0) - len(each["incidents"])) for each in answers)
    except (KeyError, TypeError):
        raise Rejected(NOT_STALLWATCH) from None
    found = RemoteIncidents([], [], left_out)
    for name, (folder, written) in listed.items():
        try:
            found.readable.append(SavedIncident(name, folder, parse_record(written, f"incident {name}"), written))
        except CannotRead as error:
            found.unreadable.append(UnreadableIncident(name, folder, str(error)))
    found.readable.sort(key=lambda each: in_order(row_of(each.record)))
    return found
