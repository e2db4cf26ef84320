"""The state of a whole job at one moment, summed up from the latest status of each rank."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field


def _unknown(rank: int) -> None:
    return None


@dataclass(frozen=True, slots=True)
class JobSummary:
    """All that the monitor knows about a job without inspecting it. Durations are in seconds."""

    world_size: int = 0
    ranks: int = 0  # that an agent has reported
    live: int = 0  # of those, the ones that have not ended
    reachable: int = 0  # of those, the ones whose agent is reporting
    failed: int = 0  # ranks that have crashed or were killed
    silent: int = 0  # reachable ranks whose hook sends no heartbeats
    progress: int = 0  # changes whenever any rank calls a collective
    progress_of: Callable[[int], int | None] = field(default=_unknown, compare=False)  # the same, for one rank

    still_s: float = 0.0  # since any rank made progress
    idle_s: float = 0.0  # since any rank showed a sign of work, as of the latest reports
    waiting: bool = False  # some rank has an unfinished operation
    longest_still_s: float = 0.0  # of those ranks, the longest that one has made no progress
    waited_s: float = 0.0  # with timeout_s: the wait that is closest to its timeout
    timeout_s: float = 0.0
    lost_s: float = 0.0  # since the most recent word from a node that has gone silent

    joined: bool = False  # every reported rank has returned from init_process_group
    distributed: bool = False  # False for a process that only has a launcher's variables, as it may be a launcher
    told_to_end: bool = False  # a reachable rank has received a signal such as SIGTERM
    ever_told_to_end: bool = False  # the same, counting ranks that have ended since
    all_told_to_end: bool = False  # every reachable rank has
    suspended: bool = False  # every reachable rank is stopped
    superseded: bool = False  # a later attempt of the job has started
    # These two visit every rank, so they are worked out only when they are needed.
    recovers_itself: Callable[[], bool] = field(default=bool, compare=False)
    has_crashed: Callable[[], bool] = field(default=bool, compare=False)
    since_retry_s: float = math.inf  # since stallwatch ended the attempt before this one

    age_s: float = 0.0  # of its oldest process
    known_s: float = 0.0  # since an agent first reported the job
    unchanged_ranks_s: float = 0.0  # since an agent last reported a new rank

    @property
    def ended(self) -> int:
        return self.ranks - self.live

    @property
    def timeout_share(self) -> float:
        """How much of its timeout the most urgent wait has used, from 0 to 1 and beyond."""
        return self.waited_s / self.timeout_s if self.timeout_s > 0 else 0.0

    @property
    def timeout_left_s(self) -> float | None:
        return max(0.0, self.timeout_s - self.waited_s) if self.timeout_s else None
