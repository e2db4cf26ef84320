"""nccl2, which "nccl" means after torch 2.14. Torch 2.14 has it too, but cannot dump its recorder."""

from typing import Any

from stallwatch.hook.backends.base import Backend, CounterContext, GroupReading, error_of
from stallwatch.model.collectives import Group
from stallwatch.model.heartbeat import SequenceCounter


class Nccl2(Backend):
    """Reads nccl2's counters, errors and Flight Recorder.

    nccl2 records an operation before launching it, so a rank that blocks in the launch shows work outstanding.
    """

    def read_group(self, implementation: Any, group: Group, with_error: bool) -> GroupReading:
        reading = super().read_group(implementation, group, with_error)
        return reading._replace(error=error_of(implementation)) if with_error else reading

    def counter(self, reading: GroupReading, known: CounterContext) -> SequenceCounter:
        return SequenceCounter(
            reading.issued,
            transfers=known.transfers,
            # Collectives finish in order. Transfers and gloo's operations can overtake them, and each other.
            unsure=bool(known.transfers) or known.shares_numbers,
            untracked=not self.is_recorded,
        )
