"""The short forms in which an agent tells about the ranks of a large job. wire/folding.py makes and reads them.

Most ranks of such a job are alike, and one coordinator has no time to read each of them.
"""

from dataclasses import dataclass

from stallwatch.model.collectives import Group
from stallwatch.model.hardware import Hardware

LARGE_JOB = 512  # ranks; the ranks of a job with more are folded
_PROMPT_RANKS = 128


def reports_waits_at_once(rank: int, world_size: int) -> bool:
    """Whether the start or end of this rank's wait is urgent news.

    A hang soon stops every rank, and thousands of reports of it would only delay the inspection. The stride is odd, so
    that the chosen ranks do not line up with the rows of a device mesh.
    """
    return world_size <= LARGE_JOB or rank % (world_size // _PROMPT_RANKS | 1) == 0


@dataclass(frozen=True, slots=True)
class FoldedStatuses:
    """The statuses of one job's ordinary ranks on one node, with as much of them as the job's summary needs."""

    processes: tuple[str, ...]
    statuses: bytes  # all of them in full, to be read only if someone asks
    generation: int = 0
    recovers_itself: bool = False
    progress: int = 0  # the sum
    collectives: int = 0  # the least
    most_collectives: int = 0
    still_s: float = 0.0  # the least
    longest_still_s: float = 0.0
    idle_s: float = 0.0  # the least
    waiting: int = 0  # how many ranks are
    waiting_still_s: float = 0.0  # the longest, of those ranks
    waited_s: float = 0.0  # of the wait that is closest to its timeout
    timeout_s: float = 0.0


@dataclass(frozen=True, slots=True)
class FoldedEvidence:
    """Ranks of one node whose evidence is equal, apart from what is listed here for each rank in turn."""

    shared: bytes  # the rest. Nodes whose ranks are alike send the same bytes, so those are read once.
    host: str = ""
    ranks: tuple[int, ...] = ()
    groups: tuple[Group, ...] = ()  # several for each rank
    times: tuple[float, ...] = ()  # for each rank: still_s, idle_s, cpu_s, usual_s, and the age of each loader
    hardware: tuple[Hardware, ...] = ()  # empty if they have none
