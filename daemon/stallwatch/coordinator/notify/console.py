"""Announces incidents and warnings on standard error."""

import contextlib
import os
import queue
import threading

from stallwatch.coordinator.incidents import Listener
from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.incident import Document
from stallwatch.report.terminal import evidence_text, resolved_text, verdict_text, warning_text


class Console(Listener):
    """Writes from a thread of its own, so that a full pipe cannot stop the watching."""

    def __init__(self) -> None:
        self._lines: queue.Queue[str | None] = queue.Queue(1000)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def say(self, text: str | None) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(text)

    def close(self) -> None:
        self.say(None)
        self._writer.join(2)

    def on_incident(self, document: Document) -> None:
        self.say(verdict_text(IncidentRecord.from_json(document)))

    def on_saved(self, document: Document, folder: str, problem: str) -> None:
        self.say(evidence_text(IncidentRecord.from_json(document), folder, problem))

    def on_resolved(self, document: Document) -> None:
        self.say(resolved_text(IncidentRecord.from_json(document)))

    def on_warning(self, warning: Document) -> None:
        self.say(warning_text(warning["kind"], warning["job"] or "", warning["message"]))

    def _write(self) -> None:
        while (text := self._lines.get()) is not None:
            with contextlib.suppress(OSError), open(os.dup(2), "w", errors="backslashreplace") as errors:
                errors.write(text + "\n")
