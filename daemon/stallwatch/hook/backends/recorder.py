"""What all Flight Recorders have in common: turning them on, and reading one at the least cost to the job."""

import ctypes
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from stallwatch.recorder.decode import decode

BUFFER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
BUFFER_ENTRIES = 2000
MAX_TRIM_S = 0.01
_JSON = json.JSONDecoder()
_STATUS_KEY = b'"pg_status":'

Dump = Callable[..., bytes]


def turn_buffer_on(bindings: Any) -> None:
    """Torch up to 2.10 leaves it off. The older variable prints a warning where the newer one exists."""
    if not any(name in os.environ for name in BUFFER_VARIABLES):
        os.environ[BUFFER_VARIABLES[0 if hasattr(bindings, "_dump_fr_trace") else 1]] = str(BUFFER_ENTRIES)


def buffer_is_off() -> bool:
    return next((os.environ[name].strip() for name in BUFFER_VARIABLES if name in os.environ), "") == "0"


def has_recorder_for_each_backend(bindings: Any) -> bool:
    """Whether this torch records through group hooks, as it does after 2.14. Its status then counts from 0."""
    try:
        bindings._dump_fr_trace(False, False, False, backend="gloo")
    except (AttributeError, TypeError):
        return False
    return True


class Recorder:
    """One Flight Recorder, given torch's functions that dump it as a pickle and as JSON."""

    def __init__(self, torch: Any, as_pickle: Dump, as_json: Dump | None, counts_from_zero: bool = False) -> None:
        self._torch, self._as_pickle, self._as_json = torch, as_pickle, as_json
        self._offset = int(counts_from_zero)
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)

    def status(self) -> Iterator[tuple[int, int, int]]:
        """Each group's id, and its last enqueued and completed numbers. This takes no lock and calls no CUDA."""
        for id_, values in self._status().items():
            enqueued, completed = (int(values[f"last_{name}_collective"]) for name in ("enqueued", "completed"))
            yield int(id_), enqueued + self._offset, completed + self._offset

    def entries(self, frames: bool) -> bytes:
        with self._without_compiler_import():
            try:
                data = self._as_pickle(True, frames, False)
            except RuntimeError:
                if not frames:
                    raise
                data = self._as_pickle(True, False, False)  # torch cannot name a frame whose path is not UTF-8
        self._give_back_memory()
        return data

    def _status(self) -> dict[str, Any]:
        if self._as_json is None:
            return dict(decode(self._as_pickle(False, False, False)).get("pg_status") or {})
        # The member lists come first, and grow with the world.
        _, found, rest = self._as_json(False, False).rpartition(_STATUS_KEY)
        return dict(_JSON.raw_decode(rest.decode().lstrip())[0] or {}) if found else {}

    def _give_back_memory(self) -> None:
        """A dump leaves some 10 MB of free heap. Trimming locks each arena in turn, so it stops once it is slow."""
        if self._trim:
            started = time.thread_time()
            self._trim(0)
            if time.thread_time() - started > MAX_TRIM_S:
                self._trim = None

    @contextmanager
    def _without_compiler_import(self) -> Iterator[None]:
        """Naming frames asks for `torch._inductor`, which would import 800 modules into the job and take seconds."""
        namespace, reader = vars(self._torch), threading.get_ident()
        lazy = namespace.get("__getattr__")
        if lazy is None or "_inductor" in namespace:
            yield
            return

        def __getattr__(name: str) -> Any:
            if name == "_inductor" and threading.get_ident() == reader:
                raise AttributeError(name)
            return lazy(name)

        namespace["__getattr__"] = __getattr__
        try:
            yield
        finally:
            namespace["__getattr__"] = lazy
