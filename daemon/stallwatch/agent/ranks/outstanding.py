"""Which of a rank's operations are unfinished, and since when.

Heartbeats carry only the recorder's status, which can be wrong either way: work that finished out of order looks
outstanding, and unfinished work hides behind a later operation that has finished. The entries settle both.
"""

from collections.abc import Iterator, Sequence

from stallwatch.model.backends import traits_of
from stallwatch.model.collectives import Group
from stallwatch.model.heartbeat import Heartbeat, RecorderStatus
from stallwatch.recorder.recording import Recording

_LaneKey = tuple[str, int]


def _key(lane: RecorderStatus) -> _LaneKey:
    return lane.backend, lane.id


class Outstanding:
    """The lanes of one rank that have unfinished work."""

    def __init__(self) -> None:
        self._open: dict[_LaneKey, tuple[int, float]] = {}  # its last completed number, and since when
        self._finished: dict[_LaneKey, int] = {}  # enqueued numbers up to which the entries showed nothing open
        self._hidden: set[RecorderStatus] = set()  # statuses behind which the entries showed open work
        self._groups: dict[_LaneKey, Group] = {}

    def on_heartbeat(self, beat: Heartbeat, now: float) -> None:
        before, self._open = self._open, {}
        for lane in beat.lanes:
            key = _key(lane)
            if (lane.outstanding and self._finished.get(key) != lane.enqueued) or lane in self._hidden:
                self._open[key] = (
                    before[key] if key in before and before[key][0] == lane.completed else (lane.completed, now)
                )

    def on_entries(
        self, lanes: Sequence[RecorderStatus], groups: Sequence[Group], recording: Recording, still_since: float
    ) -> None:
        """`lanes` are those of the backends that were read, as they stood then."""
        unfinished = {entry.group for entry in recording.entries if not entry.done}
        busy = set()
        for recorded, index in recording.lanes.items():
            self._groups[recorded.backend, recorded.id] = groups[index]
            if index in unfinished:
                busy.add((recorded.backend, recorded.id))
        self._hidden = {lane for lane in lanes if _key(lane) in busy and not lane.outstanding}
        for lane in lanes:
            if _key(lane) in busy:
                self._finished.pop(_key(lane), None)
                self._open.setdefault(_key(lane), (lane.completed, still_since))
            else:  # also the lanes of destroyed groups, and those whose entries have left the buffer
                self._finished[_key(lane)] = lane.enqueued
                self._open.pop(_key(lane), None)

    def has_any(self, now: float, is_blocked: bool) -> bool:
        """Some backends notice late that work has finished, so it counts only after that, or if the host waits."""
        return any(
            is_blocked or now - since >= traits_of(backend).completion_lag_s
            for (backend, _), (_, since) in self._open.items()
        )

    def waits(self, groups: Sequence[Group], now: float) -> Iterator[tuple[float, float]]:
        """The time waited and the timeout, for each lane. Until its entries are read, it may be any group's."""
        timeouts = {group: group.timeout_s for group in groups} if self._open else {}
        shortest = min(filter(None, timeouts.values()), default=0.0)
        for key, (_, since) in self._open.items():
            group = self._groups.get(key)
            yield now - since, timeouts.get(group, group.timeout_s if group.foreign else 0.0) if group else shortest
