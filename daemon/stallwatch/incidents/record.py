"""The typed record of an incident, and how it is read from and written to `incident.json`.

The JSON is public and stays at format 1. Keys may be added, so a record keeps the keys that it does not know, and
writes back exactly what it read.
"""

from datetime import datetime, timezone
from enum import Enum
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, ValidationError

from stallwatch.model.frames import Frame
from stallwatch.model.incident import FORMAT, Document, Incident, parse_timestamp, timestamp
from stallwatch.model.ranks import rank_ranges
from stallwatch.model.recovery import ENDS_RANKS, Action, ActionKind, Outcome, fingerprint, first_decision
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, Reason, WarningKind, Word

T = TypeVar("T")
_Part = TypeVar("_Part", bound="Part")


class BadRecord(ValueError):
    """JSON that is not an incident. The message continues a sentence that starts with the file's name."""


class NewerRecord(BadRecord):
    """A record in a format that only a later release can read."""


class Status(Word):
    """The `status` of a record."""

    OPEN = "open"
    RESOLVED = "resolved"
    SNAPSHOT = "snapshot"  # evidence that was saved without an incident


class MissingCode(Word):
    """Why an incident has no dump from a rank."""

    NO_ANSWER = "no_answer"  # the rank's agent did not answer
    UNWATCHED = "unwatched"  # no agent has reported the rank
    UNAVAILABLE = "unavailable"  # the agent answered, but had no dump to send
    WRITE_FAILED = "write_failed"


def _read_time(value: object) -> object:
    time = parse_timestamp(value) if isinstance(value, str) else value
    if isinstance(time, datetime) and time.tzinfo is None:
        raise ValueError("a time needs its zone, as in 2026-12-25T05:12:32.100Z")
    return time


def _write_time(time: datetime) -> str:
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _word(kind: type[Enum]) -> BeforeValidator:
    """Reads a word as a member of `kind`. A word from a later release stays a plain string."""
    words = {member.value: member for member in kind}
    return BeforeValidator(lambda value: words.get(value, value) if isinstance(value, str) else value)


def now() -> datetime:
    return time_at(datetime.now(timezone.utc).timestamp())


def time_at(unix_s: float) -> datetime:
    """The time to put in a record: in UTC, and no finer than the JSON holds it."""
    time = datetime.fromtimestamp(unix_s, timezone.utc)
    return time.replace(microsecond=time.microsecond // 1000 * 1000)


Time = Annotated[datetime, BeforeValidator(_read_time), PlainSerializer(_write_time)]
Number = Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)]
Many = Annotated[tuple[T, ...], BeforeValidator(lambda value: tuple(value) if isinstance(value, list) else value)]


class Part(BaseModel):
    """A frozen JSON object with checked types. The record and each object inside it is one."""

    model_config = ConfigDict(strict=True, frozen=True, extra="allow", allow_inf_nan=False, defer_build=True)

    def with_changes(self: _Part, **changes: Any) -> _Part:
        """A copy in which these fields have new values."""
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)}")
        return self.model_copy(update=changes)

    def to_json(self) -> Document:
        """Plain dicts, lists and scalars, with the keys that were read or set."""
        document: Document = _plain(self.model_dump(by_alias=True, exclude_unset=True))
        return document


def _plain(value: Any) -> Any:
    # Pydantic's own JSON mode refuses the lone surrogates that file names can hold.
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value.value if isinstance(value, Enum) else value


class Place(Part):
    """A line of source code. All three fields are None where it is not known."""

    file: str | None = None
    line: Number | None = None
    function: str | None = None


class CulpritRecord(Place):
    """A rank that the verdict blames, and the line of the user's code that it is on."""

    rank: Number
    host: str | None = None
    approximate: bool = False  # the line is that of a nearby collective
    library: Place | None = None  # the line inside a package that the user's line called
    pod: str | None = None
    pod_uid: str | None = None


class SideRecord(Place):
    """Ranks that did the same thing, such as calling one collective from one line."""

    ranks: str  # ranges, such as '0-2, 5'
    action: str
    arguments: str = ""
    approximate: bool = False  # the line is a guess


class WaitRecord(Part):
    """`ranks` wait for `peers` in the operation `what`."""

    ranks: str
    peers: str
    what: str


class ExceptionRecord(Part):
    """The exception that a culprit raised. Its innermost frame comes first."""

    type: str
    message: str
    frames: Many[Place] = ()


class QuoteRecord(Part):
    """A line of the user's source that bears on the verdict, and what it shows."""

    claim: str
    text: str
    file: str
    line: Number
    function: str | None = None
    guessed: bool = False  # no rank was seen on this line


class MissingDump(Part):
    """A rank without a dump. `reason` is for people and `code` is for programs; older records have no code."""

    rank: Number
    reason: str
    code: Annotated[MissingCode | str | None, _word(MissingCode)] = None


class ProgressMarker(Part):
    """A rank's progress counter at the time of the verdict. Once it differs, the job has moved."""

    rank: Number
    progress: Number
    process: str = ""  # the rank's boot, pid and start time, which tell its attempt from others


class ActionRecord(Part):
    """One thing that stallwatch did about the incident. `time` is when it started."""

    action: Annotated[ActionKind | str, _word(ActionKind)]
    time: Time
    outcome: Annotated[Outcome | str, _word(Outcome)]
    detail: str = ""


class Revision(Part):
    """An earlier verdict on the same incident, which a new diagnosis has replaced."""

    replaced_at: Time
    cause: Annotated[Cause | str | None, _word(Cause)]
    reason: Annotated[Reason | str | None, _word(Reason)]
    proven: bool
    summary: str
    culprits: Many[CulpritRecord]


class WarningRecord(Part):
    """One line of `warnings.jsonl`."""

    time: Time
    kind: Annotated[WarningKind, _word(WarningKind)]
    job: str | None
    job_id: str | None
    rank: Number | None
    message: str
    node: str | None = None  # set if an agent gave the warning
    evidence: str | None = None  # the folder of a snapshot
    owner_uid: Number | None = None  # of the job


class IncidentRecord(Part):
    """One incident or snapshot: the job, the verdict, the evidence that was kept, and what happened since."""

    format: Number = FORMAT
    id: str
    job: str
    job_id: str | None = None
    namespace: str | None = None
    workload: str | None = None
    owner_uid: Number | None = None  # of the job; older records have none
    user: str | None = None
    team: str | None = None
    slurm_account: str | None = None
    slurm_job: str | None = None  # Slurm's id, whatever the job calls itself
    world_size: Number
    status: Annotated[Status | str, _word(Status)]

    cause: Annotated[Cause | str | None, _word(Cause)]  # None where no fault was found
    reason: Annotated[Reason | str | None, _word(Reason)]
    proven: bool
    summary: str
    culprits: Many[CulpritRecord]
    undecided: bool = False  # the culprits are only candidates
    group: str | None = None
    collective: Number | None = None
    sides: Many[SideRecord] = ()
    waits: Many[WaitRecord] = ()
    exception: ExceptionRecord | None = None
    quotes: Many[QuoteRecord] = ()
    notes: Many[str] = ()
    advice: str = ""
    fingerprint: str | None = None  # the same for the same bug
    action: Annotated[Action | str | None, _word(Action)] = None  # what should be done; `actions` is what was done
    action_reason: str = ""
    faulty_nodes: Many[str] = ()  # to leave out when the job runs again

    series: str | None = None  # the same for all attempts of one job
    attempt: Number | None = None  # counts from 1, over attempts that each ended in an incident
    previous_incident: str | None = None  # of the attempt before
    collectives: Number | None = None  # that every rank had called in this attempt
    loop_counters: dict[str, Number] = {}  # the script's own, such as `step`

    attempt_started_at: Time | None = None
    began_at: Time | None = None
    detected_at: Time | None = None
    resolved_at: Time | None = None
    moved_on_at: Time | None = None  # the job went on after a mismatch, which stays open as its data may be wrong
    ended_at: Time | None = None  # of the job
    ended_at_estimated: bool = False  # no coordinator saw it end
    restarted_at: Time | None = None  # when the next attempt started
    resumed_at: Time | None = None  # when training moved again, in this attempt or the next
    last_seen_at: Time | None = None  # the job still hung then
    timeout_left_s: float | None = None  # at detection

    dumps: Number = 0
    dumps_on_nodes: bool = False  # further dumps were left on the nodes
    missing_dumps: Many[MissingDump] = ()
    unfinished: bool = False  # the coordinator was killed before it had saved the evidence
    progress_markers: Many[ProgressMarker] = Field(default=(), alias="witnesses")
    revisions: Many[Revision] = ()  # oldest first
    actions: Many[ActionRecord] = ()

    @classmethod
    def from_json(cls, written: object) -> "IncidentRecord":
        """Checks what `json.loads` returned. Raises BadRecord."""
        if not isinstance(written, dict):
            raise BadRecord("is damaged: it is not a JSON object")
        if isinstance(version := written.get("format"), int) and version > FORMAT:
            raise NewerRecord(f"has format {version}, from a newer stallwatch; this one reads {FORMAT}")
        try:
            return cls.model_validate(written)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(str(step) for step in first["loc"] if "[" not in str(step))
            why = _JSON_TERMS.get(first["type"], first["msg"][:200])
            raise BadRecord(f"is damaged: {key}: {why}") from None

    @classmethod
    def of(cls, incident: Incident) -> "IncidentRecord":
        """The record of a fresh diagnosis."""
        return cls.model_validate(
            {
                "format": FORMAT,
                "id": incident.id,
                "job": incident.job,
                "job_id": incident.job_id,
                "namespace": incident.namespace or None,
                "world_size": incident.world_size,
                "status": incident.status,
                **_verdict_fields(incident.verdict),
                "began_at": timestamp(incident.began_at),
                "detected_at": timestamp(incident.detected_at),
                "timeout_left_s": None if incident.timeout_left_s is None else round(incident.timeout_left_s, 1),
                "dumps": len(incident.dumped),
                "missing_dumps": [
                    {"rank": rank, "reason": why, "code": MissingCode.UNAVAILABLE}
                    for rank, why in sorted(incident.missing_dumps.items())
                ],
            }
        )

    @property
    def culprit_ranks(self) -> tuple[int, ...]:
        return tuple(culprit.rank for culprit in self.culprits)

    @property
    def verdict_at(self) -> datetime | None:
        """When the present verdict was reached."""
        return self.revisions[-1].replaced_at if self.revisions else self.detected_at

    @property
    def over_at(self) -> datetime | None:
        """When the job moved again or ended. None while it may still hang."""
        return self.resolved_at or self.moved_on_at or self.ended_at

    @property
    def ending(self) -> ActionRecord | None:
        """The action by which stallwatch ends the job's ranks, once it has started."""
        return next((each for each in self.actions if each.action in ENDS_RANKS), None)

    def with_verdict_of(self, other: "IncidentRecord") -> "IncidentRecord":
        """This incident with the verdict of `other`. Its own verdict goes into `revisions`."""
        old = Revision(replaced_at=now(), **{name: getattr(self, name) for name in _KEPT_IN_REVISION})
        verdict = {name: getattr(other, name) for name in _VERDICT_FIELDS}
        return self.with_changes(**verdict, revisions=(*self.revisions, old))


_JSON_TERMS = {
    "model_type": "should be an object",
    "tuple_type": "should be a list",
    "is_instance_of": "should be a string",
    "datetime_type": "should be a time, as a string",
}
_KEPT_IN_REVISION = ("cause", "reason", "proven", "summary", "culprits")
_VERDICT_FIELDS = (
    *_KEPT_IN_REVISION,
    *("undecided", "group", "collective", "sides", "waits", "exception", "quotes", "notes", "advice"),
    *("fingerprint", "action", "action_reason", "faulty_nodes", "loop_counters"),
)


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
            | {"approximate": side.approximate}
            for side in verdict.sides
        ],
        "waits": [
            {"ranks": rank_ranges(wait.ranks), "peers": rank_ranges(wait.peers), "what": wait.what}
            for wait in verdict.waits
        ],
        "exception": failure
        and {"type": failure.type, "message": failure.message, "frames": [_place(frame) for frame in failure.frames]},
        "quotes": [{"claim": x.claim, "text": x.text, **_place(x.place), "guessed": x.guessed} for x in verdict.quotes],
        "notes": list(verdict.notes),
        "advice": verdict.advice,
        "fingerprint": fingerprint(verdict),
        "loop_counters": {each.name: each.value for each in verdict.loop_counters},
        **first_decision(verdict)._asdict(),
    }
