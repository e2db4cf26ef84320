"""Torch's backends as the hook sees them, behind one interface. A new backend is a new file, and a row of traits."""

from typing import Any

from stallwatch.hook.backends.base import Backend
from stallwatch.hook.backends.gloo import Gloo
from stallwatch.hook.backends.nccl2 import Nccl2
from stallwatch.hook.backends.nccl_legacy import LegacyNccl
from stallwatch.model.backends import GLOO, LEGACY_NCCL, NCCL2

KNOWN: dict[str, type[Backend]] = {GLOO: Gloo, LEGACY_NCCL: LegacyNccl, NCCL2: Nccl2}


def name_of(implementation: Any) -> str:
    """Our name for the backend object of a process group. Several call themselves "nccl"."""
    kind, name = type(implementation).__name__, str(implementation.name()).lower()
    if kind == "ProcessGroupNCCL":
        return LEGACY_NCCL
    if kind == "_BackendWrapper":
        return f"torchcomms-{name}"  # it records elsewhere, so torch's recorder of that name would be empty
    return NCCL2 if name == LEGACY_NCCL else name


def open_backend(torch: Any, name: str) -> Backend:
    return KNOWN.get(name, Backend)(torch, name)
