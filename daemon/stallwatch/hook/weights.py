"""Takes checksums of a few of the job's weights before some optimizer steps. See model/replicas.py.

Before a step, and not after it, because local SGD averages the weights after the step. All of it runs on the training
thread, since only that thread knows when the weights stand still.
"""

import math
import sys
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

from stallwatch.hook import readback
from stallwatch.hook.checksums import GRADIENT_BYTES, Layout, checksum
from stallwatch.hook.stacks import walk
from stallwatch.model.frames import is_user_file
from stallwatch.model.ranks import Members
from stallwatch.model.replicas import MAX_TRACED_STEPS, WeightCheck

CHECK_EVERY_S = 2.0  # at least. Rounding the steps up to a power of two can double it.
MAX_SHARE = 0.0003  # of the job's time. Checks that take long are made less often.
MAX_OPTIMIZERS = 16  # in the life of a process, as some jobs make new ones all the time
MAX_UNSENT = 32
MAX_SEARCHED_MODULES = 64


@dataclass
class Trace:
    """One piece that is checked at every step, because the coordinator has asked for that."""

    optimizer: int
    piece: int
    name: str = ""
    weights: list[int] = field(default_factory=list)


@dataclass(slots=True)
class _Followed:
    """What is kept about one optimizer. It holds no tensor."""

    optimizer: weakref.ref[Any]
    layout: Layout
    key: int
    steps: int = 0
    stride: int = 1
    checked_step: int = 0
    checked_at: float = 0.0
    cheapest_s: float = math.inf  # the least time that a check has taken, which rises slowly if it is not met again


class WeightChecker:
    """The checks of one process. `unsent` and `traces` are shared with the hook's thread."""

    def __init__(self, torch: Any, on_gpu: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self.unsent: deque[WeightCheck] = deque(maxlen=MAX_UNSENT)
        self.traces: tuple[Trace, ...] = ()
        self._torch, self._on_gpu, self._clock = torch, on_gpu, clock
        self._followed: dict[int, _Followed] = {}  # by the optimizer's id
        self._layouts: Counter[int] = Counter()
        self._wrappers: list[tuple[weakref.ref[Any], dict[int, weakref.ref[Any]], Members]] = []
        self._optimizers_seen = self._copies_open = 0

    def note_ddp(self, caller: FrameType, arguments: tuple[Any, ...], _: None) -> None:
        """DistributedDataParallel has taken over these parameters."""
        wrapper, parameters = arguments[:2]
        ranks = Members.of(sorted(self._torch.distributed.get_process_group_ranks(wrapper.process_group)))
        others = [each for each in self._wrappers if each[0]() is not None and each[0]() is not wrapper]
        self._wrappers = [*others, (weakref.ref(wrapper), {id(x): weakref.ref(x) for x in parameters}, ranks)]

    def note_graph(self, caller: FrameType, arguments: tuple[Any, ...], _: None) -> None:
        """A CUDA graph replays collectives unseen, so their absence says nothing. Only the weights can tell then."""
        if not self._on_gpu:
            self._wrappers = []

    def note_step(self, optimizer: Any) -> None:
        """An ordinary step returns from here without a further Python call."""
        followed = self._followed.get(id(optimizer))
        if followed is None or followed.optimizer() is not optimizer:
            if self._optimizers_seen >= MAX_OPTIMIZERS:
                return
            self._optimizers_seen += 1
            followed = self._followed[id(optimizer)] = _Followed(weakref.ref(optimizer), *self._lay_out(optimizer))
        step = followed.steps
        followed.steps += 1
        is_due = not step % followed.stride
        if not (is_due or self.traces or self._copies_open) or readback.is_tracing():
            return
        # The job's own modes, such as a counter of operations, must not see ours.
        with self._torch._C.DisableTorchFunction(), self._torch._C._DisableTorchDispatch():
            if self._copies_open:
                readback.poll()
            for trace in self.traces:
                if trace.optimizer == followed.key and 0 <= trace.piece < len(followed.layout.pieces):
                    self._add_to(trace, optimizer, followed.layout)
            if is_due:
                started = time.thread_time()
                self._check(optimizer, followed, step)
                self._plan_next(followed, step, time.thread_time() - started)

    def _lay_out(self, optimizer: Any) -> tuple[Layout, int]:
        layout = Layout([parameter for parameter, _ in _parameters(optimizer)])
        self._layouts[layout.checksum] += 1
        return layout, layout.checksum << 16 | self._layouts[layout.checksum] & 0xFFFF

    def _plan_next(self, followed: _Followed, step: int, took_s: float) -> None:
        now = self._clock()
        followed.cheapest_s = min(took_s, 1.5 * followed.cheapest_s)
        if step:
            step_s = max((now - followed.checked_at) / (step - followed.checked_step), 1e-6)
            alive = sum(each.optimizer() is not None for each in self._followed.values())
            every_s = max(CHECK_EVERY_S, followed.cheapest_s * alive / MAX_SHARE)
            # The stride grows gently, so that even a quick job is checked a few times at its start.
            followed.stride = min(1 << max(0, math.ceil(math.log2(every_s / step_s))), 8 * followed.stride)
        followed.checked_step, followed.checked_at = step, now

    def _check(self, optimizer: Any, followed: _Followed, step: int) -> None:
        parameters = list(_parameters(optimizer))
        if len(parameters) != followed.layout.parameters:
            followed.layout, followed.key = self._lay_out(optimizer)
        numbers = followed.layout.checked_at(step)
        if not (pieces := followed.layout.pieces[numbers.start : numbers.stop]):
            return
        tensors = [parameters[piece.parameter][0] for piece in pieces]
        group, ranks, in_ddp = self._ddp_of(tensors)
        check = WeightCheck(
            optimizer=followed.key,
            step=step,
            position=_position(group or self._torch.distributed.group.WORLD, tensors[0]),
            ddp_ranks=ranks,
            elements=followed.layout.elements,
            first_piece=numbers.start,
            parameters=tuple(piece.parameter for piece in pieces),
            in_ddp=in_ddp,
            rates=tuple(_rate(parameters[piece.parameter][1]) for piece in pieces),
        )
        weights, gradients = [], []
        for tensor, (_, start, stop), is_replica in zip(tensors, pieces, in_ddp, strict=True):
            weights.append(checksum(self._torch, tensor, start, stop, self._on_gpu))
            gradient = None if is_replica or not tensor.is_leaf else tensor.grad
            gradients.append(checksum(self._torch, gradient, start, min(stop, start + GRADIENT_BYTES), self._on_gpu))

        def send(sums: list[int]) -> None:
            self.unsent.append(replace(check, weights=tuple(sums[: len(pieces)]), gradients=tuple(sums[len(pieces) :])))

        self._read([*weights, *gradients], send)

    def _ddp_of(self, tensors: list[Any]) -> tuple[Any, Members, tuple[bool, ...]]:
        """The group and ranks of the newest DDP that has any of the tensors, and which of them it has."""
        for reference, known, ranks in reversed(self._wrappers):
            in_ddp = tuple(id(each) in known and known[id(each)]() is each for each in tensors)
            # A communication hook may let replicas differ on purpose.
            if any(in_ddp) and (wrapper := reference()) is not None and not getattr(wrapper, "_comm_hooks", None):
                return wrapper.process_group, ranks, in_ddp
        return None, Members(), (False,) * len(tensors)

    def _add_to(self, trace: Trace, optimizer: Any, layout: Layout) -> None:
        number, start, stop = layout.pieces[trace.piece]
        parameters = list(_parameters(optimizer))
        if len(parameters) == layout.parameters and len(trace.weights) < MAX_TRACED_STEPS:
            tensor = parameters[number][0]
            trace.name = trace.name or self._name_of(tensor) or _description(optimizer, number, tensor)
            self._read([checksum(self._torch, tensor, start, stop, self._on_gpu)], trace.weights.extend)

    def _read(self, sums: list[Any], reader: Callable[[list[int]], None]) -> None:
        def on_copied(numbers: list[int]) -> None:
            self._copies_open -= 1
            reader(numbers)

        self._copies_open += 1
        readback.read(sums, on_copied)

    def _name_of(self, tensor: Any) -> str:
        """Looks in the DDP wrappers, and then in the modules that the user's variables hold."""
        modules = [wrapper.module for reference, *_ in self._wrappers if (wrapper := reference()) is not None]
        for frame in walk(sys._getframe()):
            if is_user_file(frame.f_code.co_filename):
                modules += (x for x in list(frame.f_globals.values()) if issubclass(type(x), self._torch.nn.Module))
        named = (each for module in modules[:MAX_SEARCHED_MODULES] for each in module.named_parameters())
        return next((str(name) for name, parameter in named if parameter is tensor), "")


def _parameters(optimizer: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    return ((parameter, group) for group in optimizer.param_groups for parameter in group["params"])


def _description(optimizer: Any, number: int, tensor: Any) -> str:
    return f"parameter {number} of {type(optimizer).__name__} (shape {list(tensor.shape)})"


def _rate(group: dict[str, Any]) -> float:
    """Reading a rate that is a tensor on a GPU would wait for that GPU."""
    rate = group.get("lr")
    is_number = isinstance(rate, int | float) or (getattr(rate, "is_cpu", False) and rate.numel() == 1)  # type: ignore[union-attr]
    return number if is_number and math.isfinite(number := float(rate)) else 0.0  # type: ignore[arg-type]


def _position(group: Any, tensor: Any) -> int:
    try:
        return int(group._get_backend(tensor.device)._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0  # there is no group, or none for that device
