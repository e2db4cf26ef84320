"""What the state machine is told (events), and what it asks its driver to do (effects).

Most effects are questions: the driver answers each with the event that its docstring names.
"""

from dataclasses import dataclass

from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.cluster import CollectEvidence
from stallwatch.model.collectives import Group
from stallwatch.model.evidence import Evidence
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import WarningKind

ENTRIES_AND_STACKS = CollectEvidence((), max_entries=0)  # the collector fills in the processes and the size


@dataclass(frozen=True)
class Diagnosis:
    """Evidence, and the verdict on it. The verdict is None where nothing is wrong."""

    verdict: Verdict | None
    evidence: Evidence


@dataclass(frozen=True)
class PastEvidence:
    """The evidence of an earlier inspection. Two inspections that agree show that nothing is moving."""

    collected_at: float
    evidence: Evidence


@dataclass(frozen=True)
class Scope:
    """What the diagnosis cannot tell from one reading of the ranks. See `Evidence` for the fields."""

    idle: bool = False
    part_still_s: float = 0.0


# Effects


@dataclass(frozen=True)
class AdoptIncidents:
    """Take over the incidents that an earlier coordinator left open for this job. Answered by `Adopted`."""

    job_age_s: float  # an older incident belongs to an earlier attempt, and is not taken over


@dataclass(frozen=True)
class Greet:
    """Say in the job's log that it is watched."""

    text: str  # how many ranks are, and what happens on an incident


@dataclass(frozen=True)
class Inspect:
    """Read the ranks in a way that is safe for a moving job, and diagnose them. Answered by `Inspected`."""

    started_at: float
    request: CollectEvidence = ENTRIES_AND_STACKS
    reported: frozenset[Group] = frozenset()  # groups whose mismatch already has an incident
    previous: PastEvidence | None = None
    stall: Diagnosis | None = None  # the previous diagnosis, if it was a stall and the job has not moved since
    only_mismatch: bool = False  # it follows up a sample, so the job may well be moving
    scope: Scope = Scope()


@dataclass(frozen=True)
class Sample:
    """Compare checksums of what the ranks have called, to find a mismatch that does not hang. Answered by `Sampled`."""


@dataclass(frozen=True)
class Confirm:
    """Read the ranks again, with source lines, even where that is not safe while they move. Answered by `Confirmed`."""

    inspection: Inspect
    verdict: Verdict
    evidence: Evidence
    began_at: float  # when the fault happened


@dataclass(frozen=True)
class OpenIncident:
    """Record and announce a verdict, as a new incident or in place of an earlier verdict. Answered by `Opened`."""

    verdict: Verdict
    evidence: Evidence
    began_at: float
    revises: str | None = None  # an incident's id


@dataclass(frozen=True)
class Recheck:
    """Diagnose the job of an adopted incident, to save its evidence or to abort it. Answered by `Rechecked`."""

    was_proven: bool
    scope: Scope = Scope()


@dataclass(frozen=True)
class SaveEvidence:
    """Collect the dumps of an incident, and write its folder. Answered by `DumpsCollected`."""

    incident: str
    diagnosis: Diagnosis


@dataclass(frozen=True)
class InspectForWarning:
    """Read the ranks for the evidence that goes with a warning. Answered by `InspectedForWarning`."""

    kind: WarningKind


@dataclass(frozen=True)
class Warn:
    """Save a snapshot of the evidence, and give a warning that points to it."""

    kind: WarningKind
    message: str
    diagnosis: Diagnosis
    by_rank: tuple[tuple[int, str], ...] = ()  # in place of `message`: one warning for each of these ranks


@dataclass(frozen=True)
class Abort:
    """End the job's ranks because of this incident."""

    incident: str


@dataclass(frozen=True)
class NoteRecovery:
    """Record that the job is moving again."""

    incident: str
    resolves: bool  # False for a mismatch, which may have corrupted the job's data


@dataclass(frozen=True)
class RunDetectors:
    """Look for stragglers and uneven data loaders in the ranks' latest statuses."""


@dataclass(frozen=True)
class Explain:
    """Say why the machine is not acting, in the debug log and in the API."""

    text: str


# Events


@dataclass(frozen=True)
class Tick:
    """An agent has reported, or time has passed."""


@dataclass(frozen=True)
class Adopted:
    """The incidents that were left open, oldest first, each with the seconds since its latest verdict."""

    incidents: tuple[tuple[IncidentRecord, float], ...] = ()


@dataclass(frozen=True)
class Inspected:
    """The result of an `Inspect`."""

    inspection: Inspect
    diagnosis: Diagnosis
    collected_at: float | None  # None if only the late ranks were read again


@dataclass(frozen=True)
class Sampled:
    """For each group whose members disagree, where the disagreement starts."""

    disputed: tuple[tuple[Group, int], ...] = ()
    reading_s: float = 0.0  # the longest that the sample held a rank's GIL


@dataclass(frozen=True)
class Confirmed:
    """The result of a `Confirm`, which may differ from the verdict that was to be confirmed."""

    confirmation: Confirm
    diagnosis: Diagnosis


@dataclass(frozen=True)
class Opened:
    """The incident is recorded and announced."""

    record: IncidentRecord
    diagnosis: Diagnosis


@dataclass(frozen=True)
class Rechecked:
    """The result of a `Recheck`."""

    diagnosis: Diagnosis


@dataclass(frozen=True)
class DumpsCollected:
    """The dumps are saved, or are in memory while a slow disk takes them. Ending the ranks now loses no evidence."""

    verdict: Verdict | None


@dataclass(frozen=True)
class InspectedForWarning:
    """The result of an `InspectForWarning`."""

    kind: WarningKind
    diagnosis: Diagnosis


Question = AdoptIncidents | Inspect | Sample | Confirm | OpenIncident | Recheck | SaveEvidence | InspectForWarning
Effect = Question | Greet | Warn | Abort | NoteRecovery | RunDetectors | Explain
Event = Tick | Adopted | Inspected | Sampled | Confirmed | Opened | Rechecked | DumpsCollected | InspectedForWarning
