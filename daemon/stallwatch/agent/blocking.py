"""Calls to a worker thread that may be hung."""

from collections.abc import Callable
from typing import TypeVar

from stallwatch.runtime.worker import Worker, WorkerBusy

T = TypeVar("T")


async def run_unless_hung(worker: Worker, call: Callable[[], T], deadline_s: float) -> T:
    """Runs the call on a worker that has one thread. Raises WorkerBusy at the deadline.

    If an earlier call has already overrun the deadline, it raises at once, so that each caller does not wait again.
    """
    if (blocked_s := worker.blocked_s) > deadline_s:
        raise WorkerBusy(f"an earlier call has been blocked for {blocked_s:.0f} s")
    return await worker.run(call, deadline_s)
