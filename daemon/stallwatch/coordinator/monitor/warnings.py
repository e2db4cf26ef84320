"""When a wait deserves a warning, and what the warning says. Each is given once for each wait."""

from stallwatch.coordinator.jobs.summary import JobSummary
from stallwatch.coordinator.monitor.messages import Diagnosis, Warn
from stallwatch.coordinator.monitor.policy import WARN_AT_SHARE
from stallwatch.model.evidence import Evidence
from stallwatch.model.frames import user_frame
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import duration
from stallwatch.model.vocabulary import WarningKind

RETRY_SHARE = 0.1  # of the timeout, between two tries at the evidence for near_timeout
MAX_PLACES = 4


class WaitWarnings:
    """The `near_timeout` and `no_progress` warnings of one job."""

    def __init__(self) -> None:
        self._given: set[WarningKind] = set()
        self._near_timeout_share = WARN_AT_SHARE

    def note_wait_ended(self, job: JobSummary) -> None:
        self._given.discard(WarningKind.NO_PROGRESS)
        if job.timeout_share < WARN_AT_SHARE and not job.failed:
            self._given.discard(WarningKind.NEAR_TIMEOUT)
            self._near_timeout_share = WARN_AT_SHARE

    def due(self, job: JobSummary, threshold_s: float, was_inspected: bool) -> WarningKind | None:
        if job.told_to_end or job.failed:
            return None
        if job.timeout_share >= self._near_timeout_share and was_inspected:
            kind = WarningKind.NEAR_TIMEOUT
        elif not job.waiting and job.idle_s >= threshold_s and job.distributed:
            kind = WarningKind.NO_PROGRESS
        else:
            return None
        return None if kind in self._given else kind

    def compose(self, kind: WarningKind, diagnosis: Diagnosis, job: JobSummary) -> Warn | None:
        """None if the evidence does not show what the job waits for. It is then tried again later in the wait."""
        if kind is WarningKind.NO_PROGRESS:
            message = (
                f"No rank has done any work for {duration(job.idle_s)}, and none is waiting in a collective: "
                f"{_places(diagnosis.evidence)}."
            )
        elif diagnosis.verdict:
            message = (
                f"The job has waited for {duration(job.waited_s)}, and its timeout is {duration(job.timeout_s)}. "
                f"{diagnosis.verdict.summary}"
            )
        else:
            # Reading can harm a moving job on legacy NCCL, so the tries are few, and end at the timeout.
            self._near_timeout_share = max(job.timeout_share, WARN_AT_SHARE) + RETRY_SHARE
            if self._near_timeout_share >= 1:
                self._given.add(kind)
            return None
        self._given.add(kind)
        return Warn(kind, message, diagnosis)


def _places(evidence: Evidence) -> str:
    places: dict[str, list[int]] = {}
    for rank, each in evidence.ranks.items():
        if each.exit is None:
            places.setdefault(str(user_frame(each.stack) or next(iter(each.stack), "an unknown line")), []).append(rank)
    return "; ".join(f"{name_ranks(ranks)} at {place}" for place, ranks in list(places.items())[:MAX_PLACES])
