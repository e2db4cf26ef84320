"""Merges a rank's raw dumps into one pickle that PyTorch's torchfrtrace can read."""

import pickle
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from stallwatch.model.backends import GLOO, LEGACY_NCCL
from stallwatch.model.collectives import COALESCED
from stallwatch.recorder.columns import Raw
from stallwatch.recorder.names import ORIGINAL_BACKEND, backend_of, group_names, operation_of

GroupConfig = tuple[str, str, str, Sequence[tuple[int, int, int]]]
"""Name, backend, description and runs of members."""

HOST_SUFFIX = ":gloo"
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
            backend = backend_of(entry["profiling_name"])
            name, description = group_names(entry)
            if (name, backend) in names and entry["pg_id"] > former_ids.get(backend, -1):
                entries.append(_readable(entry, backend, (names[name, backend], description)))
    if len(dumps) > 1:
        entries.sort(key=lambda entry: entry["time_created_ns"])
    header = {key: value for key, value in dumps[0].items() if key in ("version", "comm_lib_version", "nccl_version")}
    status = {key: {name: int(value) for name, value in values.items()} for key, values in status.items()}
    return pickle.dumps({**header, "pg_config": configs, "pg_status": status, "entries": entries}, protocol=2)


def _readable(entry: Raw, backend: str, group: tuple[str, str]) -> Raw:
    """A copy of an entry in the form that torchfrtrace expects."""
    entry = {**entry, "process_group": group, "frames": entry.get("frames") or []}
    for key in _TIMES:
        entry[key] = entry.get(key) or None
    if backend == GLOO and entry.get("retired"):
        entry["state"] = "completed"
    operation, _ = operation_of(entry["profiling_name"])
    is_renamed = backend != LEGACY_NCCL or (COALESCED in entry["profiling_name"] and operation != COALESCED)
    if backend.startswith(LEGACY_NCCL) and is_renamed:
        # torchfrtrace knows neither the prefix of nccl2 nor all of its names, and skips coalesced operations.
        detail = "".join(entry["profiling_name"].partition(" ")[1:])
        entry.update({"profiling_name": f"{LEGACY_NCCL}:{operation}{detail}", ORIGINAL_BACKEND: backend})
    return entry
