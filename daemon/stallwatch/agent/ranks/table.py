"""The table of this node's ranks: which processes are admitted to it, and how many."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator

from stallwatch.agent.identity import PROCESS_IS_GONE, Refused, identify, with_origin
from stallwatch.agent.ranks.process import Process
from stallwatch.agent.ranks.state import Rank
from stallwatch.model.cluster import RankIdentity, Workload
from stallwatch.model.heartbeat import Hello

log = logging.getLogger(__name__)

MAX_RANKS = 1024  # including those that have ended
MAX_RANKS_PER_USER = 512
MAX_ENDED_RANKS = 256


class NoRoom(Refused):
    """The table is full. The hook tries again every second, so its rank is watched as soon as there is room."""


class RankTable:
    """The ranks of this node, by the key of their process. A rank that has ended stays until it is forgotten."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._ranks: dict[str, Rank] = {}
        self.refused_count = 0  # processes that were refused at a limit, each counted once
        self._refused_processes: deque[str] = deque(maxlen=4 * MAX_RANKS)
        self._refused_jobs: deque[str] = deque(maxlen=256)

    def __iter__(self) -> Iterator[Rank]:
        """Iterates over a copy, so ranks may be forgotten meanwhile."""
        return iter(list(self._ranks.values()))

    def __len__(self) -> int:
        return len(self._ranks)

    def get(self, process: str) -> Rank | None:
        return self._ranks.get(process)

    def select(self, processes: Iterable[str]) -> list[Rank]:
        """The ranks with these keys. Unknown keys are skipped."""
        return [self._ranks[key] for key in processes if key in self._ranks]

    def running(self) -> list[Rank]:
        return [rank for rank in self._ranks.values() if rank.exit is None]

    def forget(self, rank: Rank) -> None:
        del self._ranks[rank.process.key]

    async def admit(
        self, hello: Hello, pid: int, uid: int, find_workload: Callable[[Process], Awaitable[Workload | None]]
    ) -> tuple[Rank, bool]:
        """Returns the process's rank, and whether it is new. Raises Refused.

        A known process says hello again when it reconnects, or when torch has confirmed which rank it is.
        """
        if pid == 0:
            raise Refused("the rank is outside the agent's pid namespace; run the agent in the host's (hostPID)")
        try:
            process = Process(pid, uid)
            try:
                identity = with_origin(identify(hello, process, await find_workload(process)), process)
                if is_new := process.key not in self._ranks:
                    self._make_room(process, identity)
            except BaseException:
                process.close()
                raise
        except OSError:
            raise Refused(PROCESS_IS_GONE) from None
        if is_new:
            rank = self._ranks[process.key] = Rank(process, identity, self._clock)
        else:
            process.close()
            rank = self._ranks[process.key]
            rank.on_detach()
            rank.identity, rank.withdrawn = identity, False
        rank.server_fd = hello.server_fd
        source = "torch" if identity.confirmed else "its environment"
        log.debug("%s attached: pid %d, job id %s, rank number from %s", rank, pid, identity.job_id, source)
        self._withdraw_wrappers_of(rank)
        return rank, is_new

    def _withdraw_wrappers_of(self, rank: Rank) -> None:
        """A wrapper script that only imported torch claims the same rank as its child. The child is the real rank."""
        claim = rank.identity.job_id, rank.identity.rank
        for other in self.running():
            is_rival = other is not rank and (other.identity.job_id, other.identity.rank) == claim
            if is_rival and not other.identity.confirmed and rank.process.descends_from(other.process.pid):
                other.withdrawn = True
                log.debug("%s is pid %d, not its wrapper, pid %d", rank, rank.process.pid, other.process.pid)

    def _make_room(self, process: Process, identity: RankIdentity) -> None:
        """Forgets the oldest ended ranks. Raises NoRoom if the table is still full."""
        ended = sorted((rank for rank in self._ranks.values() if rank.exit), key=lambda rank: rank.ended_at)
        for rank in ended[: max(0, len(ended) - MAX_ENDED_RANKS)]:
            self.forget(rank)
        if len(self._ranks) >= MAX_RANKS:
            why = f"the agent is at its limit of {MAX_RANKS} ranks on this node"
        elif sum(rank.process.uid == process.uid for rank in self.running()) >= MAX_RANKS_PER_USER:
            why = f"the agent is at its limit of {MAX_RANKS_PER_USER} ranks for user {process.uid}"
        else:
            return
        if process.key not in self._refused_processes:
            self._refused_processes.append(process.key)
            self.refused_count += 1
            # One warning for each job is enough.
            level = logging.DEBUG if identity.job_id in self._refused_jobs else logging.WARNING
            self._refused_jobs.append(identity.job_id)
            log.log(level, "rank %d of job %s is not watched until there is room: %s", identity.rank, identity.job, why)
        raise NoRoom(why)
