"""Decides when entries may be read on a backend where reading can harm a job that moves.

Legacy NCCL queries CUDA with the GIL held, can break a graph capture, and races with work that retires. So it is read
only where the job has stopped by itself.
"""

from collections.abc import Callable, Hashable

from stallwatch.model.heartbeat import Heartbeat

SAFE_AFTER_S = 1.4  # three heartbeats


class ReadSafety:
    """How long the rank's counters, its device and its training thread have each stood still."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._since: dict[str, tuple[Hashable, float]] = {}

    def note(self, subject: str, state: Hashable) -> bool:
        """Returns whether the state is what it was."""
        is_same = subject in self._since and self._since[subject][0] == state
        if not is_same:
            self._since[subject] = state, self._clock()
        return is_same

    def note_heartbeat(self, beat: Heartbeat, position: int) -> None:
        """`position` stands for the training thread's frames."""
        self.note("device", tuple((lane.completed, lane.outstanding) for lane in beat.lanes))
        self.note("thread", position)

    def allows_reading(self, backend: str, beat: Heartbeat) -> bool:
        is_outstanding = any(lane.outstanding for lane in beat.lanes if lane.backend == backend)
        if is_outstanding:
            return self._has_lasted("device")  # however far the host runs ahead
        if not beat.phase.is_active:
            return True  # nothing is left to retire or to capture
        counters = [x for group, x in zip(beat.groups, beat.counters, strict=True) if group.backend == backend]
        may_hide_work = any(x.unsure or (x.untracked and (beat.wait or beat.at_device_sync)) for x in counters)
        return may_hide_work and all(map(self._has_lasted, ("counters", "device", "thread")))

    def _has_lasted(self, subject: str) -> bool:
        return self._clock() - self._since[subject][1] >= SAFE_AFTER_S
