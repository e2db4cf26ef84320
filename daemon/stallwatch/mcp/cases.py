"""Finds and diagnoses the incident, or the folder of dumps, that a tool call names."""

import os
import threading
from dataclasses import dataclass
from pathlib import Path

from stallwatch.incidents import files
from stallwatch.incidents.finding import StoredIncidents
from stallwatch.incidents.record import IncidentRecord
from stallwatch.incidents.saved import SavedIncident, read_incident, record_file
from stallwatch.mcp.downloads import Downloads
from stallwatch.mcp.folders import Folders, Refused, fingerprint
from stallwatch.postmortem.analysis import Analysis, CannotAnalyze, analyze_folder
from stallwatch.service.client import Rejected, Unreachable
from stallwatch.service.remote_incidents import find_incidents
from stallwatch.settings.schema import Settings


@dataclass(frozen=True)
class Case:
    """An incident or a folder of dumps, with its verdict and its evidence."""

    record: IncidentRecord
    analysis: Analysis

    @property
    def culprits(self) -> frozenset[int]:
        return frozenset(self.record.culprit_ranks)

    def role(self, blamed: bool) -> str | None:
        """What a reply calls ranks that the verdict blames. None for other ranks."""
        return ("candidate" if self.record.undecided else "culprit") if blamed else None


class Cases:
    """Opens cases inside the readable folders. Its methods block while they read files.

    It keeps the latest analysis, because a coding agent asks many questions about one folder.
    """

    def __init__(self, folders: Folders, settings: Settings) -> None:
        self._folders, self._settings, self._downloads = folders, settings, Downloads(folders, settings)
        self._lock = threading.Lock()
        self._latest: tuple[object, Analysis] | None = None

    def stored(self, kind: str = files.INCIDENTS) -> StoredIncidents:
        return StoredIncidents(self._folders.state_folders(), kind, self._folders.resolve, may_write=False)

    def locate(self, name: str) -> Path:
        """The folder that `name` means: a path, an incident's or a snapshot's id, a part of an id, or 'last'.

        A path is tried before a part of an id. Otherwise a folder called '1225' could not be reached.
        """
        is_path = "/" in name or name.startswith(".")
        if is_path or (name != "last" and os.path.lexists(self._folders.roots[0] / name)):
            return self.folder(name)
        if files.ID.fullmatch(name):  # a whole id can be found without reading every record
            for state_folder in self._folders.state_folders():
                if os.path.lexists(state_folder / files.INCIDENTS / name):
                    return self.folder(state_folder / files.INCIDENTS / name)
        found: dict[str, Path | SavedIncident] = {each.name: each for each in self.stored().matching(name)}
        if not found and name != "last":
            found = {each.name: each for each in self.stored(files.SNAPSHOTS).matching(name)}
        if self._settings.http and (name == "last" or not found):
            try:
                remote = find_incidents(self._settings, name)
                found = {each.id: each for each in remote if isinstance(each, SavedIncident)} | found
            except (Rejected, Unreachable):
                if not found:
                    raise
        if name == "last" and found:
            found = {max(found): found[max(found)]}
        if len(found) != 1:
            raise Refused(f"{len(found) or 'no'} incidents match {name[:100]!r}; list_incidents lists them")
        (only,) = found.values()
        return self.folder(only if isinstance(only, Path) else self._downloads.folder_of(only))

    def folder(self, path: str | Path) -> Path:
        """The readable folder, log or archive at `path`. An `incident.json` stands for its folder."""
        folder = self._folders.resolve(path)
        while folder.name == files.DOCUMENT:  # analyze_folder would read the parent, so the parent must be allowed
            folder = self._folders.resolve(folder.parent)
        if not (folder.is_dir() or folder.is_file()):
            raise Refused(
                f"{folder} is not a regular file or a folder" if folder.exists() else f"{folder} does not exist"
            )
        return folder

    def verdict(self, folder: Path) -> IncidentRecord:
        """The stored record, which can be read without the evidence. A folder that has only dumps is diagnosed."""
        return self._stored_record(folder) or self.analyze(folder).record

    def open(self, name: str) -> Case:
        """The case that `name` means. See `locate`."""
        folder = self.locate(name)
        stored, analysis = self._stored_record(folder), self.analyze(folder)
        return Case(stored or analysis.record, analysis)

    def analyze(self, folder: Path) -> Analysis:
        """Diagnoses the folder, unless it was the last one diagnosed and has not changed since."""
        self._stored_record(folder)  # refuses a damaged record, which analyze_folder would only skip
        entries = self._folders.entries(folder)
        if (folder / files.DUMPS).is_symlink() and (folder / files.DUMPS).is_dir():
            entries += self._folders.entries(self._folders.resolve(folder / files.DUMPS))
        with self._lock:
            key = folder, fingerprint(entries)
            if self._latest is None or self._latest[0] != key:
                self._latest = None  # frees the old analysis first, as two large ones may not fit in memory
                try:
                    self._latest = key, analyze_folder(folder)
                except CannotAnalyze as error:
                    raise Refused(str(error)) from None
            return self._latest[1]

    def _stored_record(self, folder: Path) -> IncidentRecord | None:
        file = record_file(folder)
        return read_incident(folder, self._folders.resolve(file)).record if file else None
