"""Translates each backend's names for operations and dtypes into the names that stallwatch uses."""

import re
from typing import Any

from stallwatch.model.backends import GLOO, LEGACY_NCCL
from stallwatch.model.collectives import COALESCED, UNKNOWN

MAX_TEXT = 1000
ORIGINAL_BACKEND = "stallwatch_backend"  # a key of entries that were renamed for torchfrtrace
_OPERATIONS = {
    "allreduce": "all_reduce",
    "allreducecoalesced": "all_reduce",
    "allreducebarrier": "barrier",
    "allgather": "all_gather",
    "allgatherbase": "all_gather",
    "allgathersingle": "all_gather",
    "allgatherintotensor": "all_gather",
    "reducescatter": "reduce_scatter",
    "reducescatterbase": "reduce_scatter",
    "reducescattersingle": "reduce_scatter",
    "reducescattertensor": "reduce_scatter",
    "alltoall": "all_to_all",
    "alltoallv": "all_to_all",
    "alltoallbase": "all_to_all",
    "alltoallsingle": "all_to_all",
    "alltoallvsingle": "all_to_all",
    # The parts of an uneven all_gather or reduce_scatter.
    "broadcastoop": COALESCED,
    "reduceoop": COALESCED,
}
# DTensor and the functional collectives always use these. Other coalesced entries have no sizes to compare.
_COALESCED_WITH_SIZES = {
    "allreduce_coalesced": "all_reduce",
    "all_gather_into_tensor_coalesced": "all_gather",
    "all_gather_single_coalesced": "all_gather",
    "reduce_scatter_tensor_coalesced": "reduce_scatter",
    "reduce_scatter_single_coalesced": "reduce_scatter",
}
_DTYPES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "char": "int8",
    "byte": "uint8",
}
_PEER = re.compile(r"\d+\s*(?:->|<-)\s*(\d+)")


def backend_of(profiling_name: str) -> str:
    """The backend in an entry's name, such as 'gloo' in 'gloo:all_reduce'."""
    prefix, colon, _ = profiling_name.partition(":")
    return prefix.lower() if colon else LEGACY_NCCL


def operation_of(profiling_name: str) -> tuple[str, int]:
    """The operation and, for send and recv, the peer's rank within the group."""
    name, _, detail = profiling_name.rpartition(":")[2].lower().partition(" ")
    if COALESCED in name and backend_of(profiling_name) != GLOO:
        return _COALESCED_WITH_SIZES.get(name, COALESCED), UNKNOWN
    peer = _PEER.match(detail)
    return _OPERATIONS.get(name.replace("_", ""), name), int(peer[1]) if peer else UNKNOWN


def dtype_of(name: str) -> str:
    name = name.lower().removeprefix("torch.")
    return _DTYPES.get(name, name)


def group_names(entry: dict[str, Any]) -> tuple[str, str]:
    """The name and the description of an entry's group."""
    group = entry.get("process_group", entry.get("pg_id", 0))
    if isinstance(group, (list, tuple)):
        return text_of(group[0]), text_of(group[1])
    return text_of(group), ""


def text_of(value: object) -> str:
    """A value from a dump as valid text of limited length. Raises TypeError for a list or a dictionary."""
    if not isinstance(value, (str, int, float)):
        raise TypeError(f"expected text, found {type(value).__name__}")
    return str(value)[:MAX_TEXT].encode(errors="replace").decode()
