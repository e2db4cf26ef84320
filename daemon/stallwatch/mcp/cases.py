"""Opens what an agent names: an incident, or a folder of dumps."""

import os
import threading
from dataclasses import dataclass
from pathlib import Path

from stallwatch.incidents import files as store
from stallwatch.mcp.documents import Saved, checked, document_file, matching, read_incident, saved_incidents
from stallwatch.mcp.folders import Folders, Refused, fingerprint
from stallwatch.model.incident import Document
from stallwatch.postmortem.analysis import Analysis, CannotAnalyze, analyze_folder


@dataclass(frozen=True)
class Case:
    document: Document
    analysis: Analysis

    @property
    def culprits(self) -> frozenset[int]:
        return frozenset(culprit["rank"] for culprit in self.document["culprits"])

    def role(self, blamed: bool) -> str | None:
        return ("candidate" if self.document["undecided"] else "culprit") if blamed else None


class Cases:
    """Keeps the latest analysis, since an agent asks many questions about one folder. Methods block."""

    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._lock = threading.Lock()
        self._latest: tuple[object, Analysis] | None = None

    def incidents(self) -> list[Saved]:
        return saved_incidents(self._folders.state_folders(), self._folders.resolve)

    def locate(self, name: str) -> Path:
        """A whole name beats a part of an id, so a folder called '1225' can be reached."""
        is_path = "/" in name or name.startswith(".")
        if is_path or (name != "last" and os.path.lexists(self._folders.roots[0] / name)):
            return self.folder(name)
        if store.ID.fullmatch(name):  # spares reading every other document
            for state in self._folders.state_folders():
                if os.path.lexists(state / store.INCIDENTS / name):
                    return self.folder(state / store.INCIDENTS / name)
        found = matching(self.incidents(), name)
        if len(found) != 1:
            raise Refused(f"{len(found) or 'no'} incidents match {name[:100]!r}; list_incidents lists them")
        return self.folder(found[0].folder)

    def folder(self, path: str | Path) -> Path:
        folder = self._folders.resolve(path)
        while folder.name == store.DOCUMENT:  # the analysis takes that name to mean its parent
            folder = self._folders.resolve(folder.parent)
        if not folder.is_dir():
            raise Refused(f"{folder} is not a folder" if folder.exists() else f"{folder} does not exist")
        return folder

    def verdict(self, folder: Path) -> Document:
        """As it was announced, which needs no evidence. Plain dumps are diagnosed."""
        return self._announced(folder) or self.diagnosed(folder).document

    def open(self, name: str) -> Case:
        folder = self.locate(name)
        announced, case = self._announced(folder), self.diagnosed(folder)
        return Case(announced or case.document, case.analysis)

    def diagnosed(self, folder: Path) -> Case:
        self._announced(folder)  # the analysis would read it without limits, and pass over damage
        files = self._folders.entries(folder)
        if (folder / store.DUMPS).is_dir():
            files += self._folders.entries(self._folders.resolve(folder / store.DUMPS))
        with self._lock:
            state = folder, fingerprint(files)
            if self._latest is None or self._latest[0] != state:
                self._latest = None  # two large analyses need not fit in memory at once
                try:
                    self._latest = state, analyze_folder(folder)
                except CannotAnalyze as error:
                    raise Refused(str(error)) from None
            analysis = self._latest[1]
        return Case(checked(analysis.document, folder), analysis)

    def _announced(self, folder: Path) -> Document | None:
        file = document_file(folder)
        return read_incident(folder, self._folders.resolve(file)).document if file else None
