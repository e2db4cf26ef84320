"""Writes each Python call of a collective on a CPU tensor to memory that outlives the process.

See model/last_call.py for why. The listener runs on the job's threads, so what it can reuse, it does.
"""

import contextlib
import ctypes
import mmap
import os
import struct
from types import FrameType
from typing import Any

from stallwatch.hook.stacks import stack_of, walk
from stallwatch.hook.taps import tap
from stallwatch.model import last_call
from stallwatch.model.last_call import HEADER, MAX_DIMENSIONS

MAX_PLACES = 256
MAX_FRAMES = 40
# Torch's function and the name of its input, for the collectives in which every rank must give the same size.
_OPERATIONS = {
    **{(name, "tensor"): name for name in ("all_reduce", "broadcast", "reduce", "all_gather")},
    **{(name, "input_tensor"): "all_gather" for name in ("all_gather_into_tensor", "all_gather_single")},
}
_PADDING = (0,) * MAX_DIMENSIONS


class LastCallWriter:
    """The shared memory of one rank. `descriptor` is 0 where the kernel or Python has no such memory."""

    def __init__(self, torch: Any) -> None:
        self.descriptor = 0
        self._c10d = torch.distributed.distributed_c10d
        self._texts: dict[object, bytes] = {}
        self._memory: mmap.mmap | None = None
        with contextlib.suppress(OSError, AttributeError):
            descriptor = os.memfd_create(last_call.MEMORY_NAME)
            os.ftruncate(descriptor, last_call.SIZE)
            self._memory, self.descriptor = mmap.mmap(descriptor, last_call.SIZE), descriptor
            # Freeing it would close its descriptor, whose number the job may have closed and used again.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._memory))
            os.register_at_fork(after_in_child=self._detach)
            tap(self._c10d, "_check_single_tensor", self._note)

    def forget(self) -> None:
        """Positions start again with each init_process_group."""
        if self._memory is not None:
            self._memory[: HEADER.size] = bytes(HEADER.size)

    def _detach(self) -> None:
        self._memory = None

    def _note(self, caller: FrameType, arguments: tuple[Any, ...], _: None) -> None:
        tensor, memory = arguments[0], self._memory
        if memory is None or len(arguments) < 2 or not tensor.is_cpu:
            return
        operation = _OPERATIONS.get((caller.f_code.co_name, arguments[1]))
        if operation is None:
            return
        world, shape, dtype = self._c10d._world, tuple(tensor.shape), tensor.dtype
        group = caller.f_locals.get("group") or world.default_pg
        if dtype.is_complex or tensor.is_sparse or len(shape) > MAX_DIMENSIONS or group in world.pg_coalesce_state:
            return  # the backend records these in another form
        try:
            name, position = group.group_name, group._get_backend(tensor.device)._get_sequence_number_for_group() + 1
        except (AttributeError, RuntimeError):
            return  # not a group, which torch is about to say, or a backend without a counter
        key = name, dtype, *[(id(frame.f_code), frame.f_lasti) for frame in walk(caller)]
        if (text := self._texts.get(key)) is None:
            if len(self._texts) >= MAX_PLACES:
                self._texts.clear()
            frames = stack_of(walk(caller))[:MAX_FRAMES]
            text = last_call.describe(name, group.size(), operation, str(dtype).removeprefix("torch."), frames)
            self._texts[key] = text
        with contextlib.suppress(struct.error):  # a symbolic size, while a tracer runs
            record = HEADER.pack(position, len(text), len(shape), *(shape + _PADDING)[:MAX_DIMENSIONS]) + text
            memory[: len(record)] = record
