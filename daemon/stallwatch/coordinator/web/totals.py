"""Running totals of the time that incidents have cost, and of the incidents on each node."""

from collections import Counter
from collections.abc import Collection

from stallwatch.incidents.blame import culprit_nodes, points_to_hardware
from stallwatch.incidents.record import IncidentRecord
from stallwatch.incidents.rows import row_of
from stallwatch.incidents.state import last_seen_s
from stallwatch.model.vocabulary import Cause

MAX_DEPARTED_NODES = 256
MAX_JOBS, MAX_COUNTED = 5000, 10_000


class IncidentTotals:
    """The values of three Prometheus counters. They are added up as records change, so pruning never lowers them.

    Time before `since` is left out, because an earlier coordinator has counted it.
    """

    def __init__(self, since: float) -> None:
        self.lost_rank_s = dict.fromkeys(Cause, 0.0)
        self.by_node: dict[str, Counter[bool]] = {}  # by whether it points to hardware; the latest node comes last
        self.lost_gpu_s: dict[tuple[str, str, str], float] = {}  # by job, namespace and team; the latest comes last
        self._counted_gpu_s: dict[str, float] = {}  # by incident
        self._since = since
        self._counted_until: dict[str, float] = {}

    def on_change(self, before: IncidentRecord | None, record: IncidentRecord) -> None:
        for node, is_hardware in _blame(record) - _blame(before):
            self.by_node[node] = self.by_node.pop(node, Counter()) + Counter([is_hardware])
        if record.over_at and not (before and before.over_at):
            self.count_lost_time(record, record.over_at.timestamp())
            self._counted_until.pop(record.id, None)
        self.count_gpu_time(record, last_seen_s(record))

    def count_gpu_time(self, record: IncidentRecord, now_s: float) -> None:
        """Counts the same time as `stallwatch summary`, which goes on after a restart until the job trains again."""
        row = row_of(record).as_of(now_s)
        before_us_s = max(0.0, self._since - (row.at - row.to_verdict_s))
        gpu_s, counted = (row.lost.total_s - before_us_s) * row.world_size, self._counted_gpu_s.pop(row.id, 0.0)
        self._counted_gpu_s[row.id] = max(gpu_s, counted)
        self._add_gpu_time((row.name, row.namespace, row.team), max(0.0, gpu_s - counted))
        if len(self._counted_gpu_s) > MAX_COUNTED:
            del self._counted_gpu_s[next(iter(self._counted_gpu_s))]

    def _add_gpu_time(self, labels: tuple[str, str, str], gpu_s: float) -> None:
        self.lost_gpu_s[labels] = self.lost_gpu_s.pop(labels, 0.0) + gpu_s
        if len(self.lost_gpu_s) > MAX_JOBS:
            del self.lost_gpu_s[next(iter(self.lost_gpu_s))]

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
