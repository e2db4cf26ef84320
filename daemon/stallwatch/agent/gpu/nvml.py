"""Runs the worker process that reads NVML, NVIDIA's management library, and passes on its messages."""

import asyncio
import json
import logging
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stallwatch.model.text import printable

log = logging.getLogger(__name__)

WORKER = Path(__file__).with_name("worker.py")
REPLACE_AFTER = 4  # times stale_after
MIN_REPLACE_AFTER_S = 5.0
ABSENT_RETRY_S = 60.0  # on Kubernetes the driver may be installed after the agent starts
MAX_RETRY_S = 600.0
EXIT_POLL_S, MAX_EXIT_POLL_S = 0.05, 5.0
LISTEN_S = 5.0

Message = dict[str, Any]


class NvmlSource:
    """Starts the NVML worker, and replaces it when it ends or stops answering. At most one worker exists at a time."""

    def __init__(
        self,
        interval: float,
        stale_after: float,
        now: Callable[[], float],
        deliver: Callable[[Message], None],
        quiet: bool = False,
    ) -> None:
        self._interval = interval
        self._stale_after = stale_after
        self._now = now
        self._deliver = deliver
        self._worker: subprocess.Popen[bytes] | None = None
        self._expected_since: float | None = None  # since when an answer from the driver is awaited
        self._answered = False
        self.absent = False
        self.problem = ""  # why the worker last failed
        self._quiet = quiet

    @property
    def silent_s(self) -> float:
        """Seconds for which an answer from the driver has been awaited."""
        return 0.0 if self._expected_since is None else self._now() - self._expected_since

    @property
    def stale(self) -> bool:
        return self.silent_s > self._stale_after

    @property
    def up(self) -> bool:
        return self._answered and not self.stale

    async def run(self) -> None:
        try:
            await self._keep_worker_running()
        finally:
            if self._worker:
                with suppress(subprocess.TimeoutExpired):
                    self._worker.wait(EXIT_POLL_S)

    async def _keep_worker_running(self) -> None:
        failures = 0
        while True:
            began = self._now()
            try:
                await self._run_worker()
            except OSError as error:
                self._fail(f"its worker could not start: {error}", absent=False)
            # A worker that is blocked inside the kernel survives SIGKILL. Wait for it: a new one would block too.
            while self._worker and self._worker.poll() is None:
                await asyncio.sleep(max(EXIT_POLL_S, min(self.silent_s / 100, MAX_EXIT_POLL_S)))
            failures = 0 if self._now() - began > MAX_RETRY_S else min(failures + 1, 16)
            await asyncio.sleep(min(MAX_RETRY_S, (ABSENT_RETRY_S if self.absent else self._interval) * 2**failures / 2))

    async def _run_worker(self) -> None:
        if self._expected_since is None:
            self._expected_since = self._now()
        self._worker = worker = subprocess.Popen(
            [sys.executable, str(WORKER), str(self._interval)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # so that Ctrl-C in the job's terminal does not end the worker
        )
        assert worker.stdin and worker.stdout
        reader = asyncio.StreamReader()
        try:
            pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: asyncio.StreamReaderProtocol(reader), worker.stdout
            )
            try:
                await self._listen(reader)
            finally:
                pipe.close()
        finally:
            self._answered = False
            worker.stdin.close()
            worker.kill()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        """Reads messages until the worker ends or has been silent for too long.

        It avoids asyncio.wait_for, which can lose a cancellation before Python 3.12.
        """
        began, limit_s = self._now(), max(MIN_REPLACE_AFTER_S, REPLACE_AFTER * self._stale_after)
        reading = asyncio.create_task(self._read(reader))
        try:
            while min(self.silent_s, self._now() - began) < limit_s:
                await asyncio.wait([reading], timeout=LISTEN_S)
                if reading.done():
                    reading.result()
                    break
        finally:
            reading.cancel()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        while not reader.at_eof():
            try:
                message = json.loads(await reader.readline())
            except ValueError:  # the driver's library may print lines of its own
                continue
            kind = message.get("kind") if isinstance(message, dict) else None
            if kind == "failed":
                self._fail(message["problem"], message["absent"])
                return
            if kind == "reading":
                self._expected_since, self._answered, self.absent = self._now(), True, False
            if kind:
                self._deliver(message)
        # A worker that had been answering was probably killed together with a job, and is replaced without a message.
        if not self._answered:
            self._fail("its worker ended", absent=False)
        self._expected_since = None

    def _fail(self, problem: str, absent: bool) -> None:
        self.absent = absent
        self._expected_since = None
        is_new, self.problem = problem != self.problem, problem
        if is_new and not self._quiet:
            level, what = (logging.INFO, "no NVIDIA driver") if absent else (logging.WARNING, "NVML failed")
            log.log(level, "%s (%s); continuing without GPU readings", what, printable(problem, 200))
