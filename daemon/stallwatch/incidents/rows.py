"""An incident cut down to what lists and sums need. Rows fill the index, and outlive the incident's evidence."""

import calendar
import time
from collections.abc import Sequence
from typing import NamedTuple

from stallwatch.incidents.blame import culprit_nodes
from stallwatch.incidents.files import ID_TIME
from stallwatch.incidents.lost_time import LostTime, lost_time
from stallwatch.incidents.record import IncidentRecord
from stallwatch.incidents.state import UNSEEN_AFTER_S, IncidentState, last_seen_s, recorded_state
from stallwatch.model.ranks import rank_ranges
from stallwatch.model.text import printable

MAX_NAME, MAX_SUMMARY = 320, 1000
MAX_NODES = 64
MAX_BLAMED_NODES = 4  # an incident that blames more nodes says little about each
OPEN = IncidentState.OPEN.value


class Row(NamedTuple):
    """One incident or snapshot. Its texts are printable, and empty where they are not known.

    It is a flat tuple because there may be hundreds of thousands. Pruned incidents are stored by these names, so a new
    field needs a default.
    """

    id: str
    at: float  # the Unix time of the verdict
    job: str = ""
    name: str = ""  # the job's name without its Slurm id, which is new in each run
    job_id: str = ""
    namespace: str = ""
    owner_uid: int | None = None
    user: str = ""
    team: str = ""
    world_size: int = 0
    status: str = ""
    state: str = ""
    seen_at: float = 0.0  # when the job was last known to hang
    cause: str = ""
    reason: str = ""
    proven: bool = False
    undecided: bool = False
    summary: str = ""
    ranks: str = ""
    place: str = ""
    nodes: Sequence[str] = ()  # of the culprits
    blames_nodes: bool = False  # the fault may be that of the nodes, and not of the code or the data
    fingerprint: str = ""
    # As in LostTime.
    to_verdict_s: float = 0.0
    to_restart_s: float = 0.0
    to_moving_s: float = 0.0
    timeout_estimate_s: float | None = None
    is_complete: bool = False
    is_pruned: bool = False

    @property
    def lost(self) -> LostTime:
        return LostTime(
            self.to_verdict_s, self.to_restart_s, self.to_moving_s, self.timeout_estimate_s, self.is_complete
        )

    def as_of(self, now_s: float) -> "Row":
        """With the time that a job which still hangs has lost since its record was written."""
        if self.state != OPEN:
            return self
        if now_s - self.seen_at > UNSEEN_AFTER_S:
            return self._replace(state=IncidentState.UNKNOWN.value)
        waited_s, estimate_s = max(self.to_restart_s, now_s - self.at), self.timeout_estimate_s
        return self._replace(
            to_restart_s=waited_s, timeout_estimate_s=estimate_s and max(estimate_s, self.to_verdict_s + waited_s)
        )


def row_of(record: IncidentRecord, name: str = "") -> Row:
    """`name` is that of the record's folder, if it may differ from its id."""
    name, lost = name or record.id, lost_time(record)
    hosts = () if record.undecided else (culprit.host for culprit in record.culprits if culprit.host)
    nodes = sorted({*hosts, *record.faulty_nodes})
    first = record.culprits[0] if record.culprits else None
    place = f"{first.file.rpartition('/')[2]}:{first.line} in {first.function}" if first and first.file else ""
    return Row(
        id=name,
        at=record.detected_at.timestamp() if record.detected_at else _time_in(name),
        job=_text(record.job),
        name=_text(without_slurm_id(record.job, record.slurm_job)),
        job_id=_text(record.job_id),
        namespace=_text(record.namespace),
        owner_uid=record.owner_uid,
        user=_text(record.user),
        team=_text(record.team),
        world_size=max(record.world_size, 0),
        status=_text(record.status),
        state=recorded_state(record).value,
        seen_at=last_seen_s(record),
        cause=_text(record.cause),
        reason=_text(record.reason),
        proven=record.proven,
        undecided=record.undecided,
        summary=printable(record.summary, MAX_SUMMARY),
        ranks=rank_ranges(record.culprit_ranks),
        place=_text(f"near {place}" if place and first and first.approximate else place),
        nodes=tuple(map(_text, nodes[:MAX_NODES])),
        blames_nodes=bool(record.faulty_nodes or culprit_nodes(record)) and 0 < len(nodes) <= MAX_BLAMED_NODES,
        fingerprint=_text(record.fingerprint),
        to_verdict_s=round(lost.to_verdict_s, 3),
        to_restart_s=round(lost.to_restart_s, 3),
        to_moving_s=round(lost.to_moving_s, 3),
        timeout_estimate_s=lost.timeout_estimate_s and round(lost.timeout_estimate_s, 3),
        is_complete=lost.is_complete,
    )


def without_slurm_id(job: str, slurm_job: str | None) -> str:
    return job.removesuffix(f"-{slurm_job}") if slurm_job else job


def in_order(row: Row) -> tuple[str, float, str]:
    """The key that sorts oldest first. An id holds only whole seconds, so the verdict's time decides within one."""
    return row.id[:16], row.at, row.id


def _text(value: object) -> str:
    return printable(str(value or ""), MAX_NAME)


def _time_in(name: str) -> float:
    try:
        return calendar.timegm(time.strptime(name[:16], ID_TIME))
    except ValueError:
        return 0.0
