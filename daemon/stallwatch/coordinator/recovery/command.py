"""Runs the operator's own command, once for each incident that is acted on.

The command outlives a coordinator that is killed. So a small shell around it writes a file when it starts, and its exit
status when it ends. A later coordinator reads that file, and does not run the command again.
"""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
from functools import partial
from pathlib import Path

from stallwatch.coordinator.jobs.attempt import JobAttempt
from stallwatch.coordinator.recovery.actuator import Actuator, Result
from stallwatch.incidents.files import INCIDENTS, Store
from stallwatch.incidents.record import IncidentRecord
from stallwatch.incidents.repository import BRIEF_S
from stallwatch.model.recovery import ActionKind, Outcome
from stallwatch.model.text import duration
from stallwatch.runtime.worker import Worker
from stallwatch.settings.recovery import RecoverySettings

STATUS_FILE = "command-status.txt"
_WRAPPER = 'true >"$1"; /bin/sh -c "$2"; status=$?; echo $status >"$1"; exit $status'
_POLL_S = 0.05
_STDERR = 2


class OperatorCommand(Actuator):
    """The actuator behind the setting `recovery.command`."""

    kind = ActionKind.COMMAND

    def __init__(self, settings: RecoverySettings, store: Store, disk: Worker) -> None:
        self._command, self._timeout_s = settings.command, settings.command_timeout
        self._store, self._disk = store, disk

    def applies(self, record: IncidentRecord, job: JobAttempt | None) -> bool:
        return True

    async def apply(self, record: IncidentRecord, job: JobAttempt | None) -> Result:
        file = self._store.folder(INCIDENTS, record.id).absolute() / STATUS_FILE
        if await self._read(file) is not None:
            try:
                return _result(await asyncio.wait_for(self._status_in(file), self._timeout_s))
            except asyncio.TimeoutError:
                return Result(Outcome.FAILED, "stallwatch was restarted while it ran. It is not run again.")
        try:
            child = self._start(record, file)
        except (OSError, ValueError) as error:
            return Result(Outcome.FAILED, f"It cannot be started: {error}.")
        try:
            return _result(await asyncio.wait_for(_status_of(child), self._timeout_s))
        except asyncio.TimeoutError:
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
            return Result(Outcome.FAILED, f"It was killed after {duration(self._timeout_s)}.")

    def _start(self, record: IncidentRecord, file: Path) -> subprocess.Popen[bytes]:
        # Not a pipe, which would give the command half of its input if we were killed.
        with open(os.memfd_create("incident"), "w+b") as document:
            document.write(json.dumps(record.to_json()).encode() + b"\n")
            document.seek(0)
            # Under `stallwatch run`, standard output is the job's own.
            command = ["/bin/sh", "-c", _WRAPPER, "stallwatch", str(file), self._command]
            unblock = partial(signal.pthread_sigmask, signal.SIG_SETMASK, ())  # `stallwatch run` blocks every signal
            return subprocess.Popen(command, stdin=document, stdout=_STDERR, start_new_session=True, preexec_fn=unblock)

    async def _read(self, file: Path) -> str | None:
        try:
            return (await self._disk.run(lambda: file.read_text(errors="replace"), BRIEF_S)).strip()
        except OSError:
            return None

    async def _status_in(self, file: Path) -> int:
        while not (text := await self._read(file) or "").isdecimal():
            await asyncio.sleep(10 * _POLL_S)
        return int(text[:4])


async def _status_of(child: subprocess.Popen[bytes]) -> int:
    """asyncio's own subprocesses are killed when their loop ends, and this one must not be."""
    while (status := child.poll()) is None:
        await asyncio.sleep(_POLL_S)
    return status


def _result(status: int) -> Result:
    return Result(Outcome.FAILED if status else Outcome.DONE, f"Its exit status was {status}.")
