"""Signs of work in a rank whose counters stand still."""

from pathlib import Path

from stallwatch.agent.ranks.process import Process, effort_of
from stallwatch.model.heartbeat import Heartbeat
from stallwatch.model.thread_usage import ThreadUsage
from stallwatch.model.vocabulary import Awaits

MAX_CHILDREN = 256


class WorkMeter:
    """A moving stack with CPU use, bytes moved, or busy helpers that the training thread waits for.

    CPU use alone is no sign: a rank that waits on CUDA spins, and so does a runaway regex.
    """

    def __init__(self, process: Process) -> None:
        self._process = process
        self.reset()

    def reset(self) -> None:
        self.measured_at: float | None = None  # the end of the last interval that was judged
        self._main: ThreadUsage | None = None
        self._marks: tuple[object, ...] = ()
        self._children: dict[int, ThreadUsage] = {}

    def has_worked(self, now: float, beat: Heartbeat, outside_stack: object) -> bool:
        """Since the last call."""
        earlier, self._main = self._main, self._process.main_effort(now)
        marks, self._marks = self._marks, (beat.helper_work, beat.stack_moves, outside_stack)
        children_worked = self._children_worked(now, beat.awaits)
        if not marks:
            return False
        self.measured_at = now
        if earlier is None or self._main is None:
            return children_worked or marks != self._marks  # some sandboxes keep no figures for a thread
        return (
            children_worked
            or self._main.moved_bytes != earlier.moved_bytes
            or marks[0] != self._marks[0]
            or (marks != self._marks and self._main.was_busy_since(earlier))
        )

    def _children_worked(self, now: float, awaits: Awaits) -> bool:
        before, self._children = self._children, {}
        if awaits is Awaits.NOBODY:
            return False
        for pid in self._process.descendants(loaders_only=awaits is Awaits.LOADER)[:MAX_CHILDREN]:
            if effort := _whole_process(pid, now):
                self._children[pid] = effort
        return any(
            effort.was_busy_since(before[pid]) or effort.moved_bytes != before[pid].moved_bytes
            if pid in before
            else effort.active_s > 0.1  # a build runs one short compiler after another
            for pid, effort in self._children.items()
        )


def _whole_process(pid: int, now: float) -> ThreadUsage | None:
    try:
        efforts = [effort for task in Path(f"/proc/{pid}/task").iterdir() if (effort := effort_of(task, now))]
    except OSError:
        return None
    return ThreadUsage.total(now, efforts)
