"""The settings that decide when a job is called stalled, whether it is aborted, and which dumps are collected."""

import math
from dataclasses import dataclass, field, replace

from stallwatch.coordinator.jobs.summary import JobSummary
from stallwatch.model.text import counted, duration
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import OnIncident
from stallwatch.settings.recovery import RecoverySettings
from stallwatch.settings.schema import DEFAULT_GATHER_ALL_UP_TO, DEFAULT_SAMPLE_EVERY_S

DEFAULT_STALL_AFTER_S = 60.0
STARTUP_FACTOR = 5  # a job that is starting gets this many times as long
IDLE_FACTOR = 4  # so does a job in which nobody waits in a collective, or a part of a job whose rest is moving
WARN_AT_SHARE = 0.5  # of a timeout
DETAILED_RANKS = 64  # the most ranks whose frames and source are read for one verdict


@dataclass(frozen=True)
class Policy:
    """The user's choices for one job, or the coordinator's defaults for all."""

    stall_after: float | None = None  # None where the user has not chosen one
    abort: bool = False  # whether jobs may be ended, as under `abort` and `recover`
    sample_every: float = DEFAULT_SAMPLE_EVERY_S
    gather_all_up_to: int = DEFAULT_GATHER_ALL_UP_TO
    recover: bool = False
    recovery: RecoverySettings = field(default_factory=RecoverySettings)
    hard_limit: float | None = None

    def for_job(self, stall_after: float, on_incident: str, hard_limit: float = 0.0) -> "Policy":
        """What a job or its agent has set wins. Zero and the empty string mean that it has set nothing."""
        abort = on_incident in (OnIncident.ABORT, OnIncident.RECOVER) if on_incident else self.abort
        recover = on_incident == OnIncident.RECOVER if on_incident else self.recover
        stall, limit = stall_after or self.stall_after, hard_limit or self.hard_limit
        return replace(self, stall_after=stall, abort=abort, recover=recover, hard_limit=limit)

    def threshold_s(self, job: JobSummary) -> float:
        """How long a late rank may show no sign of work."""
        return (self.stall_after or DEFAULT_STALL_AFTER_S) * (1 if job.joined else STARTUP_FACTOR)

    def ending_threshold_s(self, job: JobSummary) -> float:
        """How long a job must be idle before a verdict that is not proven may end it."""
        return self.threshold_s(job) + (self.recovery.delay if self.recover and self.stall_after is None else 0.0)

    def limit_left_s(self, waited_s: float) -> float:
        """How much longer a wait may last until it reaches the hard limit."""
        return (self.hard_limit or math.inf) - waited_s

    def aborts(self, proven: bool) -> bool:
        """A verdict that is not proven rests on a threshold, so it ends a job only if the user has chosen that."""
        return self.abort and (proven or self.recover or self.stall_after is not None)

    def describe(self, job: JobSummary) -> str:
        """For the job's log: how many ranks are watched, and what happens on an incident."""
        ranks = counted(job.world_size, "rank")
        if job.ranks < job.world_size:
            ranks = (
                f"only {job.ranks:,} of its {ranks} (the others need STALLWATCH=1, and an agent with this coordinator)"
            )
        stall = f"a stall of {duration(self.stall_after or DEFAULT_STALL_AFTER_S)}"
        if self.hard_limit:
            ranks += f", with a hard limit of {duration(self.hard_limit)} on any wait"
        if not self.abort:
            return f"{ranks}. A proven hang, or {stall}, is reported here, and the job is left running."
        if self.recover:
            idle = f"a stall of {duration(self.ending_threshold_s(job))}"
            return f"{ranks}. After a proven hang, or {idle}, the job is stopped, tried again or moved off a node."
        if self.stall_after is None:
            return f"{ranks}. A proven hang is reported here and ends the job. After {stall} it is only reported."
        return f"{ranks}. A proven hang, or {stall}, is reported here and ends the job."

    def wanted_dumps(self, world_size: int, verdict: Verdict | None) -> frozenset[int]:
        """The ranks whose dumps go into the incident's folder. The others stay on their nodes."""
        is_small = world_size <= self.gather_all_up_to
        return frozenset(range(world_size) if is_small else representatives(world_size, verdict))


def representatives(world_size: int, verdict: Verdict | None) -> list[int]:
    """The ranks to read in detail: the culprits, and a few of every other kind."""
    if world_size <= DETAILED_RANKS:
        return list(range(world_size))
    ranks: list[int] = []
    if verdict:
        ranks += verdict.culprit_ranks[: DETAILED_RANKS // 2]
        ranks += [rank for side in verdict.sides for rank in side.ranks[:2]]
        ranks += [rank for wait in verdict.waits for rank in wait.ranks[:2]]
    ranks += range(0, world_size, max(1, world_size // (8 if verdict else DETAILED_RANKS)))
    return list(dict.fromkeys(ranks))[:DETAILED_RANKS]
