"""Runs blocking calls on threads that are set aside for one purpose.

A call to a hung disk never returns and cannot be interrupted. In asyncio's shared pool, a few such calls would take
every thread, and the process could not even exit. A `Worker` confines the damage to its own purpose.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_IDLE_S = 30.0  # a thread with nothing to do ends after this long


class WorkerBusy(OSError):
    """A worker's queue was full, or a call missed its deadline. Callers treat it like any other I/O error."""


class Worker:
    """A bounded queue of blocking calls, and the threads that run them. With one thread, calls run in order."""

    def __init__(
        self,
        name: str,
        threads: int = 1,
        max_queued: int = 1024,
        hung_after_s: float = 30.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.name, self.hung_after_s = name, hung_after_s
        self._max_threads, self._max_queued, self._clock = threads, max_queued, clock
        self._changed = threading.Condition()
        self._queue: dict[Future[Any], Callable[[], Any]] = {}
        self._running_since: dict[Future[Any], float] = {}
        self._threads = 0

    @property
    def blocked_s(self) -> float:
        """How long the oldest unfinished call has been running."""
        with self._changed:
            return self._clock() - min(self._running_since.values()) if self._running_since else 0.0

    def submit(self, call: Callable[[], T]) -> "Future[T]":
        """Queues the call. Cancelling the future drops a call that has not started. Raises WorkerBusy."""
        future: Future[T] = Future()
        with self._changed:
            if len(self._queue) >= self._max_queued:
                raise WorkerBusy(f"{self._max_queued:,} calls are already waiting for {self.name}")
            if self._threads < min(self._max_threads, len(self._queue) + len(self._running_since) + 1):
                threading.Thread(target=self._work, name=self.name, daemon=True).start()
                self._threads += 1
            self._queue[future] = call
            self._changed.notify()
        future.add_done_callback(self._forget)
        return future

    async def run(self, call: Callable[[], T], deadline_s: float | None = None) -> T:
        """Returns the call's result. Raises WorkerBusy at the deadline, and drops the call if it has not started."""
        result = asyncio.wrap_future(self.submit(call))
        try:
            await asyncio.wait([result], timeout=deadline_s)
            if not result.done():
                raise WorkerBusy(f"no answer within {deadline_s:g} s")
            return result.result()
        finally:
            result.cancel()

    def _forget(self, future: "Future[Any]") -> None:
        with self._changed:
            self._queue.pop(future, None)

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            if not self._changed.wait_for(lambda: self._queue, _IDLE_S):
                self._threads -= 1
                return False
            future = next(iter(self._queue))
            call = self._queue.pop(future)
            if not future.set_running_or_notify_cancel():
                return True
            self._running_since[future] = self._clock()
        # The caller hears of the result only once the call no longer counts as running.
        with contextlib.ExitStack() as afterwards:
            try:
                afterwards.callback(future.set_result, call())
            except Exception as error:
                afterwards.callback(future.set_exception, error)
            with self._changed:
                del self._running_since[future]
        return True
