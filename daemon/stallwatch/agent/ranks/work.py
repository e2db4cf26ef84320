"""Decides whether a rank that makes no progress is still doing work, such as loading data or saving a checkpoint."""

from collections.abc import Mapping

from stallwatch.agent.ranks.process import Process
from stallwatch.model.frames import Stack
from stallwatch.model.heartbeat import Heartbeat
from stallwatch.model.thread_usage import ThreadUsage


class WorkMeter:
    """Compares one rank's measurements from one check to the next.

    Three things count as work: CPU use while the stack changes, bytes read or written, and busy threads or child
    processes that the training thread waits for. CPU use alone does not count: a rank that waits for CUDA spins, and
    so does a runaway regular expression.
    """

    def __init__(self, process: Process) -> None:
        self._process = process
        self.reset()

    def reset(self) -> None:
        self.measured_at: float | None = None  # the end of the last interval that was measured
        self._main_thread: ThreadUsage | None = None
        self._signs: tuple[int, int, Stack | None] | None = None
        self._children: Mapping[int, ThreadUsage] = {}

    def has_worked(
        self, now: float, heartbeat: Heartbeat, children: Mapping[int, ThreadUsage], pyspy_frames: Stack | None
    ) -> bool:
        """Whether the rank has worked since the last call. `children` are the processes that it waits for, by pid."""
        earlier, self._main_thread = self._main_thread, self._process.main_thread_usage(now)
        earlier_signs, self._signs = self._signs, (heartbeat.helper_work, heartbeat.stack_moves, pyspy_frames)
        children_worked = self._children_worked(children)
        if earlier_signs is None:
            return False
        self.measured_at = now
        has_changed = earlier_signs != self._signs
        if earlier is None or self._main_thread is None:
            return children_worked or has_changed  # some sandboxes keep no figures for a thread
        return (
            children_worked
            or self._main_thread.moved_bytes != earlier.moved_bytes
            or heartbeat.helper_work != earlier_signs[0]
            or (has_changed and self._main_thread.was_busy_since(earlier))
        )

    def _children_worked(self, children: Mapping[int, ThreadUsage]) -> bool:
        before, self._children = self._children, children
        return any(
            usage.was_busy_since(before[pid]) or usage.moved_bytes != before[pid].moved_bytes
            if pid in before
            else usage.active_s > 0.1  # a build runs one short compiler after another
            for pid, usage in children.items()
        )
