"""What the diagnosis concludes."""

from dataclasses import dataclass

from stallwatch.model.collectives import Group
from stallwatch.model.evidence import Failure, LoopCounter
from stallwatch.model.frames import Frame
from stallwatch.model.vocabulary import Cause, Reason


@dataclass(frozen=True, slots=True)
class Culprit:
    """A rank that caused the incident, and the line at which it did."""

    rank: int
    host: str = ""
    place: Frame | None = None  # the user's own line
    library: Frame | None = None  # the line inside a package that the user's line called
    approximate: bool = False  # the place is that of a nearby entry


@dataclass(frozen=True, slots=True)
class Side:
    """Ranks that did the same thing at the same line. It is one row of a verdict's table."""

    ranks: tuple[int, ...]
    action: str  # such as 'all_reduce' or 'has not called it'
    arguments: str = ""
    place: Frame | None = None
    has_no_entry: bool = False  # in a mismatch: what these ranks call at that position is not known
    approximate: bool = False  # the place is a guess


@dataclass(frozen=True, slots=True)
class WaitsFor:
    """One wait: `ranks` are waiting for `peers` in the operation `what`."""

    ranks: tuple[int, ...]
    peers: tuple[int, ...]
    what: str  # such as 'all_reduce #12 in group default_pg'


@dataclass(frozen=True, slots=True)
class Quote:
    """A line of the user's source that explains the verdict, or of a log. A log's line has no function."""

    claim: str  # such as 'Only rank 0 took this branch'
    place: Frame
    text: str
    guessed: bool = False  # the source suggests it, but no rank was seen on this line


@dataclass(frozen=True, slots=True)
class Verdict:
    """What is wrong with a job, which ranks caused it, and what to do.

    Its texts are for people: never branch on them.
    """

    cause: Cause
    proven: bool  # recorded facts show the fault, so waiting longer cannot help
    summary: str
    culprits: tuple[Culprit, ...] = ()
    undecided: bool = False  # the evidence does not point to one side, so `culprits` lists the candidates, if any
    reason: Reason = Reason.UNKNOWN
    faulty_nodes: tuple[str, ...] = ()  # the hosts against whose hardware there is evidence
    during_shutdown: bool = False  # the job had been told to end before the fault
    loop_counters: tuple[LoopCounter, ...] = ()  # how far the job had come
    group: Group | None = None
    position: int = 0  # the collective at which it went wrong, or 0
    finished: bool = False  # the mismatched operation has finished, so nothing hangs in it
    sides: tuple[Side, ...] = ()
    waits: tuple[WaitsFor, ...] = ()
    failure: Failure | None = None  # a culprit's own exception
    quotes: tuple[Quote, ...] = ()
    notes: tuple[str, ...] = ()  # further evidence, a sentence each
    advice: str = ""
    nodes: tuple[str, ...] = ()  # to blame, where a log shows the node and perhaps none of its ranks
    idle: bool = False  # no rank waits in a collective or holds an exception, so the job may only be waiting
    in_debugger: bool = False  # some rank is, so somebody may be working on the job
    partial: bool = False  # other ranks of the job are still making progress

    @property
    def culprit_ranks(self) -> tuple[int, ...]:
        return tuple(culprit.rank for culprit in self.culprits)
