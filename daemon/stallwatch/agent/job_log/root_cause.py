"""Makes the end of a failed job's log name the right rank.

torchrun calls the first rank that it sees exit the "Root Cause", and that is often one that was only waiting.
"""

import contextlib
import logging
import signal
import time
from typing import NamedTuple
from weakref import WeakKeyDictionary

from stallwatch.agent.job_log.error_file import ErrorFile
from stallwatch.agent.ranks.state import Rank
from stallwatch.model.cluster import ShortVerdict
from stallwatch.model.evidence import Exit
from stallwatch.model.frames import user_frame
from stallwatch.model.text import printable, signal_name
from stallwatch.model.vocabulary import ENDING_SIGNALS
from stallwatch.runtime.supervisor import Supervisor
from stallwatch.runtime.worker import Worker

log = logging.getLogger(__name__)

OPEN_S = 30.0
WRITE_S = 1.0  # an abort waits for it
MAX_KEPT_VERDICTS = 8


class _Cause(NamedTuple):
    text: str
    blames_the_rank: bool


class RootCauses:
    """Writes a rank's error file when we end the rank, or after its death. A running rank never gets one."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.latest_verdicts: dict[str, str] = {}  # by job id, of incidents that are not resolved
        self._disk = supervisor.add_worker(Worker("error_file_disk", threads=4))
        self._files: WeakKeyDictionary[Rank, ErrorFile] = WeakKeyDictionary()
        self._verdicts: WeakKeyDictionary[Rank, _Cause] = WeakKeyDictionary()

    async def open(self, rank: Rank, path: str) -> None:
        try:
            file = await self._disk.run(lambda: ErrorFile(rank.process.pid, rank.process.uid, path), OPEN_S)
        except OSError as error:
            log.debug("cannot open the folder of the error file of %s: %s", rank, printable(str(error)))
        else:
            if rank.exit is None:
                self._files[rank] = file

    def keep(self, verdict: ShortVerdict, ranks: list[Rank]) -> None:
        for rank in ranks:
            self._verdicts.pop(rank, None)
            self.latest_verdicts.pop(rank.identity.job_id, None)
            if verdict.text:
                self._verdicts[rank] = _Cause(verdict.text, rank.process.key in verdict.blamed)
                self.latest_verdicts[rank.identity.job_id] = verdict.text
        self.latest_verdicts = dict(list(self.latest_verdicts.items())[-MAX_KEPT_VERDICTS:])

    async def before_abort(self, rank: Rank) -> None:
        await self._write(rank, self._verdicts.get(rank))

    async def after_exit(self, rank: Rank, end: Exit) -> None:
        cause = self._verdicts.get(rank) or _own_cause(rank, end)
        await self._write(rank, cause if has_failed(rank, end) else None)

    async def _write(self, rank: Rank, cause: _Cause | None) -> None:
        if (file := self._files.pop(rank, None)) and cause:
            # torchrun compares whole seconds, and dates a rank without a file to when it saw the exit.
            at = time.time() - (rank.still_s + 1 if cause.blames_the_rank else 0)
            with contextlib.suppress(OSError):
                await self._disk.run(lambda: file.write(cause.text, at), WRITE_S)


def has_failed(rank: Rank, end: Exit) -> bool:
    """Where the kernel has not told us the status, the rank's last heartbeat decides."""
    return end.code != 0 if end != Exit() else rank.heartbeat.phase.is_active or rank.heartbeat.failure is not None


def _own_cause(rank: Rank, end: Exit) -> _Cause | None:
    """What the agent knows of a death by itself. torchrun reads the file sooner than a verdict could come."""
    failure = rank.heartbeat.failure
    if failure and failure.uncaught and not (failure.from_peer or rank.heartbeat.told_to_end):
        frame = user_frame(failure.frames)
        what = f"raised {failure.type}{f' at {frame.file}:{frame.line}' if frame else ''}: {failure.message[:300]}"
    # A watchdog aborts the ranks that wait, so SIGABRT says nothing about who is to blame.
    elif end.signal > 0 and end.signal not in (*ENDING_SIGNALS, signal.SIGABRT) and not (failure or rank.told_to_end):
        frame = rank.last_place
        what = f"was killed by {signal_name(end.signal)}"
        what += f". It was last seen at {frame.file}:{frame.line}" if frame else ""
    else:
        return None
    return _Cause(printable(f"stallwatch: {rank} {what}"), blames_the_rank=True)
