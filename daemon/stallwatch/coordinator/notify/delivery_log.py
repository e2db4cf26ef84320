"""Which webhook events have been delivered for each incident, so that a restart neither loses nor repeats one.

The log is the file `announced.txt` in the incident's folder, with one event on each line. An incident without that file
is from before the webhook was set, and is never announced. All functions here block on the disk.
"""

import contextlib
import fcntl
import os
from collections.abc import Collection
from typing import IO, NamedTuple

from stallwatch.incidents.files import INCIDENTS, PENDING, Store
from stallwatch.incidents.record import IncidentRecord, Status
from stallwatch.incidents.repository import read_records

OPENED, ACTION, RESOLVED = "opened", "action", "resolved"
FILE = "announced.txt"


class WebhookEvent(NamedTuple):
    """One post about an incident. A revised verdict is `opened` again, so that receivers need no new word."""

    kind: str
    revision: int = 0
    outcome: str = ""  # of the action

    def __str__(self) -> str:
        return "-".join(str(part) for part in self if part)


def undelivered(record: IncidentRecord, delivered: Collection[str]) -> list[WebhookEvent]:
    """In the order in which to post them. A verdict or an outcome that has been replaced meanwhile is left out."""
    events = [WebhookEvent(OPENED, len(record.revisions))]
    events += [WebhookEvent(ACTION, outcome=str(record.ending.outcome))] if record.ending else []
    events += [WebhookEvent(RESOLVED)] if record.status is Status.RESOLVED else []
    return [event for event in events if str(event) not in delivered]


class DeliveryLog:
    """The log of one incident. It is also the lock that keeps two processes from posting the same event."""

    def __init__(self, store: Store, name: str) -> None:
        self._path = store.folder(INCIDENTS, name) / FILE
        self._file: IO[bytes] | None = None
        self._is_released = False

    def mark_pending(self) -> None:
        with contextlib.suppress(OSError):
            self._path.touch()

    def read(self) -> set[str] | None:
        try:
            return set(self._path.read_text(errors="replace").split())
        except OSError:
            return None

    def claim(self) -> set[str] | None:
        """Takes the lock, and returns the events that are delivered. None if another process holds the lock."""
        file = self._path.open("ab", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        except OSError:
            pass  # some network file systems have no locks
        self._file = file
        if self._is_released:  # the caller gave up while the disk kept us waiting
            file.close()
        return self.read() or set()

    def add(self, event: WebhookEvent) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(f"{event}\n".encode())
            os.fsync(file.fileno())

    def release(self) -> None:
        self._is_released = True
        if self._file:
            self._file.close()


def find_undelivered(store: Store, since_unix_s: float, owns_folder: bool) -> list[IncidentRecord]:
    """The incidents since that time which still have an event to post."""
    pending = {record.id: record for record in read_records(store, PENDING)}
    if owns_folder:
        # Their coordinator may have been killed before it could create the log.
        for name in pending:
            DeliveryLog(store, name).mark_pending()
    return [
        record
        for record in {**pending, **{each.id: each for each in read_records(store)}}.values()
        if (changed_at := record.resolved_at or record.detected_at)
        and changed_at.timestamp() >= since_unix_s
        and (delivered := DeliveryLog(store, record.id).read()) is not None
        and undelivered(record, delivered)
    ]
