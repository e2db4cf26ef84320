"""Which nodes an incident counts against."""

from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.vocabulary import Cause, Reason

# Any other reason is a fault of the code or the data, which follows the job to any node.
_MAY_BE_THE_NODE = (None, Reason.UNKNOWN, Reason.SIGNAL, Reason.GPU_FAULT, Reason.NETWORK)


def culprit_nodes(record: IncidentRecord) -> set[str]:
    """The nodes that the incident counts against. Empty for a fault of the code, and for an undecided verdict."""
    if record.undecided or record.cause in (Cause.MISMATCH, Cause.DEADLOCK) or record.reason not in _MAY_BE_THE_NODE:
        return set()
    if record.cause is Cause.EXITED and record.reason is Reason.UNKNOWN:  # the script has ended early
        return set()
    return {culprit.host for culprit in record.culprits if culprit.host}


def points_to_hardware(record: IncidentRecord) -> bool:
    return record.cause is Cause.LOST or record.reason in (Reason.GPU_FAULT, Reason.NETWORK)
