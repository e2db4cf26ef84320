"""Runs the detectors of one job on its ranks' latest statuses, and turns what they find into warnings."""

from collections.abc import Callable

from stallwatch.coordinator.detectors.stragglers import StragglerFinder
from stallwatch.coordinator.detectors.uneven_loaders import UnevenLoaderFinder
from stallwatch.coordinator.jobs.attempt import JobAttempt
from stallwatch.model.incident import JobWarning
from stallwatch.model.vocabulary import WarningKind

CHECK_EVERY_S = 2.0
SMALL_JOB = 64  # ranks


class Detectors:
    """The detectors of one job."""

    def __init__(self, job: JobAttempt, warn: Callable[[JobWarning], None]) -> None:
        self.stragglers = StragglerFinder()
        self._loaders = UnevenLoaderFinder()
        self._job, self._warn = job, warn
        self._checked_at = 0.0

    def check(self, now: float) -> None:
        is_due = now - self._checked_at >= CHECK_EVERY_S
        # A short epoch can be over within two seconds, so a small job's loaders are compared at every report.
        if not is_due and self._job.world_size > SMALL_JOB:
            return
        statuses = {rank: process.status for rank, process in self._job.ranks.items()}
        found = [(WarningKind.UNEVEN_DATA, *each) for each in self._loaders.observe(statuses)]
        if is_due:
            self._checked_at = now
            live = {rank: status for rank, status in statuses.items() if not status.ended}
            found += [(WarningKind.STRAGGLER, *each) for each in self.stragglers.observe(now, live)]
        for kind, rank, message in found:
            self._warn(JobWarning(kind, message, self._job.name, self._job.id, rank, self._job.owner_uid))
