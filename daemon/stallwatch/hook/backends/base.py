"""The interface to a backend, which is also the cautious way to treat one that we do not know."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from stallwatch.hook.backends.recorder import Recorder, buffer_is_off, has_recorder_for_each_backend
from stallwatch.model.collectives import UNKNOWN, Group
from stallwatch.model.heartbeat import RecorderStatus, SequenceCounter
from stallwatch.model.vocabulary import BackendError

STUCK_AFTER_S = 1.4
_ERRORS = {
    "SUCCESS": BackendError.NONE,
    "TIMEOUT": BackendError.TIMEOUT,
    "COMM_ERROR": BackendError.NETWORK,
    "REMOTE_ERROR": BackendError.PEER,
}


class GroupReading(NamedTuple):
    """The counter and the error state of one backend of one process group."""

    group: Group
    issued: int
    lane: int = UNKNOWN  # the group's id in the recorder's status, where the backend tells it
    error: BackendError = BackendError.NONE


class CounterContext(NamedTuple):
    """The other facts that a backend needs to interpret a group's counter."""

    lanes: Sequence[RecorderStatus]  # of this backend
    transfers: int  # sends and receives seen in this group
    shares_numbers: bool  # with the group's other backend
    in_torch: bool  # the training thread is inside torch
    opens_batch: bool  # the training thread is inside a send or receive of a batch in this group


class Backend:
    """One kind of backend in this process."""

    # Unless it is safe to read while it moves: how long an operation must have been unfinished before it is read.
    stuck_after_s = STUCK_AFTER_S

    def __init__(self, torch: Any, name: str) -> None:
        self.name = name
        self.recorder = self._find_recorder(torch, torch._C._distributed_c10d)

    @property
    def is_recorded(self) -> bool:
        return self.recorder is not None and not buffer_is_off()

    @property
    def danger_of_reading(self) -> str:
        """Why its entries must never be read, if so."""
        return ""

    def lanes(self) -> list[RecorderStatus]:
        return [RecorderStatus(self.name, *numbers) for numbers in self.recorder.status()] if self.recorder else []

    def read_group(self, implementation: Any, group: Group, with_error: bool) -> GroupReading:
        """`implementation` is torch's object for this backend of the group."""
        try:
            return GroupReading(group, implementation._get_sequence_number_for_group())
        except Exception:
            return GroupReading(group, UNKNOWN)

    def counter(self, reading: GroupReading, known: CounterContext) -> SequenceCounter:
        return SequenceCounter(reading.issued, mixed=True, transfers=known.transfers, unsure=True)

    def forget(self) -> None:
        """Called at each init_process_group, after which group names are used again."""

    def _find_recorder(self, torch: Any, bindings: Any) -> Recorder | None:
        if not has_recorder_for_each_backend(bindings):
            return None
        as_pickle = partial(bindings._dump_fr_trace, backend=self.name)
        as_json = partial(bindings._dump_fr_trace_json, backend=self.name)
        return Recorder(torch, as_pickle, as_json, counts_from_zero=True)


def error_of(implementation: Any) -> BackendError:
    """The backend's error state, which it sets long before it ends the process."""
    read = getattr(implementation, "get_error", None)
    return _ERRORS.get(read().name, BackendError.UNKNOWN) if read else BackendError.NONE
