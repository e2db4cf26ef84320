"""Announces incidents and warnings on standard error."""

import contextlib
import os
import queue
import threading

from stallwatch.coordinator.notify.listener import Listener
from stallwatch.incidents.record import ActionRecord, IncidentRecord, Outcome, WarningRecord
from stallwatch.report.terminal import (
    action_text,
    evidence_text,
    resolved_text,
    revision_text,
    verdict_text,
    warning_text,
)


class Console(Listener):
    """The listener that prints. It writes from a thread of its own, so that a full pipe cannot stop the watching."""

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

    def on_incident(self, record: IncidentRecord) -> None:
        self.say(revision_text(record) if record.revisions else verdict_text(record))

    def on_saved(self, record: IncidentRecord, folder: str, problem: str) -> None:
        self.say(evidence_text(record, folder, problem))

    def on_action(self, record: IncidentRecord, action: ActionRecord) -> None:
        if action.outcome is not Outcome.DONE:  # the announcement of its start has said enough
            self.say(action_text(record, action))

    def on_resolved(self, record: IncidentRecord) -> None:
        self.say(resolved_text(record))

    def on_warning(self, warning: WarningRecord) -> None:
        self.say(warning_text(warning.kind.value, warning.job or "", warning.message))

    def _write(self) -> None:
        while (text := self._lines.get()) is not None:
            with contextlib.suppress(OSError), open(os.dup(2), "w", errors="backslashreplace") as errors:
                errors.write(text + "\n")
