"""When to inspect a job, and when to sample it. Every inspection costs the job some time, so they are kept rare."""

from collections import deque

from stallwatch.coordinator.jobs.summary import JobSummary
from stallwatch.coordinator.monitor.messages import Diagnosis, Inspected, PastEvidence, Scope
from stallwatch.coordinator.monitor.policy import DEFAULT_STALL_AFTER_S, WARN_AT_SHARE, Policy
from stallwatch.model.cluster import STILL_AFTER_S
from stallwatch.model.vocabulary import Cause

MIN_GAP_S, MAX_GAP_S = 0.3, 10.0  # between two inspections; the gap doubles while the job does not move
AFTER_EXIT_S = 0.5  # time for the peers of a rank that has ended to fail and to report it
RUN_AHEAD_S = 2.0
FIRST_SAMPLE_S = 10.0
# Samples that hold a rank's GIL for longer than this are taken less often, in proportion. With the default
# sample_every, they then take 0.01% of the time. A job's first samples may cost more, as most mismatches show early.
CHEAP_SAMPLE_S, CHEAP_EARLY_SAMPLE_S, EARLY_S = 0.0055, 0.05, 60.0
MAX_SAMPLE_SLOWDOWN = 60
_USUAL_WAITS = 3
_USUAL_WINDOW_S = 600.0


class InspectionDelay:
    """How long a job must wait before it is inspected.

    Some jobs pause often, for example for checkpoints. After three waits in ten minutes that ended by themselves, the
    delay is 1.5 times the third longest of them, but never more than half of the stall threshold.
    """

    def __init__(self) -> None:
        self._waits: deque[tuple[float, float]] = deque(maxlen=32)

    def note_harmless_wait(self, now: float, seconds: float) -> None:
        self._waits.append((now, seconds))

    def seconds(self, now: float, threshold_s: float) -> float:
        recent = sorted(seconds for at, seconds in self._waits if now - at < _USUAL_WINDOW_S)
        if len(recent) < _USUAL_WAITS:
            return STILL_AFTER_S
        return max(STILL_AFTER_S, min(1.5 * recent[-_USUAL_WAITS], threshold_s / 2))


class Schedule:
    """The times of one job's next inspection and next sample, and what its last inspection found."""

    def __init__(self, policy: Policy, now: float) -> None:
        self.inspect_at, self._began_at = 0.0, now
        self.sample_at = now + min(FIRST_SAMPLE_S, policy.sample_every)
        self.previous: PastEvidence | None = None
        self.stall: Diagnosis | None = None
        self.policy = policy
        self._delay = InspectionDelay()
        self._gap_s = MIN_GAP_S
        self._longest_wait_s = 0.0
        self._progress = 0
        self._part_inspect_at = 0.0  # for a part of the job that has stopped while the rest moves
        self._endings = (0, 0)

    def observe(self, now: float, job: JobSummary) -> bool:
        """Takes in the job's latest state. Returns whether a wait has ended since the last call."""
        has_moved = job.progress != self._progress or job.suspended
        self._progress = job.progress
        wait_has_ended = has_moved and not self._is_running_ahead(job)
        if has_moved:
            self.stall = None
        if wait_has_ended:
            if self._longest_wait_s >= STILL_AFTER_S and job.joined:
                self._delay.note_harmless_wait(now, self._longest_wait_s)
            self._longest_wait_s = 0.0
            if not job.failed and job.timeout_share < WARN_AT_SHARE:
                self.previous = None
                self._start_over(0.0)
        if job.waiting:
            self._longest_wait_s = max(self._longest_wait_s, self._wait_s(job))
        if (job.failed, job.ended) != self._endings:
            self._endings = job.failed, job.ended
            self._start_over(now + AFTER_EXIT_S)
        return wait_has_ended

    def delay_s(self, now: float, job: JobSummary) -> float:
        return self._delay.seconds(now, min(self.policy.threshold_s(job), self.policy.limit_left_s(0.0)))

    def is_suspect(self, now: float, job: JobSummary) -> bool:
        waits_long = job.waiting and self._wait_s(job) >= self.delay_s(now, job)
        has_stopped = self.scope(job).idle or (self._is_part_overdue(job) and now >= self._part_inspect_at)
        return waits_long or has_stopped or job.failed > 0 or job.timeout_share >= WARN_AT_SHARE

    def scope(self, job: JobSummary) -> Scope:
        """Whether the job is idle with nothing in flight, or some ranks have stopped while others move."""
        threshold_s = self.policy.threshold_s(job)
        if not job.waiting:
            is_overdue = job.idle_s >= threshold_s or self.policy.limit_left_s(job.still_s) <= 0
            return Scope(idle=is_overdue and job.distributed and job.live > 0)
        # A rank counts as moving if it has made progress in the second half of the longest wait.
        half_s = job.longest_still_s / 2
        is_partial = job.longest_still_s >= RUN_AHEAD_S and job.still_s < min(half_s, threshold_s) and not job.failed
        return Scope(part_still_s=half_s if is_partial else 0.0)

    def remember(self, result: Inspected, job: JobSummary) -> None:
        if result.diagnosis.verdict:
            # The answers bring each rank's latest counters. That is no new progress, as the evidence includes it.
            self._progress = job.progress
        if result.collected_at is not None:
            self.previous = PastEvidence(result.collected_at, result.diagnosis.evidence)
        verdict = result.diagnosis.verdict
        is_stall = verdict is not None and verdict.cause is Cause.STALLED and not result.inspection.only_mismatch
        self.stall = result.diagnosis if is_stall and result.inspection.scope == Scope() else None

    def plan_next_inspection(self, now: float, started_at: float, due_s: float) -> None:
        """`due_s` is how long the verdict of the inspection that has just ended must still be held back."""
        took_s = now - started_at
        # Inspections take at most a fifth of the time, however large the job is.
        gap_s = min(due_s - took_s, max(self._gap_s, 4 * took_s))
        self.inspect_at = now + max(MIN_GAP_S, gap_s)
        self._gap_s = min(2 * self._gap_s, MAX_GAP_S)
        # A rank may rightly wait all day for others that are training, so those inspections are further apart.
        longest_gap_s = min(self.policy.stall_after or DEFAULT_STALL_AFTER_S, self.policy.limit_left_s(0.0))
        self._part_inspect_at = now + max(MIN_GAP_S, min(due_s, longest_gap_s))

    def plan_next_sample(self, now: float, reading_s: float = 0.0) -> None:
        cheap_s = CHEAP_EARLY_SAMPLE_S if now - self._began_at < EARLY_S else CHEAP_SAMPLE_S
        slowdown = min(max(reading_s / cheap_s, 1), MAX_SAMPLE_SLOWDOWN)
        self.sample_at = now + self.policy.sample_every * slowdown

    def _start_over(self, inspect_at: float) -> None:
        self.inspect_at, self._gap_s, self.stall = inspect_at, MIN_GAP_S, None

    def _is_part_overdue(self, job: JobSummary) -> bool:
        return job.longest_still_s >= min(self.policy.threshold_s(job), self.policy.limit_left_s(0.0))

    def _is_running_ahead(self, job: JobSummary) -> bool:
        """Whether one operation is stuck on a GPU while the ranks go on queueing more behind it.

        If that goes on for longer than the stall threshold, the job has left the operation open on purpose.
        """
        return not job.suspended and RUN_AHEAD_S <= job.waited_s < self.policy.threshold_s(job)

    def _wait_s(self, job: JobSummary) -> float:
        return max(job.still_s, job.waited_s if self._is_running_ahead(job) else 0.0)
