"""What the state machine remembers about an open incident, and the rules for its recovery and its revision."""

import math
from dataclasses import dataclass

from stallwatch.coordinator.jobs.summary import JobSummary
from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.evidence import Evidence
from stallwatch.model.recovery import Outcome
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause

RECOVERY_HOLDS_S = 1.0
INSPECTIONS_PER_CHANGE = 3  # a deadlock needs two inspections that agree, and the first may come too early
_TIMEOUT_SLACK_S = 1.0


def changes_in(job: JobSummary) -> tuple[int, ...]:
    """The counts that differ whenever something has happened that could change a verdict."""
    return job.progress, job.failed, job.ended, job.reachable


@dataclass(eq=False)
class TrackedIncident:
    """An incident of a live job. `record` is as it was at the latest verdict."""

    record: IncidentRecord
    verdict_at: float
    seen_changes: tuple[int, ...] = ()
    needs_recheck: bool = False  # an earlier coordinator stopped before it had saved the evidence or aborted the job
    has_dumps: bool = False
    held_back_until: float | None = None  # its job is spared for now, and is inspected again after this time
    held_back_because: str = ""
    is_being_ended: bool = False
    is_final: bool = False  # no later verdict may replace this one
    inspections_left: int = 0
    timeout_at: float = math.inf
    recovering_since: float | None = None

    @property
    def abort_outcome(self) -> Outcome | str | None:
        return self.record.ending.outcome if self.record.ending else None

    def observe(self, now: float, job: JobSummary) -> None:
        has_timed_out = now >= self.timeout_at - _TIMEOUT_SLACK_S
        if job.timeout_left_s is not None:
            self.timeout_at = now + job.timeout_left_s
        # What follows a timeout or a signal is only the job being torn down, and says nothing about the cause.
        if self.record.proven or has_timed_out or (job.ever_told_to_end and not job.failed):
            self.is_final = True
        if changes_in(job) != self.seen_changes:
            self.seen_changes, self.inspections_left = changes_in(job), INSPECTIONS_PER_CHANGE
        if not self.is_recovering(now, job):
            self.recovering_since = None
        elif self.recovering_since is None:
            self.recovering_since = now

    @property
    def wants_inspection(self) -> bool:
        return self.inspections_left > 0 and not self.is_final and self.recovering_since is None

    def has_moved(self, job: JobSummary) -> bool:
        return any(job.progress_of(each.rank) not in (None, each.progress) for each in self.record.progress_markers)

    def wait_has_ended(self, now: float, job: JobSummary) -> bool:
        """Whether the job has moved, and the wait that the incident is about has ended."""
        return self.has_moved(job) and max(job.waited_s, job.longest_still_s) < now - self.verdict_at

    def is_recovering(self, now: float, job: JobSummary) -> bool:
        has_moved = self.wait_has_ended(now, job)
        return has_moved and not (job.failed or job.ever_told_to_end or self.record.cause is Cause.EXITED)

    def has_recovered(self, now: float, job: JobSummary) -> bool:
        """A timeout and the clean-up after it also move the counters, so a recovery counts only once it has lasted."""
        return self.recovering_since is not None and (now - self.recovering_since >= RECOVERY_HOLDS_S or not job.live)

    def covers(self, verdict: Verdict) -> bool:
        """Whether this is the same mismatch again. Its entries remain, and one that does not hang often repeats."""
        if not (self.record.cause is verdict.cause is Cause.MISMATCH and verdict.group and verdict.position):
            return False
        is_same_group = self.record.group == verdict.group.label
        return is_same_group and (self.record.collective == verdict.position or verdict.finished)

    def is_replaced_by(self, verdict: Verdict, evidence: Evidence, job: JobSummary) -> bool:
        """Whether a new verdict says something else, and is at least as certain about whom it blames."""
        old, new = set(self.record.culprit_ranks), set(verdict.culprit_ranks)
        if not verdict.proven and (not new or verdict.undecided or (verdict.cause, new) == (self.record.cause, old)):
            return False
        if verdict.cause is Cause.EXITED:
            # The death of a rank that was only waiting, or of one that the launcher ended, explains nothing.
            were_told = any(evidence.ranks[rank].told_to_end for rank in new if rank in evidence.ranks)
            return bool(new) and (new <= old or not old) and not were_told
        # Once some rank has failed or gone silent, its peers seem to wait for it. That does not clear the culprit.
        return bool(new & old) or not old or not (job.failed or job.reachable < job.live)
