"""Runs a probe without changing the results of training."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from stallwatch.checks import sharding

_SCALAR_TYPES = (bool, int, float)


def synchronize() -> None:
    """Waits for the work queued on the GPUs that this process uses."""
    import torch

    for device in _devices_in_use():
        torch.cuda.synchronize(device)


def _devices_in_use() -> list[int]:
    """The GPUs on which this process has a CUDA context.

    Using any other would create one and take memory from its owner.
    """
    import torch

    if not torch.cuda.is_initialized():
        return []
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", None)
    if has_context is None:
        return [torch.cuda.current_device()]
    return [device for device in range(torch.cuda.device_count()) if has_context(device)]


@contextmanager
def isolated(model: Any, wrappers: list[Any]) -> Iterator[None]:
    """Runs the block in eval mode and without gradients, then restores random state, buffers and modes."""
    import torch

    with ExitStack() as undo:
        _save_random_state(undo)
        # Inside an autocast block, weights cast without gradients would be cached and reused by training.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        undo.enter_context(torch.no_grad())
        modules = [] if model is None else list(model.modules())
        for module in modules:
            _save_buffers(module, undo)
            # Avoid eval(): an override of it may do things that cannot be undone exactly, such as merging LoRA weights.
            _set_temporarily(module, "training", False, undo)
        for module in modules + wrappers:
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                # DDP would broadcast buffers in the probe's forward pass, and then not in the next one of training.
                _set_temporarily(module, "require_forward_param_sync", False, undo)
        sharding.save_state(modules + wrappers, undo)
        yield


def _set_temporarily(owner: Any, attribute: str, value: bool, undo: ExitStack) -> None:
    undo.callback(setattr, owner, attribute, getattr(owner, attribute))
    setattr(owner, attribute, value)


def _save_random_state(undo: ExitStack) -> None:
    import torch

    undo.callback(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy"):
        undo.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    for device in _devices_in_use():
        undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)


def _save_buffers(module: Any, undo: ExitStack) -> None:
    buffers = dict(module._buffers.items())
    copies = [(buffer, buffer.detach().clone()) for buffer in buffers.values() if _can_restore(buffer)]
    # A buffer that the probe adds or replaces is often a cache whose size a plain attribute records, as in rotary
    # embeddings. Restoring one without the other would break the module.
    attributes = {name: value for name, value in vars(module).items() if value is None or type(value) in _SCALAR_TYPES}

    def restore() -> None:
        current = dict(module._buffers.items())
        added = current.keys() - buffers.keys()
        replaced = [name for name in buffers if name not in current or current[name] is not buffers[name]]
        for name in added:
            del module._buffers[name]
        for name in replaced:
            module._buffers[name] = buffers[name]
        if added or replaced:
            vars(module).update(attributes)
        for buffer, copy in copies:
            _restore_buffer(buffer, copy)

    undo.callback(restore)


def _can_restore(buffer: Any) -> bool:
    import torch

    if buffer is None or torch.nn.parameter.is_lazy(buffer):
        return False
    return bool(buffer.layout == torch.strided and not buffer.is_nested and not buffer.is_inference())


def _restore_buffer(buffer: Any, copy: Any) -> None:
    """Restores a buffer's values.

    It writes through `.data`, so that autograd sees no change in a tensor that it has saved.
    """
    if buffer.shape != copy.shape or buffer.dtype != copy.dtype or buffer.device != copy.device:
        buffer.data = copy
        return
    target = buffer.data
    for dimension, stride in enumerate(target.stride()):
        if stride == 0 and target.shape[dimension] > 1:  # an expanded view cannot be written as a whole
            target, copy = target.narrow(dimension, 0, 1), copy.narrow(dimension, 0, 1)
    target.copy_(copy)
