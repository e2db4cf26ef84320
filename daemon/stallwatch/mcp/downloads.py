"""Copies an incident from the server in `http` into a private temporary folder, where every tool can read it."""

import shutil
import tempfile
import threading
import zipfile
import zlib
from pathlib import Path

from stallwatch.incidents import files
from stallwatch.incidents.saved import SavedIncident
from stallwatch.mcp.folders import Folders, Refused
from stallwatch.service.client import NOT_STALLWATCH
from stallwatch.service.remote_incidents import download_archive
from stallwatch.settings.schema import Settings

MAX_BYTES, MAX_FILES = 4 << 30, 200_000  # of one incident
MAX_KEPT = 4


class Downloads:
    """The latest few downloads. The folder is made on first use, and deleted when the process ends."""

    def __init__(self, folders: Folders, settings: Settings) -> None:
        self._folders, self._settings, self._lock = folders, settings, threading.Lock()
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        self._kept: dict[str, SavedIncident] = {}

    def folder_of(self, incident: SavedIncident) -> Path:
        """Downloads it, unless its record is as it was the last time. Raises the client's errors, and Refused."""
        if not files.ID.fullmatch(incident.id):
            raise Refused(NOT_STALLWATCH)
        with self._lock:
            if self._temporary is None:
                self._temporary = tempfile.TemporaryDirectory(prefix="stallwatch-mcp-")
                self._folders.roots.append(Path(self._temporary.name).resolve())
            root = Path(self._temporary.name).resolve()
            if self._kept.pop(incident.id, None) != incident:
                for name in (incident.id, *list(self._kept)[: 1 - MAX_KEPT]):
                    self._kept.pop(name, None)
                    shutil.rmtree(root / name, ignore_errors=True)
                self._unpack(incident, root)
            self._kept[incident.id] = incident
            return root / incident.id

    def _unpack(self, incident: SavedIncident, root: Path) -> None:
        with tempfile.TemporaryFile(dir=root) as file:
            download_archive(self._settings, incident, file)
            try:
                with zipfile.ZipFile(file) as archive:
                    members = [each for each in archive.infolist() if each.filename.startswith(f"{incident.id}/")]
                    if len(members) > MAX_FILES or sum(each.file_size for each in members) > MAX_BYTES:
                        raise Refused(f"incident {incident.id} is larger than {MAX_BYTES >> 30} GB")
                    archive.extractall(root, members)  # it makes no links, and drops `..` from names
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                raise Refused(f"the archive of incident {incident.id} is damaged: {error}") from None
