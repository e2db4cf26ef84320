"""What the diagnosis concludes."""

from dataclasses import dataclass

from stallwatch.model.collectives import Group
from stallwatch.model.evidence import Failure
from stallwatch.model.frames import Frame
from stallwatch.model.vocabulary import Cause, Reason


@dataclass(frozen=True, slots=True)
class Culprit:
    rank: int
    host: str = ""
    place: Frame | None = None  # the user's own line
    library: Frame | None = None  # the line inside a package that the user's line called
    approximate: bool = False  # the place is that of a nearby entry


@dataclass(frozen=True, slots=True)
class Side:
    """Ranks that did the same thing."""

    ranks: tuple[int, ...]
    action: str  # such as 'all_reduce' or 'has not called it'
    arguments: str = ""
    place: Frame | None = None
    has_no_entry: bool = False  # in a mismatch: what these ranks call at that position is not known


@dataclass(frozen=True, slots=True)
class WaitsFor:
    ranks: tuple[int, ...]
    peers: tuple[int, ...]
    what: str  # such as 'all_reduce #12 in group default_pg'


@dataclass(frozen=True, slots=True)
class Quote:
    """A line of the user's source that bears on the verdict."""

    claim: str  # such as 'Only rank 0 took this branch'
    place: Frame
    text: str


@dataclass(frozen=True, slots=True)
class Verdict:
    cause: Cause
    proven: bool
    summary: str
    culprits: tuple[Culprit, ...] = ()
    undecided: bool = False  # the evidence does not single anyone out: the culprits are all the candidates
    reason: Reason = Reason.UNKNOWN
    group: Group | None = None
    position: int = 0  # the collective at which it went wrong, or 0
    finished: bool = False  # the mismatched operation has finished, so nothing hangs in it
    sides: tuple[Side, ...] = ()
    waits: tuple[WaitsFor, ...] = ()
    failure: Failure | None = None  # a culprit's own exception
    quotes: tuple[Quote, ...] = ()
    notes: tuple[str, ...] = ()  # further evidence, a sentence each
    advice: str = ""

    @property
    def culprit_ranks(self) -> tuple[int, ...]:
        return tuple(culprit.rank for culprit in self.culprits)
