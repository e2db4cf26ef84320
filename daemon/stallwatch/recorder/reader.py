"""Has dumps decoded in a worker process, so that a damaged or hostile dump can harm only that process."""

from __future__ import annotations

import contextlib
import fcntl
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stallwatch.model.collectives import shared_numbers
from stallwatch.recorder import worker
from stallwatch.recorder.decode import BadDump
from stallwatch.recorder.numbering import Numbering
from stallwatch.recorder.table import Table

if TYPE_CHECKING:  # slow to import, and not needed for saved dumps
    from stallwatch.model.heartbeat import Heartbeat, RawDump

MAX_WORKERS = 4
_PIPE_BYTES = 1 << 19
_START = "import sys; sys.path.append(sys.argv[1]); from stallwatch.recorder.worker import main; main()"


class DumpReader:
    """The client of one worker process.

    The worker starts on first use, and again after a crash. Calls block, and run one at a time. They raise BadDump for
    a dump that cannot be read.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def tabulate(self, blobs: Sequence[bytes]) -> list[Table]:
        """A table for each saved dump."""
        return list(self._ask("tabulate", list(blobs), None)[0])

    def tabulate_rank(
        self, dumps: Sequence[RawDump], beat: Heartbeat, known: Numbering
    ) -> tuple[list[Table], Numbering]:
        """Tables for a live rank's dumps. `beat` came with them, and `known` is what the last call returned."""
        tables, numbering = self._ask("tabulate", *_of_rank(dumps, beat, known))
        return tables, Numbering(*numbering)

    def export(self, dumps: Sequence[RawDump], beat: Heartbeat, known: Numbering) -> bytes:
        """A live rank's dumps as one pickle that torchfrtrace can read."""
        rows = [
            (group.name, group.backend, group.description, [(x.start, x.stop, x.step) for x in group.members.runs])
            for group in beat.groups
        ]
        return bytes(self._ask("export", *_of_rank(dumps, beat, known), rows, _former_ids(beat))[0])

    def start(self) -> None:
        """Lets the worker load its modules before it is needed."""
        with self._lock:
            self._running()

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(OSError), process:
                process.kill()

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START, str(Path(__file__).parents[2])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # so that Ctrl-C does not reach it; it ends when its pipe closes
            )
            _widen_pipes(self._process)
        return self._process

    def _ask(self, *request: Any) -> Any:
        with self._lock:
            process = self._running()
            assert process.stdin and process.stdout
            try:
                worker.send(process.stdin, request)
                problem, result = worker.receive(process.stdout)
            except (EOFError, ValueError, OSError):
                self._stop()
                raise BadDump("reading it crashed, or took far longer than a real dump of its size needs") from None
        if problem:
            raise BadDump(problem)
        return result


class DumpReaders:
    """A reader for each core, for threads to share."""

    def __init__(self) -> None:
        self._all = [DumpReader() for _ in range(min(MAX_WORKERS, len(os.sched_getaffinity(0))))]
        self._idle = deque(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def start(self) -> None:
        with contextlib.suppress(OSError):  # it is tried again, and reported, with the first dump
            for reader in self._all:
                reader.start()

    def tabulate(self, data: bytes) -> Table:
        """At most as many threads as there are readers may call this at once."""
        reader = self._idle.pop()
        try:
            return reader.tabulate([data])[0]
        finally:
            self._idle.append(reader)

    def close(self) -> None:
        for reader in self._all:
            reader.close()


def _widen_pipes(process: subprocess.Popen[bytes]) -> None:
    """Lets a usual dump, and its table, pass in one write. The kernel refuses once a user has too much in pipes."""
    for pipe in filter(None, (process.stdin, process.stdout)):
        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def _of_rank(dumps: Sequence[RawDump], beat: Heartbeat, known: Numbering) -> tuple[list[bytes], tuple[Any, ...]]:
    backends = [dump.backend for dump in dumps]
    shared = shared_numbers(beat.groups)
    return [dump.data for dump in dumps], (backends, shared, _former_ids(beat), tuple(known))


def _former_ids(beat: Heartbeat) -> dict[str, int]:
    return {status.backend: status.id for status in beat.former_lanes}
