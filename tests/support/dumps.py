"""Builds dumps as PyTorch writes them."""

import pickle
from pathlib import Path

from stallwatch.recorder.folder import DumpLoader

REAL_SETS = {
    "nvrx_gpu_error_1st": ("stuck", [12, 14]),
    "nvrx_gpu_error_2nd": ("stuck", [9, 14]),
    "nvrx_lock_gil_1st": ("stalled", [9, 14]),
    "nvrx_lock_gil_2nd": ("stalled", [10, 15]),
}


def entry(seq, name="nccl:all_reduce", *, done=True, group="0", size=(4,), out=None, dtype="Float", line=0, **more):
    is_p2p = "send" in name or "recv" in name
    return {
        "record_id": seq,
        "pg_id": int(group),
        "process_group": (group, "default_pg" if group == "0" else "undefined"),
        "collective_seq_id": 0 if is_p2p else seq,
        "p2p_seq_id": seq if is_p2p else 0,
        "op_id": seq,
        "is_p2p": is_p2p,
        "profiling_name": name,
        "time_created_ns": 1_000_000 * seq,
        "input_sizes": [list(size)],
        "output_sizes": [list(out or size)],
        "input_dtypes": [dtype],
        "output_dtypes": [dtype],
        "state": "completed" if done and not name.startswith("gloo") else "scheduled",
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": None,
        "retired": done,
        "timeout_ms": 600_000,
        "frames": [{"name": "step", "filename": "/srv/train.py", "line": line}] if line else [],
        **more,
    }


def dump(entries, groups, version="2.10", status=None):
    configs = {
        name: {"name": name, "desc": "default_pg" if name == "0" else "undefined", "ranks": str(list(ranks))}
        for name, ranks in groups.items()
    }
    return {"version": version, "pg_config": configs, "pg_status": status or {}, "entries": entries}


def write(folder, dumps, name="trace_{}"):
    for rank, each in dumps.items() if isinstance(dumps, dict) else enumerate(dumps):
        Path(folder, name.format(rank)).write_bytes(pickle.dumps(each))
    return folder


def load_folder(folder):
    """Reads each file of one folder as a dump."""
    with DumpLoader() as loader:
        for path in sorted(filter(Path.is_file, folder.iterdir())):
            with path.open("rb") as file:
                loader.add(path.name, file, path.stat().st_size, path.stat().st_mtime)
        return loader.finish()
