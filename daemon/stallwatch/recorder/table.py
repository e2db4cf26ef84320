"""Turns a decoded dump into a table of plain values, which means the same for every backend."""

import json
import marshal
from array import array
from collections.abc import Iterator
from functools import lru_cache
from itertools import repeat
from typing import Any

from stallwatch.model.ranks import MAX_WORLD_SIZE, Members
from stallwatch.recorder.decode import BadDump
from stallwatch.recorder.dialects import dialect_of
from stallwatch.recorder.dialects.rows import ENTRY, OPEN, DumpFacts, GroupRows, Raw
from stallwatch.recorder.names import ORIGINAL_BACKEND, backend_of, dtype_of, group_names, operation_of, text_of

MAX_FRAMES = 128
MAX_ENTRIES = 1_000_000
_KIND_FIELDS = (
    "profiling_name",
    "pg_id",
    "process_group",
    "input_sizes",
    "output_sizes",
    "input_dtypes",
    "output_dtypes",
)

Table = dict[str, Any]
"""A dump as values that `marshal` can send from the worker process. Its keys:

    groups   (name, description, backend, id, timeout_s, mixed) for each backend of each process group
    calls    (operation, inputs, outputs, dtype, peer's rank within the group) for each distinct call
    stacks   a tuple of (file, line, function) for each distinct stack
    configs  group name -> (description, ranges of members)
    status   group id -> (last enqueued, last completed)
    rows     the entries, as columns of 64-bit integers: group, position, call, state, created_ns, stack, duration_ns.
             Group, call and stack are indexes into the lists above.
"""


def tabulate(dump: Raw) -> Table:
    """The table for one dump. Raises BadDump if the dump does not have the expected structure."""
    try:
        return _tabulate(dump)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise BadDump(f"it is not a Flight Recorder dump ({type(error).__name__}: {str(error)[:80]})") from None


def _tabulate(dump: Raw) -> Table:
    entries = dump.get("entries") or []
    if len(entries) > MAX_ENTRIES:
        raise BadDump(f"it has more than {MAX_ENTRIES:,} entries")
    groups: dict[tuple[Any, ...], GroupRows] = {}
    calls: dict[tuple[Any, ...], int] = {}

    def column(name: str) -> Iterator[Any]:
        return map(dict.get, entries, repeat(name))

    # A job repeats a few kinds of entry, and marshalling is the quickest way to make lists into a key.
    keys = list(map(marshal.dumps, zip(*map(column, _KIND_FIELDS), strict=True), repeat(2)))
    examples = dict(zip(keys, entries, strict=True))
    group_of = {key: _group_of(entry, groups) for key, entry in examples.items()}
    call_of = {key: calls.setdefault(_call(entry), len(calls)) for key, entry in examples.items()}
    stacks = _Stacks()
    rows = []
    for key, entry, stack in zip(keys, entries, stacks.indexes(list(column("frames"))), strict=True):
        group = group_of[key]
        position = int(entry.get("collective_seq_id") or entry.get("seq_id") or 0)
        created_ns, duration_ns = int(entry.get("time_created_ns") or 0), int((entry.get("duration_ms") or 0) * 1e6)
        row = [group.index, position, call_of[key], OPEN, created_ns, stack, duration_ns, entry]
        group.rows.append(row)
        rows.append(row)

    call_list = list(calls)
    status = {
        int(group_id): (int(values["last_enqueued_collective"]), int(values["last_completed_collective"]))
        for group_id, values in (dump.get("pg_status") or {}).items()
    }
    version = tuple(int(part) for part in text_of(dump["version"]).split(".")[:2])
    facts = DumpFacts(call_list, status, version, entries[-1] if entries else {}, not any(column("retired")))
    for group in groups.values():
        group.timeout_s = float(group.rows[-1][ENTRY].get("timeout_ms") or 0) / 1000
        dialect_of(group.backend)(group, facts)
    columns = list(zip(*[row for row in rows if row[ENTRY] is not None], strict=True))[:ENTRY] or [()] * ENTRY
    return {
        "groups": [(x.name, x.description, x.backend, x.id, x.timeout_s, x.mixed) for x in groups.values()],
        "calls": call_list,
        "stacks": stacks.distinct,
        "configs": _configs(dump.get("pg_config") or {}),
        "status": status,
        "rows": [array("q", column).tobytes() for column in columns],
    }


class _Stacks:
    """Numbers the distinct stacks of a dump, so that each is kept only once."""

    def __init__(self) -> None:
        self.distinct: list[tuple[Any, ...]] = [()]
        self._by_value: dict[tuple[Any, ...], int] = {(): 0}

    def indexes(self, stacks: list[list[Raw] | None]) -> Iterator[int]:
        # PyTorch's pickles share one dictionary for each distinct frame.
        identities = [(*map(id, frames),) if frames else () for frames in stacks]
        index_of = {
            key: self._index(frames or []) for key, frames in dict(zip(identities, stacks, strict=True)).items()
        }
        return map(index_of.__getitem__, identities)

    def _index(self, frames: list[Raw]) -> int:
        value = tuple([(frame["filename"], frame["line"], frame["name"]) for frame in frames[:MAX_FRAMES]])
        if value not in self._by_value:
            self._by_value[value] = len(self.distinct)
            self.distinct.append(tuple((text_of(file), _count(line), text_of(name)) for file, line, name in value))
        return self._by_value[value]


def _group_of(entry: Raw, groups: dict[tuple[Any, ...], GroupRows]) -> GroupRows:
    name, description = group_names(entry)
    backend = text_of(entry.get(ORIGINAL_BACKEND, "")) or backend_of(text_of(entry["profiling_name"]))
    group_id = int(entry.get("pg_id", 0))
    return groups.setdefault((name, backend, group_id), GroupRows(len(groups), name, description, backend, group_id))


def _call(entry: Raw) -> tuple[Any, ...]:
    operation, peer = operation_of(text_of(entry["profiling_name"]))
    sides = (entry.get("input_sizes") or (), entry.get("output_sizes") or ())
    shapes = [tuple(tuple(map(_count, shape[:64])) for shape in side) for side in sides]
    dtypes = entry.get("input_dtypes") or entry.get("output_dtypes") or [""]
    return operation, *shapes, dtype_of(text_of(dtypes[0])), peer


def _configs(configs: Raw) -> dict[str, tuple[str, tuple[tuple[int, int, int], ...]]]:
    found = {}
    for name, config in configs.items():
        ranks = config.get("ranks", []) if isinstance(config, dict) else config
        if name != "":
            description = text_of(config.get("desc", "")) if isinstance(config, dict) else ""
            found[text_of(name)] = description, _runs(ranks if isinstance(ranks, str) else json.dumps(ranks))
    return found


@lru_cache(maxsize=64)  # every rank's dump lists the whole world again
def _runs(text: str) -> tuple[tuple[int, int, int], ...]:
    ranks = [int(rank) for rank in json.loads(text)]
    if ranks and not 0 <= min(ranks) <= max(ranks) < MAX_WORLD_SIZE:
        raise BadDump(f"a group has a rank outside 0 to {MAX_WORLD_SIZE - 1:,}")
    return tuple((run.start, run.stop, run.step) for run in Members.of(ranks).runs)


def _count(value: Any) -> int:
    return max(0, min(int(value), (1 << 62)))
