"""Sends probes' outputs to the worker process that validates them."""

import asyncio
import json
import logging
import os
import signal
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from stallwatch.model.checks import Outcome, Result

MAX_QUEUED_CHARS = 8 << 20  # for each job
MAX_ALL_QUEUED_CHARS = 4 * MAX_QUEUED_CHARS
IDLE_S = 600.0
_OVERHEAD_CHARS = 1024
_HUNG_AFTER_S = 120.0
_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from stallwatch.agent.health.worker import main; main()"

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Task:
    """One output that waits to be validated."""

    schema: str
    output: str
    done: Callable[[Outcome | None], None]

    @property
    def size(self) -> int:
        return len(self.schema) + len(self.output) + _OVERHEAD_CHARS


class Validator:
    """The queues of outputs to validate, and the worker process, which starts on first use.

    Jobs take turns, so that a job with many outputs cannot delay the others for long.
    """

    def __init__(self, cpu_s: float) -> None:
        self._cpu_s = cpu_s
        self._queues: dict[str, deque[_Task]] = {}  # a task stays in its queue until it is done
        self._sizes: dict[str, int] = {}
        self._has_work = asyncio.Event()
        self._is_idle = asyncio.Event()
        self._is_idle.set()
        self._worker: asyncio.subprocess.Process | None = None

    def submit(self, job_id: str, schema: str, output: str, done: Callable[[Outcome | None], None]) -> None:
        """Queues an output. `done` gets the outcome, or None if it could not be validated, which is not a failure."""
        task = _Task(schema, output, done)
        size = self._sizes.get(job_id, 0) + task.size
        if size > MAX_QUEUED_CHARS or sum(self._sizes.values()) > MAX_ALL_QUEUED_CHARS:
            done(None)
            return
        self._sizes[job_id] = size
        self._queues.setdefault(job_id, deque()).append(task)
        self._is_idle.clear()
        self._has_work.set()

    def is_busy_with(self, job_id: str) -> bool:
        return job_id in self._queues

    async def finish(self) -> None:
        """Waits until all queues are empty."""
        await self._is_idle.wait()

    async def run(self) -> None:
        try:
            while True:
                while self._queues:
                    await self._serve_next_job()
                self._has_work.clear()
                self._is_idle.set()
                try:
                    await asyncio.wait_for(self._has_work.wait(), IDLE_S)
                except asyncio.TimeoutError:
                    await self._stop_worker()
        finally:
            await self._stop_worker()

    async def _serve_next_job(self) -> None:
        job_id, queue = next(iter(self._queues.items()))
        outcome = await self._validate(queue[0])
        task = queue.popleft()
        del self._queues[job_id]
        size = self._sizes.pop(job_id) - task.size
        if queue:
            self._queues[job_id], self._sizes[job_id] = queue, size
        task.done(outcome)

    async def _validate(self, task: _Task) -> Outcome | None:
        try:
            line = await asyncio.wait_for(self._ask(task), _HUNG_AFTER_S + self._cpu_s)
        except (OSError, ValueError, asyncio.TimeoutError) as error:
            log.warning("a probe's output was not validated: %r", error)
            await self._stop_worker()
            return None
        if line.endswith(b"\n"):
            fields = json.loads(line)
            return Outcome(Result(fields.pop("result")), **fields)
        code = await self._stop_worker(ended=True)
        if code == -signal.SIGPROF:
            return Outcome(Result.TIMEOUT, detail=f"validation took more than {self._cpu_s:g} s of CPU time")
        log.warning("a probe's output was not validated: the worker ended with status %s", code)
        return None

    async def _ask(self, task: _Task) -> bytes:
        if self._worker is None or self._worker.returncode is not None:
            self._worker = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", _BOOT, *map(os.path.abspath, sys.path)),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.DEVNULL,
                start_new_session=True,  # so that Ctrl-C in the job's terminal does not end the worker
                limit=1 << 20,
            )
        assert self._worker.stdin and self._worker.stdout
        self._worker.stdin.write(json.dumps([task.schema, task.output, self._cpu_s]).encode() + b"\n")
        await self._worker.stdin.drain()
        return await self._worker.stdout.readline()

    async def _stop_worker(self, ended: bool = False) -> int | None:
        worker, self._worker = self._worker, None
        if worker is None:
            return None
        if not ended:  # kill() would reap a worker that has ended, and lose its status
            with suppress(ProcessLookupError):
                worker.kill()
        await worker.communicate()
        return worker.returncode
