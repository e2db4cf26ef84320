"""When a wait deserves a warning, and what the warning says. Each is given once for each wait."""

from stallwatch.coordinator.jobs.summary import JobSummary
from stallwatch.coordinator.monitor.comparison import is_blocked
from stallwatch.coordinator.monitor.messages import Diagnosis, Warn
from stallwatch.coordinator.monitor.policy import WARN_AT_SHARE
from stallwatch.diagnosis.activity import in_compiler
from stallwatch.diagnosis.branches import source_line
from stallwatch.model.blockers import RHYTHM_FACTOR
from stallwatch.model.evidence import Evidence, RankEvidence
from stallwatch.model.frames import user_frame
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import duration, printable
from stallwatch.model.vocabulary import WarningKind

RETRY_SHARE = 0.1  # of the timeout, between two tries at the evidence for near_timeout
MAX_PLACES = 4
MAX_FUNCTIONS = 256


class WaitWarnings:
    """The `near_timeout`, `no_progress` and `busy` warnings of one job."""

    def __init__(self) -> None:
        self._given: set[WarningKind] = set()
        self._near_timeout_share = WARN_AT_SHARE
        # For each function that a rank was busy in, how long that has lasted: in earlier waits, and in this one.
        self._usual_s: dict[object, float] = {}
        self._busy_s: dict[object, float] = {}

    def note_wait_ended(self, job: JobSummary) -> None:
        self._given -= {WarningKind.NO_PROGRESS, WarningKind.BUSY}
        if self._busy_s and len(self._usual_s) < MAX_FUNCTIONS:
            longest_s = max(self._busy_s.values())
            self._usual_s |= {place: max(longest_s, self._usual_s.get(place, 0.0)) for place in self._busy_s}
        self._busy_s = {}
        if job.timeout_share < WARN_AT_SHARE and not job.failed:
            self._given.discard(WarningKind.NEAR_TIMEOUT)
            self._near_timeout_share = WARN_AT_SHARE

    def due(self, job: JobSummary, threshold_s: float, latest: Evidence | None) -> WarningKind | None:
        """`latest` is from the last inspection of this wait."""
        if job.told_to_end or job.failed:
            return None
        busy = {_function_of(rank) for rank in _busy_ranks(latest)} if latest and job.waiting else set()
        self._busy_s |= dict.fromkeys(busy, job.still_s)
        if job.timeout_share >= self._near_timeout_share and latest:
            kind = WarningKind.NEAR_TIMEOUT
        elif any(job.still_s >= max(threshold_s, RHYTHM_FACTOR * self._usual_s.get(x, 0.0)) for x in busy):
            kind = WarningKind.BUSY
        elif not job.waiting and job.idle_s >= threshold_s and job.distributed:
            kind = WarningKind.NO_PROGRESS
        else:
            return None
        return None if kind in self._given else kind

    def compose(self, kind: WarningKind, diagnosis: Diagnosis, job: JobSummary) -> Warn | None:
        """None if the evidence does not show what the job waits for. It is then tried again later in the wait."""
        if kind is WarningKind.BUSY:
            self._given.add(kind)
            evidence = diagnosis.evidence
            messages = tuple((rank.rank, _busy_message(rank, evidence, job)) for rank in _busy_ranks(evidence))
            return Warn(kind, "", diagnosis, messages) if messages else None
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


def _busy_ranks(evidence: Evidence) -> list[RankEvidence]:
    """The ranks that are computing while others are blocked."""
    ranks = [rank for rank in evidence.ranks.values() if rank.exit is None]
    return [x for x in ranks if x.computing and not is_blocked(x)] if any(map(is_blocked, ranks)) else []


def _function_of(rank: RankEvidence) -> object:
    place = user_frame(rank.stack)
    return place and (place.file, place.function)


def _busy_message(rank: RankEvidence, evidence: Evidence, job: JobSummary) -> str:
    place = user_frame(rank.stack) or next(iter(rank.stack), None)
    text = printable(source_line(evidence.sources, place)) if place else ""
    return (
        f"Rank {rank.rank} has kept other ranks waiting for {duration(job.still_s)}. It is "
        f"{'compiling' if in_compiler(rank) else 'computing'} at {place or 'an unknown line'}"
        f"{f' (`{text}`)' if text else ''}. That may be normal, or an endless loop. To limit such waits, set "
        "STALLWATCH_HARD_LIMIT."
    )


def _places(evidence: Evidence) -> str:
    places: dict[str, list[int]] = {}
    for rank, each in evidence.ranks.items():
        if each.exit is None:
            places.setdefault(str(user_frame(each.stack) or next(iter(each.stack), "an unknown line")), []).append(rank)
    return "; ".join(f"{name_ranks(ranks)} at {place}" for place, ranks in list(places.items())[:MAX_PLACES])
