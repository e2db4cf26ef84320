"""The answer of NCCL's RAS subsystem (reliability, availability, serviceability), as it travels from a rank."""

from dataclasses import dataclass

MAX_RAS_BYTES = 16 << 20  # about 600 bytes for each rank of each communicator
RAS_TIMEOUT_S = 5  # how long NCCL waits for each silent rank
RAS_DEADLINE_S = 12.0  # NCCL allows itself 5 s more for the whole collection


@dataclass(frozen=True, slots=True)
class RasStatus:
    """NCCL's JSON, or the reason why there is none."""

    data: bytes = b""
    problem: str = ""
