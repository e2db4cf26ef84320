"""Incidents and warnings, and the JSON documents that scripts read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import WarningKind

FORMAT = 1
Document = dict[str, Any]


def timestamp(unix_s: float | None) -> str | None:
    """A Unix time in ISO 8601, in UTC."""
    if unix_s is None:
        return None
    return datetime.fromtimestamp(unix_s, timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def parse_timestamp(text: str) -> datetime:
    """Reads what `timestamp` wrote, or raises ValueError. Python 3.10 cannot read the final Z by itself."""
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


@dataclass(frozen=True, slots=True)
class JobWarning:
    """Something that the job's owner should know, but that is not an incident."""

    kind: WarningKind
    message: str
    job: str = ""
    job_id: str = ""
    rank: int = -1  # -1 where it concerns no single rank
    owner_uid: int | None = None  # of the job


@dataclass(frozen=True)
class Incident:
    """The result of examining one job, which may show no fault. `IncidentRecord` is its stored form."""

    id: str
    job: str
    world_size: int
    verdict: Verdict | None  # None for healthy dumps and for evidence taken on demand
    job_id: str = ""
    namespace: str = ""
    status: str = "open"
    began_at: float | None = None  # Unix times
    detected_at: float | None = None
    timeout_left_s: float | None = None  # at detection
    dumped: tuple[int, ...] = ()
    missing_dumps: Mapping[int, str] = field(default_factory=dict)  # rank -> why
