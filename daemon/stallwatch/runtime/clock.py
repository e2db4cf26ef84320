"""Time as a watchdog should count it."""

import asyncio
import time
from collections.abc import Callable

MAX_GAP_S = 3.0


class AwakeClock:
    """Monotonic seconds, less the stretches in which this process did not run.

    A node that was suspended together with its job must not wake up and call the job stalled.
    """

    def __init__(self, source: Callable[[], float] = time.monotonic) -> None:
        self._source = source
        self._last = source()
        self._lost = 0.0

    def __call__(self) -> float:
        now = self._source()
        self._lost += max(0.0, now - self._last - MAX_GAP_S)
        self._last = now
        return now - self._lost

    async def keep_running(self) -> None:
        while True:
            self()
            await asyncio.sleep(1)
