"""What the webhook has delivered, kept beside each incident so that a restart neither loses nor repeats. It blocks.

The file lists the events that were taken. That it exists says that the incident is to be announced at all.
"""

import contextlib
import fcntl
import os
from collections.abc import Collection
from typing import IO

from stallwatch.incidents.files import INCIDENTS, PENDING, Store
from stallwatch.model.incident import RESOLVED, Document, timestamp

OPENED = "opened"
FILE = "announced.txt"


def undelivered(document: Document, delivered: Collection[str]) -> list[str]:
    events = [OPENED, RESOLVED] if document["status"] == RESOLVED else [OPENED]
    return [event for event in events if event not in delivered]


class DeliveryLog:
    def __init__(self, store: Store, name: str) -> None:
        self._path = store.folder(INCIDENTS, name) / FILE
        self._file: IO[bytes] | None = None
        self._is_released = False

    def note_debt(self) -> None:
        with contextlib.suppress(OSError):
            self._path.touch()

    def read(self) -> set[str] | None:
        try:
            return set(self._path.read_text(errors="replace").split())
        except OSError:
            return None

    def claim(self) -> set[str] | None:
        """Returns the events that are delivered, or None if another process holds the claim."""
        file = self._path.open("ab", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        except OSError:
            pass  # some network file systems have no locks
        self._file = file
        if self._is_released:  # while the disk kept us waiting
            file.close()
        return self.read() or set()

    def add(self, event: str) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(f"{event}\n".encode())
            os.fsync(file.fileno())

    def release(self) -> None:
        self._is_released = True
        if self._file:
            self._file.close()


def unsettled(store: Store, since_unix_s: float, owns_folder: bool) -> list[Document]:
    """Incidents from before the webhook was set have no receipts, and stay unannounced."""
    journalled = {document["id"]: document for document in store.documents(PENDING)}
    if owns_folder:
        for name in journalled:
            DeliveryLog(store, name).note_debt()
    since = str(timestamp(since_unix_s))
    return [
        document
        for document in {**journalled, **{each["id"]: each for each in store.documents()}}.values()
        if str(document.get("resolved_at") or document.get("detected_at")) >= since
        and (delivered := DeliveryLog(store, document["id"]).read()) is not None
        and undelivered(document, delivered)
    ]
