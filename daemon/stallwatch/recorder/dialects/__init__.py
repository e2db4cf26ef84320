"""What each backend's entries mean: which are finished, which belong together, and what their positions are."""

from collections.abc import Callable

from stallwatch.model.backends import GLOO, LEGACY_NCCL
from stallwatch.recorder.dialects import gloo, nccl2, nccl_legacy
from stallwatch.recorder.dialects.rows import DumpFacts, LaneRows

Dialect = Callable[[LaneRows, DumpFacts], None]
"""Fills in the rows of one group."""

_DIALECTS: dict[str, Dialect] = {GLOO: gloo.interpret, LEGACY_NCCL: nccl_legacy.interpret}


def dialect_of(backend: str) -> Dialect:
    """Torch records every other backend through the group hooks that it uses for nccl2."""
    return _DIALECTS.get(backend, nccl2.interpret)
