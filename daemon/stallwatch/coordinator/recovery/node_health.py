"""Counts how often each node has held a culprit. A node that does so in many different jobs may be broken."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.vocabulary import Cause, Reason

# These faults follow the code or the data to any node, so they say nothing about the node.
_FAULTS_OF_THE_CODE = (Cause.MISMATCH, Cause.DEADLOCK, Reason.BRANCH, Reason.DATA_IMBALANCE, Reason.EXCEPTION)
_MAX_BLAMED_NODES = 4  # an incident that blames more nodes says little about each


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
