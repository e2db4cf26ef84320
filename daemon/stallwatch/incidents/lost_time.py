"""How long an incident kept its job from training.

    fault --to_verdict--> verdict --to_restart--> restart --to_moving--> training again

If the job is not restarted, the second part runs until it moves again or ends, and there is no third. Only time that
was seen counts: where an end is not known, the count stops at the last sign of the hang.
"""

from typing import NamedTuple

from stallwatch.incidents.record import IncidentRecord, Status
from stallwatch.incidents.state import last_seen_s
from stallwatch.model.vocabulary import Cause

# A job that comes back later than this has given up its GPUs in the meantime, so the gap is not counted.
MAX_RESTART_GAP_S = 1800.0


class LostTime(NamedTuple):
    """Seconds of wall time. Times the job's ranks, they are GPU seconds."""

    to_verdict_s: float = 0.0
    to_restart_s: float = 0.0
    to_moving_s: float = 0.0
    timeout_estimate_s: float | None = None  # the whole loss, had the job waited for PyTorch's timeout
    is_complete: bool = False  # otherwise more was lost than is known, or the job still hangs

    @property
    def total_s(self) -> float:
        return self.to_verdict_s + self.to_restart_s + self.to_moving_s


def lost_time(record: IncidentRecord) -> LostTime:
    if record.detected_at is None or record.status is Status.SNAPSHOT:
        return LostTime()
    detected = record.detected_at.timestamp()
    to_verdict = max(0.0, detected - record.began_at.timestamp()) if record.began_at else 0.0
    if moved_at := record.resolved_at or record.moved_on_at:
        to_recovery = max(0.0, min(record.resumed_at or moved_at, moved_at).timestamp() - detected)
        return LostTime(to_verdict, to_recovery, 0.0, to_verdict + to_recovery, is_complete=True)

    seen_end = None if record.ended_at_estimated else record.ended_at
    ended = max(detected, seen_end.timestamp() if seen_end else last_seen_s(record))
    until, to_moving, is_complete = ended, 0.0, seen_end is not None
    if record.restarted_at and (restarted := record.restarted_at.timestamp()) - ended <= MAX_RESTART_GAP_S:
        # A launcher may restart a crashed job before the verdict is out.
        until, is_complete = max(detected, restarted), record.resumed_at is not None
        to_moving = max(0.0, record.resumed_at.timestamp() - until) if record.resumed_at else 0.0
    lost = LostTime(to_verdict, until - detected, to_moving, None, is_complete)

    if record.cause is Cause.EXITED and seen_end and not record.ending:
        return lost._replace(timeout_estimate_s=lost.total_s)  # it ended by itself, with no timeout to wait for
    if record.timeout_left_s is None:
        return lost
    not_waited_s = max(0.0, record.timeout_left_s - (ended - detected))
    return lost._replace(timeout_estimate_s=lost.total_s + not_waited_s)
