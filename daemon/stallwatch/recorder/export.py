"""Merges a rank's raw dumps into one pickle that PyTorch's torchfrtrace can read."""

import io
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, repeat
from typing import Any

from stallwatch.model.backends import GLOO, LEGACY_NCCL
from stallwatch.model.collectives import COALESCED
from stallwatch.recorder.columns import Raw
from stallwatch.recorder.names import ORIGINAL_BACKEND, backend_of, group_names, operation_of

GroupConfig = tuple[str, str, str, Sequence[tuple[int, int, int]]]
"""Name, backend, description and runs of members."""

HOST_SUFFIX = ":gloo"
_NAMING_FIELDS = ("profiling_name", "pg_id", "state", "thread_id")
_TIMES = ("time_discovered_started_ns", "time_discovered_completed_ns")


def export(dumps: Sequence[Raw], groups: Sequence[GroupConfig], former_ids: Mapping[str, int]) -> bytes:
    """The merged pickle.

    Gloo gives its groups no names and leaves finished work marked `scheduled`. Either makes torchfrtrace fail, so both
    are corrected here.
    """
    device_names = {name for name, backend, _, _ in groups if backend != GLOO}
    names, configs = {}, {}
    for name, backend, description, runs in groups:
        # The two backends of one group count separately, so they must not be read as one sequence.
        shown = names[name, backend] = name + HOST_SUFFIX if backend == GLOO and name in device_names else name
        ranks = list(chain.from_iterable(range(*run) for run in runs))
        configs[shown] = {"name": shown, "desc": description, "ranks": str(ranks)}
    entries = []
    status: dict[str, Any] = {}
    for dump in dumps:
        # Each backend has its own status ids. Where two collide, the GPU backend's matters more.
        status = {**(dump.get("pg_status") or {}), **status}
        for entry in dump.get("entries") or ():
            backend, _ = _names(entry["profiling_name"])
            name, description = group_names(entry)
            if (name, backend) in names and entry["pg_id"] > former_ids.get(backend, -1):
                entries.append(_readable(entry, backend, (names[name, backend], sys.intern(description))))
    if len(dumps) > 1:
        entries.sort(key=lambda entry: entry["time_created_ns"])
    header = {key: value for key, value in dumps[0].items() if key in ("version", "comm_lib_version", "nccl_version")}
    status = {key: {name: int(value) for name, value in values.items()} for key, values in status.items()}
    return pickle_as_torch_does({**header, "pg_config": configs, "pg_status": status, "entries": entries})


def pickle_as_torch_does(dump: Raw) -> bytes:
    """A pickle that defines only strings and frames for later use, so that `folding.py` can read it quickly.

    Python's pickler defines every list and dictionary too, or in its `fast` mode nothing. So the strings and frames are
    pickled first and thrown off the stack, and the dump is then pickled in that mode.
    """
    file = io.BytesIO()
    pickler = pickle.Pickler(file, protocol=2)
    pickler.dump(_repeated_objects(dump["entries"]))
    file.seek(-len(pickle.STOP), io.SEEK_END)
    file.write(pickle.POP)
    pickler.fast = True
    pickler.dump(dump)
    return file.getvalue()


def _repeated_objects(entries: Sequence[Raw]) -> list[object]:
    """The strings and frames that the entries share. One that is missed only makes the pickle longer."""

    def column(name: str) -> Iterator[Any]:
        return map(dict.get, entries, repeat(name))

    kinds = zip(*(map(id, column(name)) for name in _NAMING_FIELDS), strict=True)
    objects: list[object] = []
    for example in dict(zip(kinds, entries, strict=True)).values():
        objects += [x for x in (*example, *example.values(), *example["process_group"]) if isinstance(x, str)]
    for name in ("input_dtypes", "output_dtypes", "frames"):
        objects += chain.from_iterable(filter(None, column(name)))
    return list(dict(zip(map(id, objects), objects, strict=True)).values())


def _readable(entry: Raw, backend: str, group: tuple[str, str]) -> Raw:
    """A copy of an entry in the form that torchfrtrace expects."""
    entry = {**entry, "process_group": group, "frames": entry.get("frames") or []}
    for key in _TIMES:
        entry[key] = entry.get(key) or None
    if backend == GLOO and entry.get("retired"):
        entry["state"] = "completed"
    if renamed := _names(entry["profiling_name"])[1]:
        entry.update({"profiling_name": renamed, ORIGINAL_BACKEND: backend})
    return entry


@lru_cache(maxsize=128)
def _names(profiling_name: str) -> tuple[str, str]:
    """An entry's backend, and its name for torchfrtrace if that needs another.

    torchfrtrace knows neither the prefix of nccl2 nor all of its names, and skips coalesced operations.
    """
    backend, (operation, _) = backend_of(profiling_name), operation_of(profiling_name)
    is_renamed = backend != LEGACY_NCCL or (COALESCED in profiling_name and operation != COALESCED)
    if not (backend.startswith(LEGACY_NCCL) and is_renamed):
        return backend, ""
    return backend, f"{LEGACY_NCCL}:{operation}{''.join(profiling_name.partition(' ')[1:])}"
