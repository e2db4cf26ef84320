"""What the coordinator knows about nodes: which are unfit, and how often each has held a culprit.

Only a node's own agent says that it is unfit. Being blamed in many different jobs is a hint for people.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from stallwatch.coordinator.notify.listener import Notifier
from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.fitness import MAX_FAULTS, Fitness
from stallwatch.model.vocabulary import Cause, Reason

# These faults follow the code or the data to any node, so they say nothing about the node.
_FAULTS_OF_THE_CODE = (Cause.MISMATCH, Cause.DEADLOCK, Reason.BRANCH, Reason.DATA_IMBALANCE, Reason.EXCEPTION)
_MAX_BLAMED_NODES = 4  # an incident that blames more nodes says little about each
MAX_NODES = 1 << 16


class NodeFitness:
    """Each node's latest answer. A node that is unfit stays so while its agent is away."""

    def __init__(self, notifier: Notifier) -> None:
        self.by_node: dict[str, Fitness] = {}
        self._notifier = notifier

    def update(self, node: str, fitness: Fitness) -> None:
        before, fitness = self.by_node.get(node), replace(fitness, faults=fitness.faults[:MAX_FAULTS])
        if fitness.is_fit is None or (before is None and len(self.by_node) >= MAX_NODES):
            return
        self.by_node[node] = fitness
        if before is None or fitness.faults != before.faults:
            self._notifier.notify(lambda x: x.on_node(node, fitness, was_unfit=bool(before and before.faults)))

    def unfit(self) -> set[str]:
        return {node for node, fitness in self.by_node.items() if fitness.faults}


@dataclass
class BlamedNode:
    """A node, and the incidents that count against it, oldest first."""

    node: str
    incidents: list[IncidentRecord] = field(default_factory=list)

    @property
    def jobs(self) -> int:
        return len({(each.namespace, each.job) for each in self.incidents})

    @property
    def causes(self) -> list[tuple[str, int]]:
        words = (str(x.cause if x.reason in (None, Reason.UNKNOWN) else x.reason) for x in self.incidents)
        return Counter(words).most_common()


def culprit_nodes(record: IncidentRecord) -> set[str]:
    """The nodes that the incident counts against. Empty for a fault of the code, and for an undecided verdict."""
    if record.undecided or record.cause in _FAULTS_OF_THE_CODE or record.reason in _FAULTS_OF_THE_CODE:
        return set()
    return {culprit.host for culprit in record.culprits if culprit.host}


def points_to_hardware(record: IncidentRecord) -> bool:
    return record.cause is Cause.LOST or record.reason in (Reason.GPU_FAULT, Reason.NETWORK)


def blamed_nodes(records: Iterable[IncidentRecord]) -> list[BlamedNode]:
    """Worst first. Incidents in different jobs count for more than repeats in one job."""
    blamed: dict[str, BlamedNode] = {}
    for record in records:
        nodes = culprit_nodes(record)
        for node in () if len(nodes) > _MAX_BLAMED_NODES else nodes:
            blamed.setdefault(node, BlamedNode(node)).incidents.append(record)
    return sorted(blamed.values(), key=lambda each: (-each.jobs, -len(each.incidents), each.node))
