"""One attempt of a job, the processes that are its ranks, and the agents that report them."""

import asyncio
import math
from dataclasses import dataclass, field
from typing import Protocol

from stallwatch.coordinator.jobs.summary import JobSummary
from stallwatch.model.cluster import STILL_AFTER_S, Answer, Command, NodeState, RankIdentity, RankStatus
from stallwatch.model.vocabulary import OnIncident, Phase, Presence

LOST_AFTER_S = 15.0
OVERLAP_SLACK_S = 0.5  # a process's age is out of date by the time that its message took
MAX_SUMMARY_AGE_S = 2.0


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
    connected: bool = True
    has_left: bool = False  # it has shut down in good order
    missed_last_deadline: bool = False  # if so, later requests do not wait for it
    has_refused_ranks: bool = False  # the registry had no room for them
    state: NodeState = field(default_factory=NodeState)
    processes: dict[str, "RankProcess"] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class RankProcess:
    """The process that is one rank of one attempt. Its times are on the coordinator's clock."""

    job: "JobAttempt"
    agent: AgentConnection
    identity: RankIdentity
    status: RankStatus
    heard_at: float
    started_at: float
    ended_at: float | None = None

    def presence(self, now: float) -> Presence:
        if self.agent.has_left:
            return Presence.UNWATCHED
        is_heard = self.agent.connected and (self.status.ended or now - self.heard_at < LOST_AFTER_S)
        return Presence.WATCHED if is_heard else Presence.LOST


class JobAttempt:
    """One start of a job. A restart is a new attempt with the same id."""

    def __init__(self, identity: RankIdentity, now: float) -> None:
        self.id, self.name, self.world_size = identity.job_id, identity.job, identity.world_size
        self.namespace, self.workload = identity.namespace, identity.workload
        self.stall_after, self.on_incident = identity.stall_after, identity.on_incident
        self.owner_uid = identity.owner_uid
        self.hard_limit = identity.hard_limit
        self.ranks: dict[int, RankProcess] = {}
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
        if process.identity.owner_uid != self.owner_uid:
            self.owner_uid = None  # so that nobody gains a job by reporting one of its ranks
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

    def recovers_itself(self) -> bool:
        """Whether the job gets over the loss of a rank: through a library, or by forming its process group again."""
        statuses = [process.status for process in self.ranks.values()]
        lost_in = min(
            (status.generation for status in statuses if status.ended and status.generation), default=math.inf
        )
        return self.has_regrouped or any(x.recovers_itself or x.generation > lost_in for x in statuses)

    def has_crashed(self) -> bool:
        """Whether a rank has failed, and the first rank to end had not been told to."""
        ended = [(x.ended_at, x.status.told_to_end) for x in self.ranks.values() if x.ended_at is not None]
        return bool(ended) and not min(ended)[1] and any(process.status.failed for process in self.ranks.values())

    def has_live_ranks(self) -> bool:
        return any(not process.status.ended for process in self.ranks.values())

    def recent_summary(self, now: float) -> JobSummary:
        """For pages and metrics. Summing up a large job takes long, so the monitor's latest summary is used."""
        made_at, summary = self._last_summary
        return summary if now - made_at < min(len(self.ranks) / 1000, MAX_SUMMARY_AGE_S) else self.summary(now)

    def summary(self, now: float) -> JobSummary:
        live = reachable = failed = stopped = silent = progress = joined = told = 0
        moved_at = worked_at = lost_at = -math.inf
        waiting = ever_told = False
        confirmed_still_s = longest_still_s = waited_s = timeout_s = share = 0.0
        starting, heard_since = Phase.STARTING, now - LOST_AFTER_S
        for process in self.ranks.values():
            status, agent = process.status, process.agent
            progress += status.progress
            failed += status.failed
            joined += status.phase is not starting
            live += not status.ended
            ever_told = ever_told or status.told_to_end
            # RankProcess.presence, written out, because this loop runs over every rank twice a second.
            if agent.has_left:
                continue
            if not agent.connected or (process.heard_at <= heard_since and not status.ended):
                lost_at = max(lost_at, process.heard_at)
                continue
            if status.ended:
                continue
            reachable += 1
            stopped += status.stopped
            silent += status.silent
            told += status.told_to_end
            report_age_s = now - process.heard_at
            moved_at = max(moved_at, process.heard_at - status.still_s)
            worked_at = max(worked_at, process.heard_at - status.idle_s)
            if status.still_s >= STILL_AFTER_S:
                confirmed_still_s = max(confirmed_still_s, status.still_s + report_age_s)
            if status.waiting:
                waiting = True
                longest_still_s = max(longest_still_s, status.still_s)
                if status.timeout_s > 0 and status.waited_s / status.timeout_s >= share:
                    share, timeout_s = status.waited_s / status.timeout_s, status.timeout_s
                    waited_s = status.waited_s + (report_age_s if status.waited_s >= STILL_AFTER_S else 0)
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
            idle_s=min(now - worked_at, still_s),
            waiting=waiting,
            longest_still_s=longest_still_s,
            waited_s=waited_s,
            timeout_s=timeout_s,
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

    def _progress_of(self, rank: int) -> int | None:
        return self.ranks[rank].status.progress if rank in self.ranks else None
