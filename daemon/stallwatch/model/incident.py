"""Incidents and warnings, and the JSON documents that scripts read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from stallwatch.model.frames import Frame
from stallwatch.model.ranks import rank_ranges
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import WarningKind

FORMAT = 1
OPEN, RESOLVED = "open", "resolved"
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


@dataclass(frozen=True)
class Incident:
    """One fault of one job: its verdict, its times, and which ranks' dumps were collected."""

    id: str
    job: str
    world_size: int
    verdict: Verdict | None  # None for healthy dumps and for evidence taken on demand
    job_id: str = ""
    namespace: str = ""
    status: str = OPEN
    began_at: float | None = None  # Unix times
    detected_at: float | None = None
    timeout_left_s: float | None = None  # at detection
    dumped: tuple[int, ...] = ()
    missing_dumps: Mapping[int, str] = field(default_factory=dict)  # rank -> why

    def document(self) -> Document:
        """The content of incident.json."""
        return {
            "format": FORMAT,
            "id": self.id,
            "job": self.job,
            "job_id": self.job_id,
            "namespace": self.namespace or None,
            "world_size": self.world_size,
            "status": self.status,
            **_verdict_fields(self.verdict),
            "began_at": timestamp(self.began_at),
            "detected_at": timestamp(self.detected_at),
            "timeout_left_s": None if self.timeout_left_s is None else round(self.timeout_left_s, 1),
            "dumps": len(self.dumped),
            "missing_dumps": [{"rank": rank, "reason": why} for rank, why in sorted(self.missing_dumps.items())],
        }


def _place(frame: Frame | None) -> Document:
    if frame is None:
        return {"file": None, "line": None, "function": None}
    return {"file": frame.file, "line": frame.line, "function": frame.function}


def _verdict_fields(verdict: Verdict | None) -> Document:
    if verdict is None:
        return {"cause": None, "reason": None, "proven": False, "summary": "No fault was found.", "culprits": []}
    failure = verdict.failure
    return {
        "cause": verdict.cause.value,
        "reason": verdict.reason.value,
        "proven": verdict.proven,
        "summary": verdict.summary,
        "culprits": [
            {
                "rank": culprit.rank,
                "host": culprit.host or None,
                **_place(culprit.place),
                "approximate": culprit.approximate,
                "library": culprit.library and _place(culprit.library),
            }
            for culprit in verdict.culprits
        ],
        "undecided": verdict.undecided,
        "group": verdict.group and verdict.group.label,
        "collective": verdict.position or None,
        "sides": [
            {"ranks": rank_ranges(side.ranks), "action": side.action, "arguments": side.arguments, **_place(side.place)}
            for side in verdict.sides
        ],
        "waits": [
            {"ranks": rank_ranges(wait.ranks), "peers": rank_ranges(wait.peers), "what": wait.what}
            for wait in verdict.waits
        ],
        "exception": failure
        and {"type": failure.type, "message": failure.message, "frames": [_place(frame) for frame in failure.frames]},
        "quotes": [{"claim": quote.claim, "text": quote.text, **_place(quote.place)} for quote in verdict.quotes],
        "notes": list(verdict.notes),
        "advice": verdict.advice,
    }
