"""Runs short tasks that nobody waits for, and makes sure that their errors are seen."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from stallwatch.runtime.supervisor import Supervisor

T = TypeVar("T")


class BackgroundTasks:
    """A set of one-off tasks. An exception in one is logged and counted by the supervisor, under the task's name."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._running: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def start(self, name: str, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """`name` becomes a metric's label, so it names the kind of work and never a job or a rank."""
        self._supervisor.add_task(name)
        task = asyncio.create_task(work, name=name)
        self._running.add(task)
        task.add_done_callback(self._on_done)
        return task

    async def cancel(self) -> None:
        """Cancels all tasks and waits for them to end."""
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._supervisor.note_failure(task.get_name(), error)
