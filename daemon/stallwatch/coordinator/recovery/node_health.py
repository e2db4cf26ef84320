"""Which nodes keep being blamed: a node that turns up in incident after incident may be broken."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from stallwatch.model.incident import Document
from stallwatch.model.vocabulary import Cause, Reason

# The code or the data is at fault wherever it runs, and the node that had the rank is a bystander.
_OF_THE_CODE = (Cause.MISMATCH, Cause.DEADLOCK, Reason.BRANCH, Reason.DATA_IMBALANCE)
_MAX_BLAMED_NODES = 4  # an incident that blames more says little about each


@dataclass
class Blame:
    node: str
    incidents: list[Document] = field(default_factory=list)  # oldest first

    @property
    def jobs(self) -> int:
        return len({(each.get("namespace"), each["job"]) for each in self.incidents})

    @property
    def causes(self) -> list[tuple[str, int]]:
        words = (
            str(each.get("cause") if each.get("reason") in (None, Reason.UNKNOWN) else each["reason"])
            for each in self.incidents
        )
        return Counter(words).most_common()


def blamed_nodes(documents: Iterable[Document]) -> list[Blame]:
    """Worst first. Trouble in different jobs says more than one job's repeats."""
    blames: dict[str, Blame] = {}
    for document in documents:
        if document.get("undecided") or document.get("cause") in _OF_THE_CODE or document.get("reason") in _OF_THE_CODE:
            continue
        nodes = {str(culprit["host"]) for culprit in document["culprits"] if culprit.get("host")}
        for node in nodes if len(nodes) <= _MAX_BLAMED_NODES else ():
            blames.setdefault(node, Blame(node)).incidents.append(document)
    return sorted(blames.values(), key=lambda blame: (-blame.jobs, -len(blame.incidents), blame.node))
