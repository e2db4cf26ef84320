"""Counts how many of a rank's heartbeats find it waiting for its peers."""

from collections import Counter, deque

from stallwatch.model.backends import traits_of
from stallwatch.model.cluster import WaitShare
from stallwatch.model.frames import Frame
from stallwatch.model.heartbeat import Heartbeat
from stallwatch.model.vocabulary import Phase, WaitKind

RECENT_BEATS = 240  # two minutes
PIPELINE_BEATS = 4  # of those, with signs of send or recv
MAX_PLACES = 64
TURN_BEATS = 4  # a place stays in the reports for about as long as the finder takes between looks
_SETTING_UP = (WaitKind.INIT, WaitKind.NEW_GROUP, WaitKind.DESTROY)


class WaitShareMeter:
    """Heartbeats come at times unrelated to the steps, so their share is the share of time spent waiting."""

    def __init__(self) -> None:
        self._beats = 0
        self._blocked = 0
        self._place: Frame | None = None
        self._owed: Counter[Frame] = Counter()  # beats at each place that no report has stood for yet
        self._previous = Heartbeat()
        self._transfers: deque[bool] = deque(maxlen=RECENT_BEATS)
        self._since_subgroup = RECENT_BEATS

    def observe(self, heartbeat: Heartbeat) -> None:
        previous, self._previous = self._previous, heartbeat
        if not (_training(previous) and _training(heartbeat)) or len(previous.counters) != len(heartbeat.counters):
            return
        self._transfers.append(_transferred(previous, heartbeat))
        self._since_subgroup = 0 if _used_subgroup(previous, heartbeat) else self._since_subgroup + 1
        if sum(self._transfers) >= PIPELINE_BEATS and self._since_subgroup >= RECENT_BEATS:
            return  # a pipeline stage with no twin: nobody does the same work, so there is nobody to compare with
        self._beats += 1
        if _waits(heartbeat):
            self._blocked += 1
        elif heartbeat.place:
            if len(self._owed) >= MAX_PLACES:
                self._owed.clear()
            self._owed[heartbeat.place] += 1

    def pace(self, slowdown: str) -> WaitShare:
        """Places take turns in proportion to their beats: a straggler's extra line is seldom its commonest."""
        if (unreported := self._owed.total()) >= TURN_BEATS:
            self._place = self._owed.most_common(1)[0][0]
            self._owed[self._place] -= unreported
        return WaitShare(self._beats, self._blocked, self._place, slowdown)


def _training(heartbeat: Heartbeat) -> bool:
    return (
        heartbeat.phase is Phase.RUNNING
        and not (heartbeat.paused or heartbeat.told_to_end or heartbeat.blind)
        and not (heartbeat.wait and heartbeat.wait.kind in _SETTING_UP)
        and any(counter.issued > 0 for counter in heartbeat.counters)
    )


def _waits(heartbeat: Heartbeat) -> bool:
    # On a device the host does not block in the call. There, the late host is the one whose queue runs empty, which
    # shows only on a backend that notices at once when work finishes.
    on_device = [lane for lane in heartbeat.lanes if lane.outstanding and not traits_of(lane.backend).runs_on_host]
    return heartbeat.wait is not None or any(
        heartbeat.at_device_sync or not traits_of(lane.backend).completion_lag_s for lane in on_device
    )


def _transferred(previous: Heartbeat, current: Heartbeat) -> bool:
    if current.wait and (current.wait.kind is WaitKind.TRANSFER or current.wait.transfers):
        return True
    pairs = list(zip(previous.counters, current.counters, strict=True))
    if any(new.transfers != old.transfers for old, new in pairs):
        return True
    # The rest finds transfers that the hook has not seen. Gloo's lane shows its last collective, so a counter beyond it
    # has counted one since. An unknown backend's counter cannot be checked that way, and is taken for a pipeline's.
    collectives = [lane.enqueued for lane in current.lanes if traits_of(lane.backend).runs_on_host]
    if any(
        not any(new.issued <= last <= 2 * new.issued - old.issued for last in collectives)  # lanes are read later
        for old, new in pairs
        if new.mixed and new.issued != old.issued
    ):
        return True
    # A legacy NCCL lane shows the number of its last operation. One that no counter explains is a transfer's.
    return any(
        not any(old.issued <= lane.enqueued <= 2 * new.issued - old.issued for old, new in pairs)
        for lane in current.lanes
        if traits_of(lane.backend).counter_is_position and lane not in previous.lanes
    )


def _used_subgroup(previous: Heartbeat, current: Heartbeat) -> bool:
    """Whether it issued collectives in a group smaller than the world, as data and tensor parallel ranks do."""
    world = max((len(group.members) for group in current.groups), default=0)
    return any(
        new.issued != old.issued and not new.mixed and 1 < len(group.members) < world
        for group, old, new in zip(current.groups, previous.counters, current.counters, strict=False)
    )
