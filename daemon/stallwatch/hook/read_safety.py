"""Decides when entries may be read on a backend where reading can harm a job that moves.

Legacy NCCL queries CUDA with the GIL held, can break a graph capture, and races with work that retires. So it is read
only where the job has stopped by itself.
"""

from collections.abc import Callable, Hashable, Sequence

from stallwatch.hook.backends.base import STUCK_AFTER_S, Backend
from stallwatch.model.heartbeat import Heartbeat, RecorderStatus


class ReadSafety:
    """How long the rank's counters, its device and its training thread have each stood still."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._since: dict[str, tuple[Hashable, float]] = {}
        self._lanes: Sequence[RecorderStatus] = ()
        self._unfinished: set[tuple[str, int, int]] = set()  # at the last heartbeat
        self.has_stuck_work = False

    def note(self, subject: str, state: Hashable) -> bool:
        """Returns whether the state is what it was."""
        is_same = subject in self._since and self._since[subject][0] == state
        if not is_same:
            self._since[subject] = state, self._clock()
        return is_same

    def note_lanes(self, lanes: Sequence[RecorderStatus]) -> None:
        self._lanes = lanes
        self.note("device", tuple((lane.completed, lane.outstanding) for lane in lanes))

    def note_heartbeat(self, beat: Heartbeat, position: int) -> None:
        """`position` stands for the training thread's frames."""
        self.note_lanes(beat.lanes)
        self.note("thread", position)
        before, self._unfinished = (
            self._unfinished,
            {(x.backend, x.id, x.completed) for x in beat.lanes if x.outstanding},
        )
        self.has_stuck_work = not before.isdisjoint(self._unfinished)

    def seconds_left(self, backend: Backend) -> float:
        """Until the backend's unfinished work counts as stuck. 0 if it has none."""
        if not any(lane.outstanding for lane in self._lanes if lane.backend == backend.name):
            return 0.0
        return max(0.0, backend.stuck_after_s - self._lasted_s("device"))

    def allows_reading(self, backend: Backend, beat: Heartbeat) -> bool:
        if any(lane.outstanding for lane in beat.lanes if lane.backend == backend.name):
            return self._lasted_s("device") >= backend.stuck_after_s  # however far the host runs ahead
        if not beat.phase.is_active:
            return True  # nothing is left to retire or to capture
        counters = [x for group, x in zip(beat.groups, beat.counters, strict=True) if group.backend == backend.name]
        may_hide_work = any(x.unsure or (x.untracked and (beat.wait or beat.at_device_sync)) for x in counters)
        return may_hide_work and min(map(self._lasted_s, ("counters", "device", "thread"))) >= STUCK_AFTER_S

    def _lasted_s(self, subject: str) -> float:
        return self._clock() - self._since[subject][1]
