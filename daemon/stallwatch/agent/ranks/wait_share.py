"""Measures the share of time that a rank waits for its peers. A straggler is the rank that waits least."""

from collections import Counter, deque

from stallwatch.model.backends import traits_of
from stallwatch.model.cluster import WaitShare
from stallwatch.model.frames import Frame
from stallwatch.model.heartbeat import Heartbeat
from stallwatch.model.vocabulary import Phase, WaitKind

RECENT_HEARTBEATS = 240
PIPELINE_HEARTBEATS = 4  # this many recent heartbeats with a send or recv mark a pipeline stage
MAX_PLACES = 64
HEARTBEATS_PER_PLACE = 4  # so that a place stays in the reports long enough for the straggler detector to see it
_SETTING_UP = (WaitKind.INIT, WaitKind.NEW_GROUP, WaitKind.DESTROY)


class WaitShareMeter:
    """Counts the heartbeats of one rank, and how many of them found it waiting.

    Regular heartbeats come at times that are unrelated to the training steps, so they are a fair sample of its time.
    """

    def __init__(self) -> None:
        self._heartbeats = 0
        self._blocked = 0
        self._place: Frame | None = None
        self._unreported: Counter[Frame] = Counter()  # heartbeats at each place that no report accounts for yet
        self._previous = Heartbeat()
        self._transfers: deque[bool] = deque(maxlen=RECENT_HEARTBEATS)
        self._since_subgroup = RECENT_HEARTBEATS

    def observe(self, heartbeat: Heartbeat) -> None:
        previous, self._previous = self._previous, heartbeat
        if not (_is_training(previous) and _is_training(heartbeat)) or len(previous.counters) != len(
            heartbeat.counters
        ):
            return
        self._transfers.append(_transferred(previous, heartbeat))
        self._since_subgroup = 0 if _used_subgroup(previous, heartbeat) else self._since_subgroup + 1
        if sum(self._transfers) >= PIPELINE_HEARTBEATS and self._since_subgroup >= RECENT_HEARTBEATS:
            return  # a pipeline stage without replicas: no other rank does the same work, so none can be compared
        self._heartbeats += 1
        if _is_waiting(heartbeat):
            self._blocked += 1
        elif heartbeat.place:
            if len(self._unreported) >= MAX_PLACES:
                self._unreported.clear()
            self._unreported[heartbeat.place] += 1

    def report(self, slowdown: str) -> WaitShare:
        """The totals so far, with one place where the rank was working.

        Over many reports, each place appears in proportion to its heartbeats. Always naming the most common place
        would hide a straggler's extra line, which is seldom the most common.
        """
        if (unreported := self._unreported.total()) >= HEARTBEATS_PER_PLACE:
            self._place = self._unreported.most_common(1)[0][0]
            self._unreported[self._place] -= unreported
        return WaitShare(self._heartbeats, self._blocked, self._place, slowdown)


def _is_training(heartbeat: Heartbeat) -> bool:
    return (
        heartbeat.phase is Phase.RUNNING
        and not (heartbeat.paused or heartbeat.told_to_end or heartbeat.blind)
        and not (heartbeat.wait and heartbeat.wait.kind in _SETTING_UP)
        and any(counter.issued > 0 for counter in heartbeat.counters)
    )


def _is_waiting(heartbeat: Heartbeat) -> bool:
    # A collective on a GPU returns at once, so the training thread does not wait in it. There, a rank counts as waiting
    # while it has unfinished work. That is reliable only on a backend that notices at once when work finishes.
    on_device = [
        status for status in heartbeat.lanes if status.outstanding and not traits_of(status.backend).runs_on_host
    ]
    return heartbeat.wait is not None or any(
        heartbeat.at_device_sync or not traits_of(status.backend).completion_lag_s for status in on_device
    )


def _transferred(previous: Heartbeat, current: Heartbeat) -> bool:
    """Whether the rank called send or recv between the two heartbeats."""
    if current.wait and (current.wait.kind is WaitKind.TRANSFER or current.wait.transfers):
        return True
    pairs = list(zip(previous.counters, current.counters, strict=True))
    if any(new.transfers != old.transfers for old, new in pairs):
        return True
    # The rest finds transfers that the hook has not seen. Gloo's status shows its last collective, so a counter that is
    # ahead of it has counted a transfer. An unknown backend cannot be checked that way, and is assumed to transfer.
    collectives = [status.enqueued for status in current.lanes if traits_of(status.backend).runs_on_host]
    if any(
        not any(new.issued <= last <= 2 * new.issued - old.issued for last in collectives)  # statuses are read later
        for old, new in pairs
        if new.mixed and new.issued != old.issued
    ):
        return True
    # Legacy NCCL's status shows the number of its last operation. A number that matches no counter is a transfer's.
    return any(
        not any(old.issued <= status.enqueued <= 2 * new.issued - old.issued for old, new in pairs)
        for status in current.lanes
        if traits_of(status.backend).counter_is_position and status not in previous.lanes
    )


def _used_subgroup(previous: Heartbeat, current: Heartbeat) -> bool:
    """Whether it called collectives in a group smaller than the world, as data and tensor parallel ranks do."""
    world = max((len(group.members) for group in current.groups), default=0)
    return any(
        new.issued != old.issued and not new.mixed and 1 < len(group.members) < world
        for group, old, new in zip(current.groups, previous.counters, current.counters, strict=False)
    )
