"""Lets the training code declare that it will issue no collectives for a while."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: dict[object, tuple[str, float]] = {}


@contextmanager
def pause(label: str = "pause", minutes: float = 20) -> Iterator[None]:
    """For up to `minutes`, this rank is not called stalled. Proofs and the group's timeout still count."""
    token = object()
    _pauses[token] = str(label) or "pause", time.monotonic() + minutes * 60
    try:
        yield
    finally:
        del _pauses[token]


def current() -> str:
    return next((label for label, end in tuple(_pauses.values()) if end > time.monotonic()), "")
