"""How to read each backend's entries: which have finished, which belong together, and what their positions are."""

from collections.abc import Callable

from stallwatch.model.backends import GLOO, LEGACY_NCCL
from stallwatch.recorder.dialects import gloo, nccl2, nccl_legacy
from stallwatch.recorder.dialects.rows import GroupRows, Rows

Dialect = Callable[[GroupRows, Rows], None]
"""Sets the state and the position of each row of one group, and drops the rows that are not operations."""

_DIALECTS: dict[str, Dialect] = {GLOO: gloo.interpret, LEGACY_NCCL: nccl_legacy.interpret}


def dialect_of(backend: str) -> Dialect:
    """A backend's dialect. An unknown backend gets nccl2's, because torch records both in the same way."""
    return _DIALECTS.get(backend, nccl2.interpret)
