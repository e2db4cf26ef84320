"""Tracks which of a rank's groups have unfinished operations, and since when.

Heartbeats carry only the Flight Recorder's status: the numbers of the last enqueued and the last completed operation.
That can mislead in both directions. Work that finished out of order looks unfinished, and unfinished work is hidden
if a later operation has finished. The entries, once they are read, correct both mistakes.
"""

from collections.abc import Iterator, Sequence

from stallwatch.model.backends import traits_of
from stallwatch.model.collectives import Group
from stallwatch.model.heartbeat import Heartbeat, RecorderStatus
from stallwatch.recorder.recording import Recording

_StatusKey = tuple[str, int]  # a backend, and a group's id in its recorder


def _key(status: RecorderStatus) -> _StatusKey:
    return status.backend, status.id


class OutstandingWork:
    """The recorder statuses of one rank that have unfinished work."""

    def __init__(self) -> None:
        self._unfinished: dict[
            _StatusKey, tuple[int, float]
        ] = {}  # the last completed number, and when it was first seen
        self._finished: dict[_StatusKey, int] = {}  # the enqueued number up to which all entries had finished
        self._hidden: set[RecorderStatus] = set()  # statuses that look finished, but whose entries are not
        self._groups: dict[_StatusKey, Group] = {}

    def on_heartbeat(self, heartbeat: Heartbeat, now: float) -> None:
        before, self._unfinished = self._unfinished, {}
        for status in heartbeat.lanes:
            key = _key(status)
            if (status.outstanding and self._finished.get(key) != status.enqueued) or status in self._hidden:
                self._unfinished[key] = (
                    before[key] if key in before and before[key][0] == status.completed else (status.completed, now)
                )

    def on_entries(
        self, statuses: Sequence[RecorderStatus], groups: Sequence[Group], recording: Recording, last_moved_at: float
    ) -> None:
        """Corrects the statuses by the entries. `statuses` belong to the backends that were read, at that moment."""
        unfinished = {entry.group for entry in recording.entries if not entry.done}
        busy = set()
        for recorded, index in recording.lanes.items():
            self._groups[recorded.backend, recorded.id] = groups[index]
            if index in unfinished:
                busy.add((recorded.backend, recorded.id))
        self._hidden = {status for status in statuses if _key(status) in busy and not status.outstanding}
        for status in statuses:
            if _key(status) in busy:
                self._finished.pop(_key(status), None)
                self._unfinished.setdefault(_key(status), (status.completed, last_moved_at))
            else:  # this includes destroyed groups, and groups whose entries have left the buffer
                self._finished[_key(status)] = status.enqueued
                self._unfinished.pop(_key(status), None)

    def has_any(self, now: float, is_blocked: bool) -> bool:
        """Whether any work is unfinished.

        Some backends notice late that work has finished. Their work counts only after that delay, or while the
        training thread is blocked waiting for the GPU.
        """
        return any(
            is_blocked or now - since >= traits_of(backend).completion_lag_s
            for (backend, _), (_, since) in self._unfinished.items()
        )

    def waits(self, groups: Sequence[Group], now: float) -> Iterator[tuple[float, float]]:
        """The time waited and the timeout, for each status with unfinished work.

        Only entries tell which group a status belongs to. Until they are read, the shortest timeout is assumed.
        """
        timeouts = {group: group.timeout_s for group in groups} if self._unfinished else {}
        shortest = min(filter(None, timeouts.values()), default=0.0)
        for key, (_, since) in self._unfinished.items():
            group = self._groups.get(key)
            yield now - since, timeouts.get(group, group.timeout_s if group.foreign else 0.0) if group else shortest
