"""Keeps a process's background tasks running, and says when a part of the process does not work."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from stallwatch.runtime.worker import Worker

log = logging.getLogger(__name__)

FIRST_RESTART_S, LAST_RESTART_S = 1.0, 30.0
# Longer than the longest pause between restarts, so that a task that keeps failing never looks healthy.
HEALTHY_AFTER_S = 60.0
STOP_S = 5.0

TaskFactory = Callable[[], Awaitable[None]]


class Supervisor:
    """Restarts tasks that die, and knows the health of every task and worker. `/healthz` and the metrics ask it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic, first_restart_s: float = FIRST_RESTART_S) -> None:
        self._clock, self._first_restart_s = clock, first_restart_s
        self._failures: Counter[str] = Counter()
        self._last_failure: dict[str, tuple[float, str]] = {}
        self._workers: list[Worker] = []

    @contextlib.asynccontextmanager
    async def running(self, **factories: TaskFactory) -> AsyncIterator[None]:
        """Runs each task under its keyword's name until the block ends. A task is meant never to return."""
        for name in factories:
            self.add_task(name)
        tasks = [asyncio.create_task(self._keep_running(*named), name=named[0]) for named in factories.items()]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=STOP_S)

    def add_task(self, name: str) -> None:
        """Lists a task that its owner runs, and whose errors the owner passes to `note_failure`."""
        self._failures[name] += 0

    def add_worker(self, worker: Worker) -> Worker:
        self._workers.append(worker)
        return worker

    def note_failure(self, name: str, error: BaseException, context: str = "") -> None:
        self._failures[name] += 1
        self._last_failure[name] = self._clock(), type(error).__name__
        log.error("the task %s failed%s. This is a bug in stallwatch; please report it.", name, context, exc_info=error)

    def problems(self) -> dict[str, str]:
        """What does not work now, by task or worker. It holds nothing about any job, as `/healthz` needs no token."""
        problems = {
            name: f"it failed with {error} {self._clock() - failed_at:.0f} s ago; the log has the traceback"
            for name, (failed_at, error) in self._last_failure.items()
            if self._clock() - failed_at < HEALTHY_AFTER_S
        }
        for worker in self._workers:
            if (blocked_s := worker.blocked_s) >= worker.hung_after_s:
                problems[worker.name] = f"one call has been blocked for {blocked_s:.0f} s"
        return problems

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily(
            "stallwatch_task_up",
            "1 while a part of stallwatch works. 0 for a minute after it has failed, or while it is blocked.",
            labels=["task"],
        )
        failures = CounterMetricFamily(
            "stallwatch_task_failures", "Times that a task of stallwatch failed and was started again.", labels=["task"]
        )
        blocked = GaugeMetricFamily(
            "stallwatch_task_blocked_seconds",
            "How long the oldest unfinished blocking call, such as a write to the disk, has been running.",
            labels=["task"],
        )
        problems = self.problems()
        for name, count in self._failures.items():
            up.add_metric([name], name not in problems)
            failures.add_metric([name], count)
        for worker in self._workers:
            up.add_metric([worker.name], worker.name not in problems)
            blocked.add_metric([worker.name], worker.blocked_s)
        yield from (up, failures, blocked)

    async def _keep_running(self, name: str, factory: TaskFactory) -> None:
        pause_s = self._first_restart_s
        while True:
            started_at = self._clock()
            try:
                await factory()
                raise RuntimeError("it returned, and should have run until the process ends")
            except Exception as error:
                self.note_failure(name, error)
            if self._clock() - started_at >= HEALTHY_AFTER_S:
                pause_s = self._first_restart_s
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, LAST_RESTART_S)
