"""Tells whether this process has called a collective, from counters that torch already keeps."""

import json
from contextlib import suppress
from typing import Any

from stallwatch.checks import sharding


def issued(wrappers: list[Any]) -> dict[str, int]:
    """Reads the counters of all process groups. Two readings differ if a collective was called between them."""
    import torch
    import torch.distributed as dist

    if not dist.is_available() or not dist.is_initialized():
        return {}
    counters = {}
    for group in list(dist.distributed_c10d._world.pg_map):
        if group.size() < 2:  # nobody to wait for
            continue
        for device in group._device_types:
            with suppress(RuntimeError, AttributeError):  # not every backend has a counter
                counters[f"{group.group_name}/{device}"] = group._get_backend(device)._get_sequence_number_for_group()
    if not counters:
        return {}
    # Running a sharded module always counts: it may need no all-gather this time, but need one the next time.
    counters["sharded"] = sharding.forward_passes(wrappers)
    # NCCL's sequence number leaves out send and recv. The Flight Recorder counts them, and needs no CUDA call.
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None)
    if dump is not None:
        for group_id, status in json.loads(dump(False, False)).get("pg_status", {}).items():
            counters[group_id] = int(status["last_enqueued_collective"])
    return counters
