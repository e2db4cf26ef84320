"""Reads from the training thread's frames which torch call it sits in, so that no collective needs wrapping.

A frame that runs torch's own code for a call is an observed wait. Where torch waits in C++, or the job calls `.wait()`
on something, the wait is a guess.
"""

import linecache
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from types import FrameType
from typing import Any

from stallwatch.hook.calls import Batch, CallLog, code_of
from stallwatch.hook.groups import GroupTable
from stallwatch.model.backends import GLOO, LEGACY_NCCL
from stallwatch.model.collectives import RECV, SEND, UNKNOWN, Group
from stallwatch.model.evidence import Transfer, Wait
from stallwatch.model.frames import GENERATED, is_standard_file
from stallwatch.model.ranks import Members
from stallwatch.model.vocabulary import WaitKind

_COLLECTIVE = re.compile(
    r"_?(all_reduce|all_gather|all_to_all|reduce|broadcast|gather|scatter|barrier)(_scatter)?(_(single|tensor|into_tensor|coalesced|base))?"
)
_TRANSFERS = {"send": SEND, "isend": SEND, "recv": RECV, "irecv": RECV}
_BATCH = "batch_isend_irecv"
# Whatever one of these calls in turn, such as a barrier, is a part of it.
_OUTER_CALLS = {
    "init_process_group": WaitKind.INIT,
    "_new_group_with_tag": WaitKind.NEW_GROUP,
    "split_group": WaitKind.NEW_GROUP,
    "destroy_process_group": WaitKind.DESTROY,
    "monitored_barrier": WaitKind.MONITORED_BARRIER,
    _BATCH: WaitKind.TRANSFER,
}
_BETWEEN_TORCH_FRAMES = ("/torch/", "/contextlib.py", "/typing_extensions.py", "/stallwatch/hook/")
# Where torch waits for work in C++, with no frame of distributed_c10d.
_HIDDEN_WAITS = ("/torch/autograd/", "/torch/nn/parallel/", "/torch/distributed/", "/torch/_ops.py")
_WAIT_CALL = re.compile(r"\.wait\(")
_OTHER_WAIT = re.compile(r"(store\w*|\bos|event|stream)(\(\))?\.wait\(", re.IGNORECASE)
_SYNC_METHODS = frozenset({"item", "cpu", "tolist", "numpy", "synchronize", "_cuda_synchronize"})
_SYNC_CALL = re.compile(r"\.(item|cpu|tolist|numpy|(_cuda_)?synchronize)\(")
_MAY_SYNC = re.compile(r"\.(to|cuda|wait|nonzero)\(|\b(float|int|bool)\(")
# Any of these may wait for the GPU, by spinning on the CPU.
_DEVICE_CALL = re.compile(r"cuda|\.to\(|\.replay\(|\b(print|float|int|bool)\(")
_DEVICE_PACKAGES = re.compile(
    r"/(torch|triton|cupy|deep_ep|nvshmem|pplx_kernels|flash_attn\w*|transformer_engine|vllm)/"
)


class WaitReader:
    """Works out what the training thread is waiting in. All methods take its frames innermost first."""

    def __init__(self, c10d: Any, groups: GroupTable, calls: CallLog) -> None:
        self._c10d, self._groups, self._calls = c10d, groups, calls
        kinds = dict.fromkeys((*filter(_COLLECTIVE.fullmatch, vars(c10d)), "_coalescing_manager"), WaitKind.COLLECTIVE)
        kinds |= dict.fromkeys(_TRANSFERS, WaitKind.TRANSFER) | _OUTER_CALLS
        self._kinds = {id(code): kind for name, kind in kinds.items() if (code := code_of(c10d, name))}

    def observed(self, frames: Sequence[FrameType], detail: bool) -> Wait | None:
        """Without `detail` only its kind is read, which costs the least."""
        calls = list(self._calls_in(frames))
        if not calls:
            return None
        frame = next((frame for frame in reversed(calls) if frame.f_code.co_name in _OUTER_CALLS), calls[0])
        kind = self._kinds[id(frame.f_code)]
        if not detail:
            return Wait(kind)
        if frame.f_code.co_name == _BATCH:
            return self._batch_wait(self._calls.batch, WaitKind.TRANSFER, len(calls) > 1 and _is_transfer(calls[0]))
        return self._describe(kind, frame)

    def guessed(self, frames: Sequence[FrameType], transfers: Mapping[Group, int], may_be_busy: bool) -> Wait | None:
        """`transfers` counts them in each group whose waits block the host. `may_be_busy`: one has work open."""
        if not frames or not transfers:
            return None
        code = frames[0].f_code
        file = code.co_filename
        if may_be_busy and (any(part in file for part in _HIDDEN_WAITS) or GENERATED.search(file)):
            return Wait(WaitKind.WORK)
        if "wait" not in code.co_names or not _waits_for_work(file, frames[0].f_lineno):
            return None
        batch = self._calls.batch
        wait = self._batch_wait(batch, WaitKind.WORK)
        if batch and wait and wait.group and transfers.get(wait.group) == batch.ends_at:
            return wait  # gloo records none of it, and its Work objects name no peer
        return Wait(WaitKind.WORK)

    def opens_batch_in(self, frames: Sequence[FrameType]) -> Group | None:
        """The group of the batch whose sends and receives the thread is issuing."""
        calls, batch = list(self._calls_in(frames)), self._calls.batch
        if batch and len(calls) > 1 and _is_transfer(calls[0]) and calls[-1].f_code.co_name == _BATCH:
            return self._groups.find(batch.group, batch.on_cpu)
        return None

    def _calls_in(self, frames: Sequence[FrameType]) -> Iterator[FrameType]:
        inside = takewhile(lambda frame: _may_be_inside_torch(frame.f_code.co_filename), frames)
        return (frame for frame in inside if id(frame.f_code) in self._kinds)

    def _batch_wait(self, batch: Batch | None, kind: WaitKind, is_opening: bool = False) -> Wait | None:
        """Nothing is sent until a batch is closed, so one that blocks sooner waits for the group and not for a peer."""
        if batch is None or (group := self._groups.find(batch.group, batch.on_cpu)) is None:
            return None
        transfers = () if is_opening or group.foreign else tuple(Transfer(*each) for each in batch.transfers)
        return Wait(kind, group, transfers, timeout_s=group.timeout_s)

    def _describe(self, kind: WaitKind, frame: FrameType) -> Wait | None:
        names = frame.f_locals
        if kind is WaitKind.INIT:
            return Wait(kind, timeout_s=_timeout_s(names), observed=True)
        if kind is WaitKind.NEW_GROUP:
            return self._creation(frame, _timeout_s(names))
        process_group = names.get("pg_to_shutdown") or names.get("group") or self._c10d._world.default_pg
        tensors = (names.get(name) for name in ("tensor", "input", "input_tensor", "output"))
        on_cpu = next((each.is_cpu for each in tensors if hasattr(each, "is_cpu")), kind is WaitKind.MONITORED_BARRIER)  # type: ignore[union-attr]
        group = self._groups.find(self._c10d._world.pg_names.get(process_group, ""), on_cpu)
        if group is None:
            return None
        if kind is WaitKind.DESTROY:
            return None if group.on_host else Wait(kind, group, observed=True)
        if kind is WaitKind.TRANSFER:
            transfer = Transfer(_TRANSFERS[frame.f_code.co_name], _peer(names, group), int(names.get("tag") or 0))
            return Wait(kind, group, (transfer,), timeout_s=group.timeout_s, observed=True)
        operation = names.get("op")
        reduce_op = str(getattr(getattr(operation, "op", operation), "name", ""))
        root = _peer(names, group)
        return Wait(kind, group, root=root, reduce_op=reduce_op, timeout_s=group.timeout_s, observed=True)

    def _creation(self, frame: FrameType, timeout_s: float) -> Wait | None:
        creation = self._calls.creation
        if creation is None or creation.frame != id(frame):
            return None  # it is still checking its arguments
        parent = None if creation.parent is None else self._groups.find(creation.parent, on_cpu=False)
        backend = parent.backend if parent else GLOO if GLOO in creation.backend else LEGACY_NCCL
        group = Group(creation.name, backend, Members.of(creation.ranks))
        return Wait(WaitKind.NEW_GROUP, group, timeout_s=timeout_s, observed=True, parent=parent)


def is_at_device_sync(frames: Sequence[FrameType]) -> bool:
    """Whether the innermost line looks like one that waits for the GPU. It is a guess."""
    if not frames or _SYNC_METHODS.isdisjoint(frames[0].f_code.co_names):
        return False
    return _line_syncs(frames[0].f_code.co_filename, frames[0].f_lineno)


def may_wait_for_device(frames: Sequence[FrameType]) -> bool:
    """Whether the native call that the innermost frame is in may be one into CUDA. It is a guess."""
    if not frames or is_at_device_sync(frames):
        return True
    file = frames[0].f_code.co_filename
    is_in_model = any(frame.f_code.co_name == "_call_impl" for frame in frames)
    line = linecache.getline(file, frames[0].f_lineno or 0)
    return is_in_model or bool(_DEVICE_PACKAGES.search(file) or GENERATED.search(file) or _DEVICE_CALL.search(line))


def is_using_device(frames: Sequence[FrameType]) -> bool:
    """For profiles: whether it launches GPU work or waits for it. A model's own Python lines do neither."""
    return bool(frames) and (
        is_at_device_sync(frames) or _line_may_sync(frames[0].f_code.co_filename, frames[0].f_lineno)
    )


@lru_cache(maxsize=1024)
def _line_may_sync(file: str, line: int | None) -> bool:
    if "/torch/" in file or GENERATED.search(file):
        return True
    return not is_standard_file(file) and bool(_MAY_SYNC.search(linecache.getline(file, line or 0)))


@lru_cache(maxsize=256)
def _line_syncs(file: str, line: int | None) -> bool:
    return bool(_SYNC_CALL.search(linecache.getline(file, line or 0)))


@lru_cache(maxsize=1024)
def _may_be_inside_torch(file: str) -> bool:
    return any(part in file for part in _BETWEEN_TORCH_FRAMES)


@lru_cache(maxsize=256)
def _waits_for_work(file: str, line: int | None) -> bool:
    """Python's own waits have Python frames, so a `.wait(` in the innermost frame is native: often a Work."""
    if is_standard_file(file):
        return False
    text = linecache.getline(file, line or 0)
    return bool(_WAIT_CALL.search(text)) and not _OTHER_WAIT.search(text)


def _is_transfer(frame: FrameType) -> bool:
    return frame.f_code.co_name in _TRANSFERS


def _timeout_s(names: Mapping[str, Any]) -> float:
    return float(names["timeout"].total_seconds()) if hasattr(names.get("timeout"), "total_seconds") else 0.0


def _peer(names: Mapping[str, Any], group: Group) -> int:
    for name in () if group.foreign else ("dst", "src"):
        if isinstance(names.get(name), int):
            return int(names[name])
        if (
            isinstance(local := names.get(f"group_{name}"), int)
            and (rank := group.members.global_rank(local)) is not None
        ):
            return rank
    return UNKNOWN
