"""Sorts the processes that agents report into jobs and attempts.

Nothing here is stored. After a restart of the coordinator, the agents' reports build it again.
"""

import logging
from collections import deque
from collections.abc import Callable
from itertools import islice, pairwise

from stallwatch.coordinator.jobs.attempt import AgentConnection, Fold, JobAttempt, RankProcess
from stallwatch.coordinator.jobs.folds import LatestFold, with_groups
from stallwatch.model.cluster import STILL_AFTER_S, RankIdentity, RankStatus
from stallwatch.model.folding import FoldedStatuses
from stallwatch.model.ranks import MAX_WORLD_SIZE
from stallwatch.model.text import printable
from stallwatch.model.vocabulary import Presence
from stallwatch.wire.folding import unfold_statuses

log = logging.getLogger(__name__)

MAX_JOBS = 4096
MAX_RANKS_PER_NODE = 2048
MAX_REMEMBERED_PROCESSES = 1 << 18


def _never(identity: RankIdentity) -> bool:
    return False


class Registry:
    """The live attempts of all jobs, and their processes.

    `was_closed` says whether an earlier coordinator has already seen the end of the attempt that a process was in.
    """

    def __init__(
        self,
        clock: Callable[[], float],
        on_new_job: Callable[[JobAttempt], None],
        was_closed: Callable[[RankIdentity], bool] = _never,
    ) -> None:
        self._clock, self._on_new_job, self._was_closed = clock, on_new_job, was_closed
        self.jobs: list[JobAttempt] = []
        self.processes: dict[str, RankProcess] = {}
        self.refusals = 0
        self._attempts: dict[str, list[JobAttempt]] = {}  # by job id, oldest first
        # The processes of attempts that are over. An agent reports them again when it reconnects.
        self._former: dict[str, None] = {}
        self._logged_refusals: deque[tuple[str, str]] = deque(maxlen=256)

    def newest(self, job_id: str) -> JobAttempt | None:
        attempts = self._attempts.get(job_id)
        return attempts[-1] if attempts and not attempts[-1].superseded else None

    def attempts(self, job_id: str) -> list[JobAttempt]:
        """Oldest first."""
        return list(self._attempts.get(job_id, ()))

    def has_room(self, agent: AgentConnection) -> bool:
        return len(agent.processes) < MAX_RANKS_PER_NODE and len(self.jobs) < MAX_JOBS

    def update(self, agent: AgentConnection, status: RankStatus) -> None:
        now = self._clock()
        process, identity = self.processes.get(status.process), status.identity
        if process and process.agent is not agent:
            if process.agent.name != agent.name and process.presence(now) is Presence.WATCHED:
                return  # one node may not report the ranks of another
            if identity is None:
                return  # a late message on a connection that has been replaced
            self._unfold(process)
            process.agent.processes.pop(status.process, None)
            process.agent, agent.processes[status.process] = agent, process
        if process and (
            status.withdrawn
            or (identity and (identity.job_id, identity.rank) != (process.job.id, process.identity.rank))
        ):
            process.job.has_regrouped |= process.identity.confirmed and not status.withdrawn
            self._remove_process(process)
            process = None
        if process is None:
            process = None if identity is None or status.withdrawn else self._add_process(agent, identity, status, now)
            if process is None:
                return
        self._unfold(process)
        process.basics, process.basics_at = with_groups(status, process.basics), now
        process.identity = identity or process.identity
        job = process.job
        if status.ended and process.ended_at is None:
            process.ended_at = now - status.ended_s
            job.first_end = process.ended_at if job.first_end is None else min(job.first_end, process.ended_at)
        job.changed.set()

    def update_folded(self, agent: AgentConnection, folded: FoldedStatuses) -> None:
        """Does what `update` would do with each status. Raises BadMessage."""
        fold, latest = agent.folds.get(folded.processes), LatestFold(folded, self._clock())
        before = fold.latest.sums if fold else None
        if (
            fold
            and before
            and (before.generation, before.recovers_itself) == (folded.generation, folded.recovers_itself)
        ):
            fold.latest = latest
            # That the job still moves can wait for the monitor's next regular tick.
            if max(before.longest_still_s, folded.longest_still_s) >= STILL_AFTER_S:
                fold.job.changed.set()
            return
        for status in unfold_statuses(folded):
            self.update(agent, status)
        members = tuple(dict.fromkeys(filter(None, map(agent.processes.get, folded.processes))))
        if len(members) == len(folded.processes) and len({process.job for process in members}) == 1:
            job = members[0].job
            job.folds.add(fold := Fold(job, agent, members, latest))
            agent.folds[folded.processes] = fold
            job.singles.difference_update(members)
            for process in members:
                process.fold = fold

    def _unfold(self, process: RankProcess) -> None:
        """Makes single ranks of the process and of all that are folded with it."""
        if fold := process.fold:
            for member in fold.members:
                member.basics, member.basics_at = member.status, member.heard_at
            self._end_fold(fold)

    def _end_fold(self, fold: Fold) -> None:
        del fold.agent.folds[fold.latest.sums.processes]
        fold.job.folds.remove(fold)
        fold.job.singles.update(fold.members)
        for member in fold.members:
            member.fold = None

    def remove(self, job: JobAttempt) -> None:
        for fold in list(job.folds):
            self._end_fold(fold)
        for process in list(job.ranks.values()):
            self._remove_process(process)
            if process.basics.ended or job.superseded:
                self._former[process.basics.process] = None
        for key in list(islice(self._former, max(0, len(self._former) - MAX_REMEMBERED_PROCESSES))):
            del self._former[key]
        self.jobs.remove(job)
        attempts = self._attempts[job.id]
        attempts.remove(job)
        if not attempts:
            del self._attempts[job.id]
        elif attempts[-1].has_live_ranks():
            attempts[-1].superseded = False  # it has outlived the attempt that seemed to replace it

    def _add_process(
        self, agent: AgentConnection, identity: RankIdentity, status: RankStatus, now: float
    ) -> RankProcess | None:
        is_former = status.process in self._former
        if status.ended and (is_former or self._was_closed(identity)):
            return None
        if not 0 <= identity.rank < identity.world_size <= MAX_WORLD_SIZE:
            self._refuse(agent, identity, f"its world size of {identity.world_size} is not possible")
            return None
        started_at, ended_at = now - identity.age_s, now - status.ended_s if status.ended else None
        job = self._attempt_of(identity, started_at, ended_at, is_former)
        if len(agent.processes) >= MAX_RANKS_PER_NODE or (job is None and len(self.jobs) >= MAX_JOBS):
            agent.has_refused_ranks = True
            limits = f"{MAX_JOBS:,} jobs and {MAX_RANKS_PER_NODE:,} ranks on one node"
            self._refuse(agent, identity, f"the limits are {limits}. It will be watched once there is room")
            return None
        job = job or self._add_attempt(identity, now, is_live=ended_at is None)
        process = RankProcess(job, agent, identity, status, now, started_at)
        job.add(process)
        agent.processes[status.process] = self.processes[status.process] = process
        return process

    def _attempt_of(
        self, identity: RankIdentity, started_at: float, ended_at: float | None, is_former: bool
    ) -> JobAttempt | None:
        """After an outage, an agent may still report ranks of an earlier attempt, ended or alive."""
        attempts = self._attempts.get(identity.job_id, [])
        if ended_at is not None:
            return next((each for each in reversed(attempts) if each.accepts(identity, started_at, ended_at)), None)
        candidates = [each for each in attempts[-1:] if not (is_former and each.first_start > started_at)]
        candidates += [each for each, later in pairwise(attempts) if started_at < later.first_start]
        return min(
            (each for each in candidates if each.accepts(identity, started_at, ended_at)),
            key=lambda each: max(each.first_start - started_at, started_at - each.last_start, 0.0),
            default=None,
        )

    def _add_attempt(self, identity: RankIdentity, now: float, is_live: bool) -> JobAttempt:
        """Attempts are ordered by when their processes started, and not by when we heard of them."""
        job = JobAttempt(identity, now)
        attempts = self._attempts.setdefault(job.id, [])
        if is_live:
            later = [each for each in attempts if each.first_start > job.first_start and each.has_live_ranks()]
        else:
            later = [each for each in attempts if each.last_start > job.last_start]
        attempts.insert(attempts.index(later[0]) if later else len(attempts), job)
        for earlier in attempts[:-1]:
            earlier.superseded = True
            earlier.changed.set()
        self.jobs.append(job)
        self._on_new_job(job)
        return job

    def _refuse(self, agent: AgentConnection, identity: RankIdentity, why: str) -> None:
        self.refusals += 1
        if (key := (agent.name, identity.job_id)) not in self._logged_refusals:
            self._logged_refusals.append(key)
            name = printable(identity.job, 200)
            log.warning("not watching rank %d of job %s on %s: %s", identity.rank, name, agent.name, why)

    def _remove_process(self, process: RankProcess) -> None:
        self._unfold(process)
        key = process.basics.process
        process.job.singles.remove(process)
        del process.job.ranks[process.identity.rank], self.processes[key]
        process.agent.processes.pop(key, None)
        process.job.changed.set()
