"""A rank's training steps, and where their time goes."""

from dataclasses import dataclass

from stallwatch.model.frames import Frame
from stallwatch.model.spelling import parse_duration
from stallwatch.model.vocabulary import TimeUse

MIN_PROFILE_S, MAX_PROFILE_S = 0.5, 60.0
MAX_PROFILE_ITEMS = 256
_SHORTEST_STEP_S, _LONGEST_S = 1e-7, 1e10


def parse_profile_length(text: str) -> float:
    """Seconds, from a duration as a user has typed it. Raises ValueError."""
    if not MIN_PROFILE_S <= (seconds := parse_duration(text)) <= MAX_PROFILE_S:
        raise ValueError(f"expected {MIN_PROFILE_S:g} to {MAX_PROFILE_S:g} seconds")
    return seconds


@dataclass(frozen=True, slots=True)
class StepTotals:
    """Running totals that come with each heartbeat. Times are on the rank's own clock."""

    clock_s: float = 0.0  # when they were read
    steps: int = 0  # of its optimizer; 0 if it has none that the hook can see
    stepped_at: float = 0.0  # the latest of those
    step_squares: float = 0.0  # the sum of the squares of their times, which gives their variance
    batches: int = 0  # that its training thread had taken from DataLoaders by that step
    gc_s: float = 0.0
    loader_s: float = 0.0
    checkpoint_s: float = 0.0  # estimated from the heartbeats
    throttled_s: float = 0.0  # for which a CPU quota has held back its training thread
    setup: int = 0  # a checksum of its arguments and its model's size, to tell which runs can be compared
    compares_replicas: bool = False  # false if that is turned off, or if the job uses Join
    moved_at: float = 0.0  # when the rank was last seen to move; 0 from an older hook

    @property
    def is_well_formed(self) -> bool:
        """Whether its times are possible. They come from the job."""
        return all(0 <= each < _LONGEST_S for each in (self.clock_s, self.stepped_at, self.step_squares / _LONGEST_S))


@dataclass(frozen=True, slots=True)
class TimeSpent:
    """Time that a rank has spent on one thing."""

    use: TimeUse
    seconds: float
    place: Frame | None = None  # the user's line, where there is one
    step: int = 0  # set only where the time is that of a single step


@dataclass(frozen=True, slots=True)
class TakeProfile:
    """A request to sample the training threads of some ranks. The agent passes it on to each hook."""

    seconds: float
    max_items: int = MAX_PROFILE_ITEMS  # in each list of the answer
    processes: tuple[str, ...] = ()
    id: int = 0  # between agent and hook


@dataclass(frozen=True, slots=True)
class RankProfile:
    """Where one rank's training thread has spent some seconds."""

    id: int = 0  # of the request
    rank: int = 0
    seconds: float = 0.0
    spent: tuple[TimeSpent, ...] = ()  # they add up to `seconds`
    first_step: int = 0  # the steps after this one and before the last lie wholly within the profile
    last_step: int = 0
    step_s: float = 0.0  # 0 if no step has ended
    # The longer items of single steps. Those of garbage collection and the loader reach back before the profile.
    delays: tuple[TimeSpent, ...] = ()
    cpu_wait_s: float = 0.0  # it could have run, but had no CPU. This time is also in `spent`.
    throttled_s: float = 0.0  # the part of that which a CPU quota has caused
    timing_is_on: bool = False  # TORCH_NCCL_ENABLE_TIMING
    collective_share: float = 0.0  # of its GPU's time, from the entries' durations; 0 if they were not read
    reading_s: float = 0.0  # how long reading those held the GIL

    @property
    def is_well_formed(self) -> bool:
        """Whether its times are possible. They come from the job."""
        times = (self.step_s, self.cpu_wait_s, self.throttled_s, *(x.seconds for x in (*self.spent, *self.delays)))
        is_in_range = all(0 <= each < _LONGEST_S for each in times) and 0 <= self.collective_share <= 1
        is_in_range &= not 0 < self.step_s < _SHORTEST_STEP_S
        return is_in_range and 0.01 < self.seconds < _LONGEST_S and 0 <= self.first_step <= self.last_step

    def share(self, *uses: TimeUse) -> float:
        return min(1.0, sum(each.seconds for each in self.spent if each.use in uses) / self.seconds)

    @property
    def waiting(self) -> float:
        """The share of its time in which the training thread waited for other ranks or for its GPU."""
        return self.share(TimeUse.COMMUNICATION, TimeUse.GPU)
