"""Gives each backend its own positions, in a group where torch counts gloo's and nccl2's collectives together.

The shared number cannot be compared between ranks: a background thread's gloo call falls between different NCCL calls
on each rank. So a backend's positions come from counting its entries.

Its buffer holds only the latest entries, so the count is carried from one reading to the next. If one buffer has
wrapped in between, its count is derived from the other's, because the two add up to the shared number. If both have
wrapped, positions are 0 from then on, and are not compared.
"""

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from stallwatch.recorder.columns import Raw
from stallwatch.recorder.names import group_names

LOST = -1
_NUMBER = "collective_seq_id"


class Numbering(NamedTuple):
    """What one reading of a rank's dumps hands to the next."""

    next_records: dict[str, int]  # for each backend, the id of the first entry that was not yet there
    counts: dict[tuple[str, str], int]  # for each backend and group, its collectives before that entry, or LOST


class _Part(NamedTuple):
    """One backend's collectives in one group."""

    entries: list[Raw]
    before: int  # how many came before them, or LOST
    complete_since_ns: int  # the buffer holds everything since then


def number_apart(
    dumps: Mapping[str, Raw], shared: Collection[str], former_ids: Mapping[str, int], known: Numbering
) -> Numbering:
    """Rewrites the positions in the groups named in `shared`. `dumps` has one dump for each backend."""
    buffers: dict[str, Sequence[Raw]] = {backend: dump.get("entries") or () for backend, dump in dumps.items()}
    counts = dict(known.counts)
    for name in shared:
        parts = {x: _part(buffer, x, name, former_ids.get(x, -1), known) for x, buffer in buffers.items()}
        # A third backend takes no part in this group. If it looks as if it did, nothing is derived.
        used = {backend: part for backend, part in parts.items() if part.entries or len(parts) == 2}
        befores = _reconcile(*used.values()) if len(used) == 2 else [part.before for part in used.values()]
        counts.update({(backend, name): part.before for backend, part in parts.items()})
        for (backend, part), before in zip(used.items(), befores, strict=True):
            counts[backend, name] = LOST if before == LOST else before + len(part.entries)
            for position, entry in enumerate(part.entries, before + 1):
                entry[_NUMBER] = 0 if before == LOST else position
    next_records = {backend: int(buffer[-1].get("record_id", -1)) + 1 for backend, buffer in buffers.items() if buffer}
    return Numbering(known.next_records | next_records, counts)


def _part(buffer: Sequence[Raw], backend: str, name: str, former_id: int, known: Numbering) -> _Part:
    entries = [x for x in buffer if not x.get("is_p2p") and x["pg_id"] > former_id and group_names(x)[0] == name]
    next_record, count = known.next_records.get(backend, 0), known.counts.get((backend, name), 0)
    oldest, newest = (buffer[0]["record_id"], buffer[-1]["record_id"]) if buffer else (0, -1)
    is_continuous = oldest <= next_record <= newest + 1 and count != LOST
    before = count - sum(entry["record_id"] < next_record for entry in entries) if is_continuous else LOST
    return _Part(entries, max(before, LOST), buffer[0]["time_created_ns"] if oldest else 0)


def _reconcile(first: _Part, second: _Part) -> list[int]:
    """For each backend, how many collectives came before its buffer. Each count is checked against the other."""
    befores = []
    for part, other in ((first, second), (second, first)):
        derived = _derive(part, other)
        if derived is not None and (derived < 0 or part.before not in (LOST, derived)):
            return [LOST, LOST]  # as after the job has reset the recorder
        befores.append(part.before if derived is None else derived)
    return befores


def _derive(part: _Part, other: _Part) -> int | None:
    """How many collectives came before this backend's buffer, from the shared number and the other backend's count.

    It uses the oldest entry around which the other backend's entries are known. The newest is not safe, because the two
    dumps are not taken at the same instant.
    """
    if other.before == LOST:
        return None
    numbers = [entry[_NUMBER] for entry in other.entries]
    for index, entry in enumerate(part.entries):
        is_enclosed = bool(numbers) and entry[_NUMBER] < numbers[-1]
        if entry["time_created_ns"] >= other.complete_since_ns and (is_enclosed or part.before == LOST):
            return int(entry[_NUMBER]) - other.before - bisect_left(numbers, entry[_NUMBER]) - index - 1
    return None
