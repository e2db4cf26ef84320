"""Lets a job declare that a rank may call no collectives for a while: in its code, or by naming functions."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import lru_cache
from types import FrameType

_pauses: dict[object, tuple[str, float]] = {}


@contextmanager
def pause(label: str = "pause", minutes: float = 20) -> Iterator[None]:
    """For up to `minutes`, this rank is not called stalled. Proofs, the hard limit and the timeout still count."""
    token = object()
    _pauses[token] = str(label) or "pause", time.monotonic() + minutes * 60
    try:
        yield
    finally:
        del _pauses[token]


def current(frames: Sequence[FrameType] = (), allowed: tuple[str, ...] = ()) -> str:
    """The label of the pause, or the name of an allowed function among the training thread's frames."""
    label = next((label for label, end in tuple(_pauses.values()) if end > time.monotonic()), "")
    if label or not allowed:
        return label
    return next((frame.f_code.co_name for frame in frames if _is_allowed(frame.f_code.co_name, allowed)), "")


@lru_cache(maxsize=1024)
def _is_allowed(function: str, allowed: tuple[str, ...]) -> bool:
    return any(fnmatchcase(function, pattern) for pattern in allowed)
