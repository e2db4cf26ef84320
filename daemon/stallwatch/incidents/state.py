"""What has become of an incident. The commands, the pages and the MCP server all take it from here.

A record's `status` stays `open` when its job ends, because scripts depend on its three words.
"""

from stallwatch.incidents.record import IncidentRecord, Status
from stallwatch.model.vocabulary import Word

SEEN_EVERY_S = 60.0  # how often the record of a job that still hangs gets a new `last_seen_at`
UNSEEN_AFTER_S = 2.5 * SEEN_EVERY_S


class IncidentState(Word):
    """The state of an incident and its job."""

    OPEN = "open"
    RESOLVED = "resolved"
    MOVED_ON = "moved_on"
    ENDED = "ended"
    UNKNOWN = "unknown"  # whatever watched the job has stopped doing so
    SNAPSHOT = "snapshot"


STATE_TEXTS: dict[str, str] = {
    IncidentState.OPEN: "open",
    IncidentState.RESOLVED: "resolved",
    IncidentState.MOVED_ON: "job went on while open",
    IncidentState.ENDED: "job ended while open",
    IncidentState.UNKNOWN: "open when last seen",
    IncidentState.SNAPSHOT: "snapshot",
}


def last_seen_s(record: IncidentRecord) -> float:
    """The Unix time at which the job was last known to hang, or 0."""
    times = record.began_at, record.verdict_at, record.last_seen_at, record.ending and record.ending.time
    return max((time.timestamp() for time in times if time), default=0.0)


def recorded_state(record: IncidentRecord) -> IncidentState:
    """The state when the record was written."""
    if record.status is Status.SNAPSHOT:
        return IncidentState.SNAPSHOT
    if record.status is Status.RESOLVED:
        return IncidentState.RESOLVED
    if record.ended_at:
        return IncidentState.ENDED
    return IncidentState.MOVED_ON if record.moved_on_at else IncidentState.OPEN


def state_of(record: IncidentRecord, now_s: float) -> IncidentState:
    state = recorded_state(record)
    is_unseen = state is IncidentState.OPEN and now_s - last_seen_s(record) > UNSEEN_AFTER_S
    return IncidentState.UNKNOWN if is_unseen else state
