"""Copies a few numbers from a GPU to the host without waiting for the GPU."""

import atexit
import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

MAX_PENDING = 1024

Reader = Callable[[list[Any]], None]
_pending: deque[tuple[list[Any], list[Any], Reader]] = deque()


def read(values: Sequence[Any], reader: Reader) -> None:
    """Passes the values to `reader` as Python numbers.

    If any is on a GPU, that happens in a later call, once it is copied.
    """
    devices = {value.device for value in values if _is_on_device(value)}
    if not devices:
        poll()
        reader(_numbers(values))
        return
    _poll_at_exit()
    if len(_pending) < MAX_PENDING:
        # Each copy is queued behind the kernels that compute its value, and lands in pinned memory.
        copies = [value.to("cpu", non_blocking=True) if _is_on_device(value) else _number(value) for value in values]
        _pending.append((copies, [_record_event(device) for device in devices], reader))
    poll()


def poll() -> None:
    """Passes the values whose copies have finished to their readers."""
    while _pending and all(event.query() for event in _pending[0][1]):
        copies, _, reader = _pending.popleft()
        reader(_numbers(copies))


def is_tracing() -> bool:
    """Whether torch.compile is tracing or a CUDA graph is being captured.

    Tensors have no values then, and querying an event is an error.
    """
    import torch

    if torch.compiler.is_compiling():
        return True
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def local(tensor: Any) -> Any:
    """This rank's part of a tensor, outside autograd. Reducing a DTensor as a whole would call a collective."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def _is_on_device(value: Any) -> bool:
    return not getattr(value, "is_cpu", True)


def _record_event(device: Any) -> Any:
    import torch

    module = torch.get_device_module(device)
    event = module.Event()
    event.record(module.current_stream(device))
    return event


def _number(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _numbers(values: Sequence[Any]) -> list[Any]:
    return [_number(value) for value in values]


@cache
def _poll_at_exit() -> None:
    """Registers a last poll at exit.

    Exit handlers run in reverse order. Registering on first use makes this one run before the hook's, which sends what
    it finds.
    """
    atexit.register(_poll_quietly)


def _poll_quietly() -> None:
    with suppress(Exception):
        poll()


os.register_at_fork(after_in_child=_pending.clear)  # a forked child may not call CUDA
