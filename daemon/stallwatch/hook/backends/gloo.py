"""Gloo, which runs on the CPU. Its counter rises on sends and receives too."""

from typing import Any

from stallwatch.hook.backends.base import Backend, CounterContext, GroupReading
from stallwatch.hook.backends.recorder import Recorder, has_recorder_for_each_backend
from stallwatch.model.collectives import Group
from stallwatch.model.heartbeat import SequenceCounter


class Gloo(Backend):
    """Reads gloo's counters and Flight Recorder, which it has had since torch 2.8."""

    def __init__(self, torch: Any, name: str) -> None:
        super().__init__(torch, name)
        self._mixed: set[Group] = set()

    def counter(self, reading: GroupReading, known: CounterContext) -> SequenceCounter:
        # Up to torch 2.14 the status leaves transfers out, so a counter beyond it has counted some. The status was
        # read second, yet a collective that is being issued is in the counter alone, so a lead of one may not last.
        lead = reading.issued - max((lane.enqueued for lane in known.lanes), default=0)
        if lead > 1 or known.transfers:
            self._mixed.add(reading.group)
        return SequenceCounter(
            reading.issued,
            mixed=lead > 0 or reading.group in self._mixed,
            transfers=known.transfers,
            unsure=known.shares_numbers,
        )

    def forget(self) -> None:
        self._mixed = set()

    def _find_recorder(self, torch: Any, bindings: Any) -> Recorder | None:
        if has_recorder_for_each_backend(bindings):
            return super()._find_recorder(torch, bindings)
        if not hasattr(bindings, "_dump_fr_trace"):
            return None
        return Recorder(torch, bindings._dump_fr_trace, getattr(bindings, "_dump_fr_trace_json", None))
