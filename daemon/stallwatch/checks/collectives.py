"""Tells whether this process has issued a collective, from counters that torch keeps anyway."""

import json
from contextlib import suppress
from typing import Any

from stallwatch.checks import sharding


def issued(wrappers: list[Any]) -> dict[str, int]:
    """Counters by group. Two readings differ if anything was issued between them."""
    import torch
    import torch.distributed as dist

    if not dist.is_available() or not dist.is_initialized():
        return {}
    counters = {}
    for group in list(dist.distributed_c10d._world.pg_map):
        if group.size() < 2:  # nobody to wait for
            continue
        for device in group._device_types:
            with suppress(RuntimeError, AttributeError):  # not every backend counts
                counters[f"{group.group_name}/{device}"] = group._get_backend(device)._get_sequence_number_for_group()
    if not counters:
        return {}
    # A sharded module counts even if it issued nothing: it may happen to be gathered now, and not the next time.
    counters["sharded"] = sharding.forward_passes(wrappers)
    # NCCL's sequence number leaves out send and recv. The recorder's status has them, and reading it calls no CUDA.
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None)
    if dump is not None:
        for lane, status in json.loads(dump(False, False)).get("pg_status", {}).items():
            counters[lane] = int(status["last_enqueued_collective"])
    return counters
