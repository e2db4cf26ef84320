"""Running totals of the time that incidents have cost, and of the incidents on each node."""

from collections import Counter
from collections.abc import Collection

from stallwatch.coordinator.recovery.node_health import culprit_nodes, points_to_hardware
from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.vocabulary import Cause

MAX_DEPARTED_NODES = 256


class IncidentTotals:
    """The values of two Prometheus counters. They are added up as records change, so pruning never lowers them.

    Time before `since` is left out, because an earlier coordinator has counted it.
    """

    def __init__(self, since: float) -> None:
        self.lost_rank_s = dict.fromkeys(Cause, 0.0)
        self.by_node: dict[str, Counter[bool]] = {}  # by whether it points to hardware; the latest node comes last
        self._since = since
        self._counted_until: dict[str, float] = {}

    def on_change(self, before: IncidentRecord | None, record: IncidentRecord) -> None:
        for node, is_hardware in _blame(record) - _blame(before):
            self.by_node[node] = self.by_node.pop(node, Counter()) + Counter([is_hardware])
        if record.over_at and not (before and before.over_at):
            self.count_lost_time(record, record.over_at.timestamp())
            self._counted_until.pop(record.id, None)

    def count_lost_time(self, record: IncidentRecord, until: float) -> None:
        began_at = record.began_at or record.detected_at
        if began_at and isinstance(record.cause, Cause):
            start = self._counted_until.get(record.id, max(self._since, began_at.timestamp()))
            self.lost_rank_s[record.cause] += max(0.0, until - start) * record.world_size
            self._counted_until[record.id] = max(start, until)

    def forget_departed(self, connected: Collection[str]) -> None:
        for node in [node for node in self.by_node if node not in connected][:-MAX_DEPARTED_NODES]:
            del self.by_node[node]


def _blame(record: IncidentRecord | None) -> set[tuple[str, bool]]:
    return {(node, points_to_hardware(record)) for node in culprit_nodes(record)} if record else set()
