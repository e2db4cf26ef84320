"""Announces incidents and warnings on standard error."""

import contextlib
import os
import queue
import threading

from stallwatch.coordinator.notify.text import TextListener


class Console(TextListener):
    """The listener that prints. It writes from a thread of its own, so that a full pipe cannot stop the watching.

    `beside_job` says that standard error is also a job's log, in which a progress bar may hold the current line.
    """

    def __init__(self, beside_job: bool = False) -> None:
        self._beside_job = beside_job
        self._lines: queue.Queue[str | None] = queue.Queue(1000)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def say(self, text: str | None) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(text)

    def close(self) -> None:
        self.say(None)
        self._writer.join(2)

    def tell(self, job_id: str | None, text: str, key: str = "") -> None:
        self.say(text)

    def _write(self) -> None:
        start = "\n" if self._beside_job else ""
        while (text := self._lines.get()) is not None:
            with contextlib.suppress(OSError), open(os.dup(2), "w", errors="backslashreplace") as errors:
                errors.write(f"{start}{text}\n")
