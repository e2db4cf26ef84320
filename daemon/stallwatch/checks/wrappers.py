"""Finds this process's DDP and FSDP2 modules. A probe may call one that it was not given as its model."""

import gc
import sys
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

_CLASSES = (
    ("torch.nn.parallel", "DistributedDataParallel"),
    ("torch.distributed.fsdp", "FSDPModule"),
    ("torch.distributed._composable.fsdp", "FSDPModule"),  # its home before torch 2.6
)


def find_wrappers() -> "WeakSet[Any]":
    """Finds the modules by searching the heap, because torch keeps no list of them. It is slow, so call it once."""
    bases = {getattr(sys.modules.get(module), name, None) for module, name in _CLASSES}
    classes = {member for base in bases if base is not None for member in _with_subclasses(base)}
    return WeakSet(found for found in gc.get_referrers(*classes) if type(found) in classes and _is_built(found))


def _with_subclasses(base: Any) -> Iterator[type]:
    yield base
    for child in base.__subclasses__():
        yield from _with_subclasses(child)


def _is_built(wrapper: Any) -> bool:
    """Whether its constructor finished.

    An instance whose constructor raised stays until the next garbage collection.
    """
    return hasattr(wrapper, "require_forward_param_sync") or hasattr(type(wrapper), "_get_fsdp_state")
