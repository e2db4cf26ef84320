"""The lists of incidents, sums and warnings. They come from the readable folders, and from the server in `http`."""

import time
from collections.abc import Sequence

from stallwatch.incidents import files
from stallwatch.incidents.filters import Filter
from stallwatch.incidents.logs import read_log
from stallwatch.incidents.record import WarningRecord
from stallwatch.incidents.rows import Row, row_of
from stallwatch.incidents.saved import UnreadableIncident
from stallwatch.incidents.sums import By, summarise
from stallwatch.mcp.cases import Cases
from stallwatch.mcp.folders import Folders, ForbiddenPath
from stallwatch.model.incident import Document, timestamp
from stallwatch.service import remote_incidents
from stallwatch.service.client import Rejected, Unreachable
from stallwatch.settings.schema import Settings

Reply = tuple[Document, Sequence[Document]]  # the single values, and the list
_FIELDS = ("id", "job", "status", "state", "cause", "reason", "summary", "user", "team", "fingerprint", "nodes")


class History:
    """If the server does not answer, a reply has what the folders hold, and says so in `server_problem`."""

    def __init__(self, folders: Folders, cases: Cases, settings: Settings) -> None:
        self._folders, self._cases, self._settings = folders, cases, settings

    def incidents(self, wanted: Filter) -> Reply:
        """Newest first."""
        stored, head = self._cases.stored(), {}
        found = stored.listed(wanted.apply(stored.rows, time.time()))
        if self._settings.http:
            try:
                remote = remote_incidents.list_incidents(self._settings, wanted)
                rows = wanted.apply((row_of(each.record) for each in remote.readable), time.time())
                every: list[Row | UnreadableIncident] = [*found, *rows, *remote.unreadable]
                found = sorted({each.id: each for each in every}.values(), key=lambda each: each.id[:16])
                head = {"note": f"The server left out {remote.left_out:,} older ones."} if remote.left_out else {}
            except (Rejected, Unreachable) as error:
                head = {"server_problem": str(error)}
        return head, [_listed(each) for each in reversed(found)]

    def summary(self, wanted: Filter, by: By) -> Reply:
        """The server's sums, or else those of the folders. Adding both could count an incident twice."""
        head = {}
        if self._settings.http:
            try:
                return {"source": "server"}, remote_incidents.ask_summary(self._settings, wanted, by)
            except (Rejected, Unreachable) as error:
                head = {"server_problem": str(error)}
        return {"source": "folders", **head}, summarise(wanted.apply(self._cases.stored().rows, time.time()), by)

    def warnings(self, job: str | None) -> Reply:
        """Newest first."""
        found: list[Document] = []
        head = {}
        for folder in self._folders.state_folders():
            try:
                log = folder / files.WARNINGS
                self._folders.resolve(log.with_suffix(".jsonl.1"))
                found += (each.to_json() for each in read_log(self._folders.resolve(log), WarningRecord))
            except ForbiddenPath:
                continue
        if self._settings.http:
            try:
                found += remote_incidents.ask_warnings(self._settings)
            except (Rejected, Unreachable) as error:
                head = {"server_problem": str(error)}
        distinct = {repr(sorted(x.items())): x for x in found if not job or job in (x.get("job"), x.get("job_id"))}
        return head, sorted(distinct.values(), key=lambda each: str(each.get("time")), reverse=True)


def _listed(found: Row | UnreadableIncident) -> Document:
    if isinstance(found, UnreadableIncident):
        return {"id": found.id, "problem": found.problem}
    return {
        **{name: getattr(found, name) or None for name in _FIELDS},
        "proven": found.proven,
        "detected_at": timestamp(found.at),
        "candidate_ranks" if found.undecided else "culprit_ranks": found.ranks,
    }
