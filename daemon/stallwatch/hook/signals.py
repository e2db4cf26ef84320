"""Notices that the process was told to end, without touching its signal handlers.

Python writes each handled signal's number to its wakeup descriptor, even while the main thread is blocked. A signal
with no handler ends the process, and the agent reads that from the exit status.
"""

import asyncio
import contextlib
import functools
import signal
import time
from types import FrameType
from typing import Any

from stallwatch.hook.descriptors import own_socket_pair
from stallwatch.hook.taps import tap
from stallwatch.model.vocabulary import ENDING_SIGNALS

REMEMBER_S = 180.0  # time to save a checkpoint and leave; a job that goes on for longer was not ending
_NONE = -1


class SignalWatch:
    """Holds the wakeup descriptor whenever the job does not. To the job it looks as if nobody holds it."""

    def __init__(self) -> None:
        self._told_at: float | None = None
        self._reader, self._writer = own_socket_pair()
        self._number = self._writer.fileno()
        self._is_attached = True
        self._set_wakeup_fd = original = signal.set_wakeup_fd

        @functools.wraps(original)
        def set_wakeup_fd(descriptor: int, /, **keywords: Any) -> int:
            if descriptor == _NONE and self._is_attached:
                descriptor, keywords = self._usable_number(), {"warn_on_full_buffer": False}
            previous = original(descriptor, **keywords)
            return _NONE if previous == self._number else previous

        signal.set_wakeup_fd = set_wakeup_fd
        # An event loop with signal handlers takes the descriptor, and passes what it reads to this method.
        tap(asyncio.SelectorEventLoop, "_process_self_data", self._on_loop_wakeup)
        self._replace(_NONE, self._number)

    def told_to_end(self) -> bool:
        with contextlib.suppress(OSError):
            if self._reader.is_lost or self._writer.is_lost:
                self._reopen()
            self._note(self._reader.recv(4096))
        return self._told_at is not None and time.monotonic() - self._told_at < REMEMBER_S

    def detach(self) -> None:
        """In a forked child, whose signals are not the rank's."""
        self._is_attached = False
        self._replace(self._number, _NONE)

    def _on_loop_wakeup(self, caller: FrameType, arguments: tuple[Any, ...], _: None) -> None:
        self._note(arguments[1])

    def _note(self, numbers: bytes) -> None:
        if not ENDING_SIGNALS.isdisjoint(numbers):
            self._told_at = time.monotonic()

    def _usable_number(self) -> int:
        return self._number if self._writer.fileno() == self._number and not self._writer.is_lost else _NONE

    def _reopen(self) -> None:
        """Python goes on writing to the old number, and only the main thread could change that. So we take it back."""
        self._reader.close()
        self._writer.close()
        self._reader, self._writer = own_socket_pair(self._number)

    def _replace(self, expected: int, descriptor: int) -> None:
        with contextlib.suppress(ValueError, OSError):  # only the main thread may
            previous = self._set_wakeup_fd(descriptor, warn_on_full_buffer=False)
            if previous != expected:
                self._set_wakeup_fd(previous)
