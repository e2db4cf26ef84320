"""What ranks report about their weights, so that replicas can be compared without a collective.

An optimizer's parameters are cut into pieces. Every few seconds, just before a step, a rank takes checksums of a few
pieces. Which ones depends only on the step's number, so replicas check the same pieces without having to agree.
"""

from dataclasses import dataclass, field

from stallwatch.model.ranks import Members

MAX_PIECES = 16  # in one check
MAX_TRACE_S = 600.0
MAX_TRACED_STEPS = 4096


@dataclass(frozen=True, slots=True)
class WeightCheck:
    """One check on one rank. Its tuples have one item for each piece."""

    optimizer: int  # a checksum of its parameters' shapes, which is equal on replicas
    step: int  # how many steps it has taken
    position: int = 0  # collectives so far in its DDP group, or else in the default group
    ddp_ranks: Members = field(default_factory=Members)  # the group over which DDP keeps the marked pieces equal
    elements: int = 0  # of all its parameters
    first_piece: int = 0  # the others follow it
    parameters: tuple[int, ...] = ()  # the number of the piece's parameter within the optimizer
    in_ddp: tuple[bool, ...] = ()
    rates: tuple[float, ...] = ()  # learning rates; 0 where unknown
    weights: tuple[int, ...] = ()  # checksums; 0 where the piece was not read
    gradients: tuple[int, ...] = ()  # the same, and also 0 for a gradient of zeros

    @property
    def is_well_formed(self) -> bool:
        columns = self.in_ddp, self.rates, self.weights, self.gradients
        return 0 < len(self.parameters) <= MAX_PIECES and all(len(x) == len(self.parameters) for x in columns)


@dataclass(frozen=True, slots=True)
class RankChecks:
    """The checks that one process has made since its agent's last report."""

    process: str
    checks: tuple[WeightCheck, ...] = ()


@dataclass(frozen=True, slots=True)
class TraceWeights:
    """A request to check one piece at every step for some seconds. The agent passes it on to each hook."""

    optimizer: int
    piece: int
    seconds: float  # with 0, only the parameter's name is wanted
    processes: tuple[str, ...] = ()
    id: int = 0  # between agent and hook


@dataclass(frozen=True, slots=True)
class WeightTrace:
    """The checksums of one piece on one rank, step by step."""

    id: int = 0  # of the request
    rank: int = 0
    name: str = ""  # of its parameter
    weights: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class ReadCalls:
    """A command to send the latest entries of some moving processes, with frames, where reading them is safe."""

    processes: tuple[str, ...]
    max_entries: int = 0
