"""Completes the statuses that agents send: those without groups, and those that come folded."""

import logging
from dataclasses import dataclass, replace

from stallwatch.model.cluster import RankStatus
from stallwatch.model.folding import FoldedStatuses
from stallwatch.wire.codec import BadMessage
from stallwatch.wire.folding import unfold_statuses

log = logging.getLogger(__name__)


def with_groups(status: RankStatus, earlier: RankStatus) -> RankStatus:
    """Groups are sent only when they change. Nobody else may hold `status` yet."""
    groups = status.groups if status.groups_changed else earlier.groups
    if len(status.counters) != len(groups):
        # An answer can arrive before the report that names a new group.
        if len(earlier.counters) != len(earlier.groups):
            return replace(status, groups=(), counters=())
        return replace(status, groups=earlier.groups, counters=earlier.counters)
    object.__setattr__(status, "groups", groups)  # dataclasses.replace would double the cost of a report
    return status


@dataclass(eq=False, slots=True)
class LatestFold:
    """One report of some folded ranks. Their statuses are read when the first is asked for, from any thread."""

    sums: FoldedStatuses
    heard_at: float
    _statuses: dict[str, RankStatus] | None = None

    def status_of(self, earlier: RankStatus) -> RankStatus:
        """The rank's status in this report, or the earlier one if the report is damaged."""
        if self._statuses is None:
            try:
                self._statuses = {status.process: status for status in unfold_statuses(self.sums)}
            except BadMessage as error:
                log.debug("ignoring the folded statuses of process %r: %s", earlier.process, error)
                self._statuses = {}
        status = self._statuses.get(earlier.process)
        return earlier if status is None else with_groups(status, earlier)
