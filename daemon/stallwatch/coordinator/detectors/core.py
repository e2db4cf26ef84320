"""Warnings that come from comparing the ranks of a job that is still moving."""

from collections import defaultdict

from stallwatch.coordinator.detectors.stragglers import StragglerFinder
from stallwatch.coordinator.incidents import Incidents
from stallwatch.coordinator.jobs.registry import JobAttempt
from stallwatch.model.cluster import RankStatus
from stallwatch.model.incident import JobWarning
from stallwatch.model.ranks import name_ranks
from stallwatch.model.vocabulary import WarningKind

CHECK_EVERY_S = 2.0
MAX_SITES = 64


class Detectors:
    def __init__(self, job: JobAttempt, incidents: Incidents) -> None:
        self._job, self._incidents = job, incidents
        self.stragglers = StragglerFinder()
        self._checked_at = 0.0
        self._uneven_sites: set[str] = set()

    def warn(self, kind: WarningKind, message: str, rank: int = -1, **details: str) -> None:
        self._incidents.warn(JobWarning(kind, message, self._job.name, self._job.id, rank), **details)

    def check(self, now: float) -> None:
        is_due = now - self._checked_at >= CHECK_EVERY_S
        if is_due or self._job.world_size <= 64:
            self.compare_loaders()
        if is_due:
            self._checked_at = now
            live = {rank: seat.status for rank, seat in self._job.seats.items() if not seat.status.ended}
            for rank, message in self.stragglers.observe(now, live):
                self.warn(WarningKind.STRAGGLER, message, rank)

    def compare_loaders(self) -> None:
        """Ranks that iterate on the same line train together. One warning for each line."""
        lengths: dict[tuple[str, int], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        statuses: dict[int, RankStatus] = {rank: seat.status for rank, seat in self._job.seats.items()}
        for rank, status in statuses.items():
            if status.loader and status.loader.site not in self._uneven_sites:
                lengths[status.loader.site, status.loader.number][status.loader.length].append(rank)
        for (site, _), ranks_by_length in lengths.items():
            everyone = sum(map(len, ranks_by_length.values())) == len(statuses)
            if len(ranks_by_length) > 1 and everyone and len(self._uneven_sites) < MAX_SITES:
                self._uneven_sites.add(site)
                camps = sorted(ranks_by_length.items(), key=lambda item: (len(item[1]), item[0]))
                counts = "; ".join(f"{length:,} batches on {name_ranks(ranks)}" for length, ranks in camps[:4])
                message = (
                    f"The loaders at {site} differ in length: {counts}. Unless the loop allows for that, it will "
                    "hang at the end of the epoch."
                )
                self.warn(WarningKind.UNEVEN_DATA, message, camps[0][1][0])
