"""Finds and diagnoses the incident, or the folder of dumps, that a tool call names."""

import os
import threading
from dataclasses import dataclass
from pathlib import Path

from stallwatch.incidents import files
from stallwatch.incidents.record import IncidentRecord
from stallwatch.incidents.saved import FoundIncident, find_incidents, matching, read_incident, record_file
from stallwatch.mcp.folders import Folders, Refused, fingerprint
from stallwatch.postmortem.analysis import Analysis, CannotAnalyze, analyze_folder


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

    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._lock = threading.Lock()
        self._latest: tuple[object, Analysis] | None = None

    def incidents(self) -> list[FoundIncident]:
        """Every saved incident, oldest first."""
        return find_incidents(self._folders.state_folders(), self._folders.resolve)

    def locate(self, name: str) -> Path:
        """The folder that `name` means: a path, an incident's id, a part of an id, or 'last'.

        A path is tried before a part of an id. Otherwise a folder called '1225' could not be reached.
        """
        is_path = "/" in name or name.startswith(".")
        if is_path or (name != "last" and os.path.lexists(self._folders.roots[0] / name)):
            return self.folder(name)
        if files.ID.fullmatch(name):  # a whole id can be found without reading every record
            for state_folder in self._folders.state_folders():
                if os.path.lexists(state_folder / files.INCIDENTS / name):
                    return self.folder(state_folder / files.INCIDENTS / name)
        found = matching(self.incidents(), name)
        if len(found) != 1:
            raise Refused(f"{len(found) or 'no'} incidents match {name[:100]!r}; list_incidents lists them")
        return self.folder(found[0].folder)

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
