"""Jobs and their ranks, rebuilt at any time from what the agents report."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Protocol

from stallwatch.model.cluster import STILL_AFTER_S, Answer, Command, RankIdentity, RankStatus
from stallwatch.model.ranks import MAX_WORLD_SIZE
from stallwatch.model.vocabulary import Phase, Presence

LOST_AFTER_S = 15.0
MAX_JOBS = 4096
MAX_RANKS_PER_NODE = 2048
MAX_REMEMBERED_ENDS = 1 << 18
OVERLAP_SLACK_S = 0.5  # ages are as old as the message that carries them


class NodeLink(Protocol):
    """The way to one agent."""

    async def request(self, command: Command) -> Answer:
        """Raises ConnectionError if the agent is gone. The caller sets the deadline."""


@dataclass(eq=False)
class AgentConnection:
    """One connection of one agent."""

    name: str
    link: NodeLink
    heard_at: float
    connected: bool = True
    has_left: bool = False  # in good order
    is_tardy: bool = False  # it missed its last deadline, so nobody waits for it
    seats: dict[str, "RankProcess"] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class RankProcess:
    """One process that is one rank of one job."""

    job: "JobAttempt"
    node: AgentConnection
    identity: RankIdentity
    status: RankStatus
    heard_at: float
    started_at: float
    ended_at: float | None = None

    def presence(self, now: float) -> Presence:
        if self.node.has_left:
            return Presence.UNWATCHED
        is_heard = self.node.connected and (self.status.ended or now - self.heard_at < LOST_AFTER_S)
        return Presence.WATCHED if is_heard else Presence.LOST


@dataclass(frozen=True, slots=True)
class JobSummary:
    """A job's statuses, summed up."""

    live: int = 0
    reachable: int = 0
    still_s: float = 0.0
    idle_s: float = 0.0
    waiting: bool = False
    waited_s: float = 0.0  # with timeout_s: the wait that is closest to its timeout
    timeout_s: float = 0.0
    failed: int = 0
    ended: int = 0
    told_to_end: bool = False
    suspended: bool = False
    joined: bool = False
    progress: int = 0

    @property
    def timeout_share(self) -> float:
        return self.waited_s / self.timeout_s if self.timeout_s > 0 else 0.0

    @property
    def timeout_left_s(self) -> float | None:
        return max(0.0, self.timeout_s - self.waited_s) if self.timeout_s else None


class JobAttempt:
    """One attempt: a restart is a new Job with the same id."""

    def __init__(self, identity: RankIdentity, now: float) -> None:
        self.id, self.name, self.world_size = identity.job_id, identity.job, identity.world_size
        self.namespace, self.workload = identity.namespace, identity.workload
        self.stall_after, self.on_incident = identity.stall_after, identity.on_incident
        self.seats: dict[int, RankProcess] = {}
        self.known_since = now
        self.first_end: float | None = None
        self.last_start = now - identity.age_s
        self.last_seated_at = now
        self.superseded = False
        self.news = asyncio.Event()

    def admits(self, identity: RankIdentity, started_at: float, ended_at: float | None) -> bool:
        """Restart counts differ between nodes, so an attempt shows in its processes alone: they lived together."""
        is_later = self.first_end is not None and started_at > self.first_end
        is_earlier = ended_at is not None and ended_at < self.last_start - OVERLAP_SLACK_S
        return (
            identity.rank not in self.seats and identity.world_size == self.world_size and not (is_later or is_earlier)
        )

    def pulse(self, now: float) -> JobSummary:
        live = reachable = failed = stopped = progress = joined = 0
        moved_at, worked_at, confirmed_s = -1e18, -1e18, 0.0
        waiting = told = False
        waited_s = timeout_s = share = 0.0
        starting, heard_since = Phase.STARTING, now - LOST_AFTER_S
        for seat in self.seats.values():
            status, node = seat.status, seat.node
            progress += status.progress
            failed += status.failed
            joined += status.phase is not starting
            if status.ended:
                continue
            live += 1
            # Seat.presence, spelt out: this loop runs over every rank twice a second.
            if node.has_left or not node.connected or seat.heard_at <= heard_since:
                continue
            reachable += 1
            stopped += status.stopped
            told = told or status.told_to_end
            age = now - seat.heard_at
            moved_at = max(moved_at, seat.heard_at - status.still_s)
            worked_at = max(worked_at, seat.heard_at - status.idle_s)
            if status.still_s >= STILL_AFTER_S:
                confirmed_s = max(confirmed_s, status.still_s + age)
            if status.waiting:
                waiting = True
                if status.timeout_s > 0 and status.waited_s / status.timeout_s >= share:
                    share = status.waited_s / status.timeout_s
                    waited_s, timeout_s = (
                        status.waited_s + (age if status.waited_s >= STILL_AFTER_S else 0),
                        status.timeout_s,
                    )
        # Silence between reports is no standstill: at least one rank must have said so.
        still_s = min(now - moved_at, confirmed_s)
        return JobSummary(
            live=live,
            reachable=reachable,
            still_s=still_s,
            idle_s=min(now - worked_at, still_s),
            waiting=waiting,
            waited_s=waited_s,
            timeout_s=timeout_s,
            failed=failed,
            ended=len(self.seats) - live,
            told_to_end=told,
            suspended=0 < stopped == reachable,
            joined=joined == len(self.seats),
            progress=progress,
        )


def _never(identity: RankIdentity) -> bool:
    return False


class Registry:
    """`was_judged` says whether an earlier coordinator has seen a process's job to its end."""

    def __init__(
        self,
        clock: Callable[[], float],
        on_new_job: Callable[[JobAttempt], None],
        was_judged: Callable[[RankIdentity], bool] = _never,
    ) -> None:
        self._clock, self._on_new_job, self._was_judged = clock, on_new_job, was_judged
        self.jobs: list[JobAttempt] = []
        self._attempts: dict[str, list[JobAttempt]] = {}  # oldest first
        self._seats: dict[str, RankProcess] = {}
        self._done: dict[str, None] = {}  # processes of jobs that are over, which an agent repeats when it reconnects

    def newest(self, job_id: str) -> JobAttempt | None:
        attempts = self._attempts.get(job_id)
        return attempts[-1] if attempts and not attempts[-1].superseded else None

    def update(self, node: AgentConnection, status: RankStatus) -> None:
        now = self._clock()
        seat, identity = self._seats.get(status.process), status.identity
        if seat and seat.node is not node:
            if seat.node.name != node.name and seat.presence(now) is Presence.WATCHED:
                return  # one node cannot speak for another's ranks
            if identity is None:
                return  # a connection that has been replaced
            seat.node.seats.pop(status.process, None)
            seat.node, node.seats[status.process] = node, seat
        if seat and (
            status.withdrawn or (identity and (identity.job_id, identity.rank) != (seat.job.id, seat.identity.rank))
        ):
            self._unseat(seat)
            seat = None
        if seat is None:
            seat = None if identity is None or status.withdrawn else self._seat(node, identity, status, now)
            if seat is None:
                return
        groups = status.groups if status.groups_changed else seat.status.groups
        if len(status.counters) != len(groups):
            # An answer can be ahead of the report that names a new group.
            status = replace(status, groups=seat.status.groups, counters=seat.status.counters)
            if len(status.counters) != len(status.groups):
                status = replace(status, groups=(), counters=())
        elif groups is not status.groups:
            # As dataclasses.replace, which would double the cost of a report. Nobody else holds this status yet.
            object.__setattr__(status, "groups", groups)
        seat.status, seat.heard_at, seat.identity = status, now, identity or seat.identity
        job = seat.job
        if status.ended and seat.ended_at is None:
            seat.ended_at = now - status.ended_s
            job.first_end = seat.ended_at if job.first_end is None else min(job.first_end, seat.ended_at)
        job.news.set()

    def remove(self, job: JobAttempt) -> None:
        for seat in list(job.seats.values()):
            self._unseat(seat)
            if seat.status.ended:
                self._done[seat.status.process] = None
        for process in list(islice(self._done, max(0, len(self._done) - MAX_REMEMBERED_ENDS))):
            del self._done[process]
        self.jobs.remove(job)
        self._attempts[job.id].remove(job)
        if not self._attempts[job.id]:
            del self._attempts[job.id]

    def _seat(
        self, node: AgentConnection, identity: RankIdentity, status: RankStatus, now: float
    ) -> RankProcess | None:
        if len(node.seats) >= MAX_RANKS_PER_NODE or not 0 <= identity.rank < identity.world_size <= MAX_WORLD_SIZE:
            return None
        if status.ended and (status.process in self._done or self._was_judged(identity)):
            return None
        started_at, ended_at = now - identity.age_s, now - status.ended_s if status.ended else None
        # After an outage, the dead of earlier attempts arrive among the living of the latest.
        attempts = self._attempts.get(identity.job_id, [])
        candidates = reversed(attempts if status.ended else attempts[-1:])
        job = next((each for each in candidates if each.admits(identity, started_at, ended_at)), None)
        if job is None:
            if len(self.jobs) >= MAX_JOBS:
                return None
            job = self._begin(identity, now, ended_at)
        job.last_start, job.last_seated_at = max(job.last_start, started_at), now
        seat = RankProcess(job, node, identity, status, now, started_at)
        job.seats[identity.rank] = node.seats[status.process] = self._seats[status.process] = seat
        return seat

    def _begin(self, identity: RankIdentity, now: float, ended_at: float | None) -> JobAttempt:
        job = JobAttempt(identity, now)
        attempts = self._attempts.setdefault(job.id, [])
        later = [] if ended_at is None else [each for each in attempts if each.last_start > job.last_start]
        attempts.insert(len(attempts) - len(later), job)
        for earlier in attempts[:-1]:
            earlier.superseded = True
            earlier.news.set()
        self.jobs.append(job)
        self._on_new_job(job)
        return job

    def _unseat(self, seat: RankProcess) -> None:
        process = seat.status.process
        del seat.job.seats[seat.identity.rank], self._seats[process]
        seat.node.seats.pop(process, None)
        seat.job.news.set()
