"""One attempt of a job, the processes that are its ranks, and the agents that report them."""

import asyncio
import math
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, field
from typing import Protocol

from stallwatch.coordinator.jobs.folds import LatestFold
from stallwatch.coordinator.jobs.summary import JobSummary
from stallwatch.model.cluster import STILL_AFTER_S, Answer, Command, NodeState, RankIdentity, RankStatus
from stallwatch.model.folding import FoldedStatuses
from stallwatch.model.owner import Owner
from stallwatch.model.vocabulary import OnIncident, Phase, Presence

LOST_AFTER_S = 15.0
OVERLAP_SLACK_S = 0.5  # a process's age is out of date by the time that its message took
MAX_SUMMARY_AGE_S = 2.0
_ORDINARY = RankStatus("")


class AgentLink(Protocol):
    """Carries commands to one agent: over gRPC, or by a call within one process."""

    async def request(self, command: Command) -> Answer:
        """Raises ConnectionError if the agent is gone. The caller sets the deadline."""


@dataclass(eq=False)
class AgentConnection:
    """One connection of one agent. An agent that reconnects gets a new one."""

    name: str  # of its node
    link: AgentLink
    heard_at: float
    lost_after_s: float = LOST_AFTER_S  # of silence; longer once it has been told to report seldom
    connected: bool = True
    has_left: bool = False  # it has shut down in good order
    missed_last_deadline: bool = False  # if so, later requests do not wait for it
    has_refused_ranks: bool = False  # the registry had no room for them
    state: NodeState = field(default_factory=NodeState)
    processes: dict[str, "RankProcess"] = field(default_factory=dict)
    folds: dict[tuple[str, ...], "Fold"] = field(default_factory=dict)  # by their processes

    def allow_silence(self, seconds: float) -> None:
        """Raises `lost_after_s`. It is never lowered, because the node may still be using its earlier, longer gap."""
        self.lost_after_s = max(self.lost_after_s, seconds)


@dataclass(eq=False, slots=True)
class Fold:
    """Ranks of one attempt that their agent reports as one."""

    job: "JobAttempt"
    agent: AgentConnection
    members: tuple["RankProcess", ...]
    latest: LatestFold


@dataclass(eq=False, slots=True)
class RankProcess:
    """The process that is one rank of one attempt. Its times are on the coordinator's clock."""

    job: "JobAttempt"
    agent: AgentConnection
    identity: RankIdentity
    # Its last status outside a fold. That is quick to read, and its key, phase and generation are up to date, as is
    # whether it is silent, stopped, told to end, failed or ended. For all else, use `status`.
    basics: RankStatus
    basics_at: float
    started_at: float
    ended_at: float | None = None
    fold: Fold | None = None

    @property
    def status(self) -> RankStatus:
        """For a folded rank this reads the node's whole report, so avoid it in frequent loops over all ranks."""
        fold = self.fold
        return self.basics if fold is None else fold.latest.status_of(self.basics)

    @property
    def heard_at(self) -> float:
        fold = self.fold
        return self.basics_at if fold is None else fold.latest.heard_at

    @property
    def is_waiting(self) -> bool:
        fold = self.fold
        if fold and fold.latest.sums.waiting in (0, len(fold.members)):
            return fold.latest.sums.waiting > 0
        return self.status.waiting

    def presence(self, now: float) -> Presence:
        if self.agent.has_left:
            return Presence.UNWATCHED
        is_heard = self.agent.connected and (self.basics.ended or now - self.heard_at < self.agent.lost_after_s)
        return Presence.WATCHED if is_heard else Presence.LOST


class JobAttempt:
    """One start of a job. A restart is a new attempt with the same id."""

    def __init__(self, identity: RankIdentity, now: float) -> None:
        self.id, self.name, self.world_size = identity.job_id, identity.job, identity.world_size
        self.namespace, self.workload = identity.namespace, identity.workload
        self.stall_after, self.on_incident = identity.stall_after, identity.on_incident
        self.owner_uid, self.owner = identity.owner_uid, identity.owner or Owner()
        self.hard_limit = identity.hard_limit
        self.ranks: dict[int, RankProcess] = {}
        # Each rank is in one of these two.
        self.singles: set[RankProcess] = set()
        self.folds: set[Fold] = set()
        self.inspections = 0  # that are under way
        self.known_since = self.last_rank_added_at = now
        # When its processes started and ended.
        self.first_start = self.last_start = now - identity.age_s
        self.first_end: float | None = None
        self.superseded = False
        self.has_regrouped = False  # some of its processes have gone on as ranks of another job
        self.previous_incident = ""  # of the attempt before this one
        self.previous_ended_at = -math.inf  # when stallwatch ended that attempt
        self.changed = asyncio.Event()  # wakes its monitor
        self._last_summary = -math.inf, JobSummary()

    def accepts(self, identity: RankIdentity, started_at: float, ended_at: float | None) -> bool:
        """Whether a process can belong to this attempt.

        Restart counters differ between nodes, so we go by time: all processes of an attempt are alive at once.
        """
        is_later = self.first_end is not None and started_at > self.first_end
        is_earlier = ended_at is not None and ended_at < self.last_start - OVERLAP_SLACK_S
        return (
            identity.rank not in self.ranks and identity.world_size == self.world_size and not (is_later or is_earlier)
        )

    def add(self, process: RankProcess) -> None:
        self.ranks[process.identity.rank] = process
        self.singles.add(process)
        if process.identity.owner_uid != self.owner_uid:
            self.owner_uid = None  # so that nobody gains a job by reporting one of its ranks
        if (owner := process.identity.owner) and owner != self.owner:  # some agents may be too old to send it
            self.owner = Owner(*(ours or new for ours, new in zip(astuple(self.owner), astuple(owner), strict=True)))
        # Where the ranks' settings differ, the more careful one wins.
        self.stall_after = max(self.stall_after, process.identity.stall_after)
        self.hard_limit = max(self.hard_limit, process.identity.hard_limit)
        if self.on_incident != OnIncident.REPORT:
            self.on_incident = process.identity.on_incident or self.on_incident
        self.first_start = min(self.first_start, process.started_at)
        self.last_start = max(self.last_start, process.started_at)
        self.last_rank_added_at = process.heard_at

    @property
    def series(self) -> str:
        """What all attempts of the job have in common. Ranks may differ in it, and an old agent does not send it."""
        return (self.ranks and self.ranks[min(self.ranks)].identity.series) or self.id

    @property
    def last_end(self) -> float | None:
        """When its last rank ended. None unless all of them are known to have."""
        ends = [process.ended_at for process in self.ranks.values() if process.ended_at is not None]
        return max(ends) if ends and len(ends) == len(self.ranks) else None

    @property
    def last_heard(self) -> float | None:
        """When a rank last ended or was reported. It stands in for the end of a job that has lost a node."""
        return max((x.heard_at if x.ended_at is None else x.ended_at for x in self.ranks.values()), default=None)

    @property
    def owner_fields(self) -> dict[str, str | None]:
        """Whose it is, as in `incident.json`."""
        return {name: value or None for name, value in asdict(self.owner).items()}

    def recovers_itself(self) -> bool:
        """Whether the job gets over the loss of a rank: through a library, or by forming its process group again."""
        statuses = [process.basics for process in self.ranks.values()]
        lost_in = min(
            (status.generation for status in statuses if status.ended and status.generation), default=math.inf
        )
        return self.has_regrouped or any(x.recovers_itself or x.generation > lost_in for x in statuses)

    def has_crashed(self) -> bool:
        """Whether a rank has failed, and the first rank to end had not been told to."""
        ended = [(x.ended_at, x.basics.told_to_end) for x in self.ranks.values() if x.ended_at is not None]
        return bool(ended) and not min(ended)[1] and any(process.basics.failed for process in self.singles)

    def has_live_ranks(self) -> bool:
        return bool(self.folds) or any(not process.basics.ended for process in self.singles)

    def collectives_range(self) -> tuple[int, int]:
        """The fewest and the most collectives that a rank has called."""
        counts = [process.basics.collectives for process in self.singles]
        counts += (x for fold in self.folds for x in (fold.latest.sums.collectives, fold.latest.sums.most_collectives))
        return min(counts, default=0), max(counts, default=0)

    def recent_summary(self, now: float) -> JobSummary:
        """For pages and metrics. Summing up a large job takes long, so the monitor's latest summary is used."""
        made_at, summary = self._last_summary
        return summary if now - made_at < min(len(self.ranks) / 1000, MAX_SUMMARY_AGE_S) else self.summary(now)

    def summary(self, now: float) -> JobSummary:
        live = reachable = failed = stopped = silent = progress = joined = told = 0
        moved_at = lost_at = -math.inf
        idle_s = math.inf  # as reported, because a rank may have worked since
        waiting = ever_told = False
        confirmed_still_s = longest_still_s = 0.0
        nearest = (-1.0, 0.0, 0.0)  # the wait closest to its timeout: the share used, minus the timeout, and its length
        starting = Phase.STARTING
        for count, agent, heard_at, state, numbers, most_still_s, waiting_still_s in self._rows():
            progress += numbers.progress
            failed += state.failed
            joined += count * (state.phase is not starting)
            live += count * (not state.ended)
            ever_told = ever_told or state.told_to_end
            # RankProcess.presence, written out, because this loop runs over the whole job at every tick.
            if agent.has_left:
                continue
            if not agent.connected or (now - heard_at >= agent.lost_after_s and not state.ended):
                lost_at = max(lost_at, heard_at)
                continue
            if state.ended:
                continue
            reachable += count
            stopped += state.stopped
            silent += state.silent
            told += state.told_to_end
            if (at := heard_at - numbers.still_s) > moved_at:
                moved_at = at
            if numbers.idle_s < idle_s:
                idle_s = numbers.idle_s
            if most_still_s >= STILL_AFTER_S:
                confirmed_still_s = max(confirmed_still_s, most_still_s + now - heard_at)
            if numbers.waiting:
                waiting = True
                if waiting_still_s > longest_still_s:
                    longest_still_s = waiting_still_s
                if numbers.timeout_s > 0 and (share := numbers.waited_s / numbers.timeout_s) >= nearest[0]:
                    age_s = now - heard_at if numbers.waited_s >= STILL_AFTER_S else 0.0
                    nearest = max(nearest, (share, -numbers.timeout_s, numbers.waited_s + age_s))
        # The time between two reports does not show that the job has stopped. At least one rank must have said so.
        still_s = min(now - moved_at, confirmed_still_s)
        summary = JobSummary(
            world_size=self.world_size,
            ranks=len(self.ranks),
            live=live,
            reachable=reachable,
            failed=failed,
            silent=silent,
            progress=progress,
            progress_of=self._progress_of,
            still_s=still_s,
            idle_s=min(idle_s, still_s),
            waiting=waiting,
            longest_still_s=longest_still_s,
            waited_s=nearest[2],
            timeout_s=abs(nearest[1]),
            lost_s=now - lost_at if math.isfinite(lost_at) else 0.0,
            joined=joined == len(self.ranks),
            distributed=len(self.ranks) == self.world_size or any(x.identity.confirmed for x in self.ranks.values()),
            told_to_end=told > 0,
            all_told_to_end=0 < told == reachable,
            ever_told_to_end=ever_told,
            suspended=0 < stopped == reachable,
            superseded=self.superseded,
            recovers_itself=self.recovers_itself,
            has_crashed=self.has_crashed,
            since_retry_s=now - self.previous_ended_at,
            age_s=now - self.first_start,
            known_s=now - self.known_since,
            unchanged_ranks_s=now - self.last_rank_added_at,
        )
        self._last_summary = now, summary
        return summary

    def _rows(
        self,
    ) -> Iterator[tuple[int, AgentConnection, float, RankStatus, RankStatus | FoldedStatuses, float, float]]:
        """For each single rank and each fold: how many ranks it is, its agent, when it was heard, its state, its
        numbers, and the longest that any of its ranks, and any of its waiting ranks, has been still."""
        for process in self.singles:
            status = process.basics
            yield 1, process.agent, process.basics_at, status, status, status.still_s, status.still_s
        for fold in self.folds:
            sums, heard_at = fold.latest.sums, fold.latest.heard_at
            yield len(fold.members), fold.agent, heard_at, _ORDINARY, sums, sums.longest_still_s, sums.waiting_still_s

    def _progress_of(self, rank: int) -> int | None:
        return self.ranks[rank].status.progress if rank in self.ranks else None
