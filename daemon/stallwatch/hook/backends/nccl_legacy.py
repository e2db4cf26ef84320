"""ProcessGroupNCCL, which "nccl" means up to torch 2.14."""

import os
from typing import Any

from stallwatch.hook.backends.base import Backend, CounterContext, GroupReading, error_of
from stallwatch.hook.backends.recorder import Recorder
from stallwatch.model.collectives import Group
from stallwatch.model.heartbeat import SequenceCounter

_YES = ("1", "y", "yes", "t", "true")


class LegacyNccl(Backend):
    """Reads ProcessGroupNCCL's counters, errors and Flight Recorder.

    It counts collectives and transfers separately, but its status shows only the count of whichever came last.
    """

    def __init__(self, torch: Any, name: str) -> None:
        super().__init__(torch, name)
        # With blocking waits there is no watchdog, so nothing is ever marked as finished.
        self._blocks = _is_on(("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"), default=False)
        self._keeps_events = _is_on(("TORCH_NCCL_CUDA_EVENT_CACHE",), default=torch.__version__ >= (2, 6))
        if torch.__version__ >= (2, 14):
            # A dump no longer races with work that finishes, so it is enough that the watchdog has polled a few times.
            self.stuck_after_s = 0.5

    @property
    def danger_of_reading(self) -> str:
        if self._blocks and not self._keeps_events:
            return "with blocking waits and no event cache, its entries point to CUDA events that have been freed"
        return ""

    def read_group(self, implementation: Any, group: Group, with_error: bool) -> GroupReading:
        reading = super().read_group(implementation, group, with_error)._replace(lane=implementation.uid)
        return reading._replace(error=error_of(implementation)) if with_error else reading

    def counter(self, reading: GroupReading, known: CounterContext) -> SequenceCounter:
        lane = next((lane for lane in known.lanes if lane.id == reading.lane), None)
        # A group has no status until its communicator is built, which its first collective or batch does.
        is_first = (reading.issued == 1 and known.in_torch) or (reading.issued == 0 and known.opens_batch)
        untracked = self._blocks or not self.is_recorded
        # A status that differs from the counter is a transfer's, or the host is blocked in a collective's launch.
        differs = lane is not None and lane.enqueued != reading.issued
        return SequenceCounter(
            reading.issued,
            connecting=is_first and lane is None and self.is_recorded,
            transfers=known.transfers,
            unsure=not untracked and (bool(known.transfers) or differs),
            untracked=untracked,
        )

    def _find_recorder(self, torch: Any, bindings: Any) -> Recorder | None:
        if not hasattr(bindings, "_dump_nccl_trace"):
            return None
        return Recorder(torch, bindings._dump_nccl_trace, getattr(bindings, "_dump_nccl_trace_json", None))


def _is_on(names: tuple[str, ...], default: bool) -> bool:
    return next((os.environ[name].strip().lower() in _YES for name in names if name in os.environ), default)
