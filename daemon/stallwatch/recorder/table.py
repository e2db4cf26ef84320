"""Turns a decoded dump into a table of plain values, which means the same for every backend."""

import json
import marshal
import struct
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import compress, repeat
from operator import itemgetter
from typing import Any

from stallwatch.model.collectives import RECV, SEND
from stallwatch.model.ranks import MAX_WORLD_SIZE, Members
from stallwatch.recorder.columns import Entries, Raw
from stallwatch.recorder.decode import BadDump
from stallwatch.recorder.dialects import dialect_of
from stallwatch.recorder.dialects.rows import CREATED_NS, DONE, OPEN, GroupRows, Rows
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
    ORIGINAL_BACKEND,
)
_place_of = itemgetter("filename", "line", "name")

Table = dict[str, Any]
"""A dump as values that `marshal` can send from the worker process. Its keys:

    groups   (name, description, backend, id, timeout_s, mixed) for each backend of each process group
    calls    (operation, inputs, outputs, dtype, peer's rank within the group) for each distinct call
    stacks   a tuple of (file, line, function) for each distinct stack
    configs  group name -> (description, ranges of members)
    status   group id -> (last enqueued, last completed)
    times    the earliest and the latest created_ns, or None if no entry has one
    rows     the entries, as columns of 64-bit integers: group, position, call, state, created_ns, stack, duration_ns.
             Group, call and stack are indexes into the lists above.
"""


def tabulate(dump: Raw, entries: Entries | None = None) -> Table:
    """The table for one dump, whose entries may be given apart. Raises BadDump if its structure is not as expected."""
    try:
        return _tabulate(dump, entries or Entries(dump.get("entries") or []))
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError, struct.error) as error:
        raise BadDump(f"it is not a Flight Recorder dump ({type(error).__name__}: {str(error)[:80]})") from None


def _tabulate(dump: Raw, entries: Entries) -> Table:
    if len(entries) > MAX_ENTRIES:
        raise BadDump(f"it has more than {MAX_ENTRIES:,} entries")
    groups: dict[tuple[Any, ...], GroupRows] = {}
    calls: dict[tuple[Any, ...], int] = {}

    # A job repeats a few kinds of entry, and marshalling is the quickest way to make lists into a key.
    keys = list(map(marshal.dumps, zip(*map(entries.of_examples, _KIND_FIELDS), strict=True), repeat(2)))
    kinds = dict(zip(keys, entries.examples, strict=True))
    group_of = {key: _group_of(entry, groups).index for key, entry in kinds.items()}
    call_of = {key: calls.setdefault(_call(entry), len(calls)) for key, entry in kinds.items()}
    stacks = _Stacks()
    status = {
        int(group_id): (int(values["last_enqueued_collective"]), int(values["last_completed_collective"]))
        for group_id, values in (dump.get("pg_status") or {}).items()
    }
    positions = entries.column("collective_seq_id")
    if any(entries.of_examples("seq_id")):
        positions = [new or old for new, old in zip(positions, entries.column("seq_id"), strict=True)]
    rows = Rows(
        entries,
        calls=list(calls),
        status=status,
        version=tuple(int(part) for part in text_of(dump["version"]).split(".")[:2]),
        only_active=not any(entries.of_examples("retired")),
        call=entries.spread(map(call_of.__getitem__, keys)),
        position=_integers(positions),
        state=entries.spread(DONE if retired else OPEN for retired in entries.of_examples("retired")),
        stack=entries.spread(stacks.indexes(list(entries.of_examples("frames")))),
    )
    group_numbers = entries.spread(map(group_of.__getitem__, keys))
    _interpret(list(groups.values()), group_numbers, rows)
    created_ns = _integers(entries.column("time_created_ns"))
    duration_ns = [0] * len(entries)
    if any(entries.of_examples("duration_ms")):
        duration_ns = [int((ms or 0) * 1e6) for ms in entries.column("duration_ms")]
    columns = [group_numbers, rows.position, rows.call, rows.state, created_ns, rows.stack, duration_ns]
    if rows.dropped:
        is_kept = [row not in rows.dropped for row in range(len(entries))]
        columns = [list(compress(column, is_kept)) for column in columns]
    return {
        "groups": [(x.name, x.description, x.backend, x.id, x.timeout_s, x.mixed) for x in groups.values()],
        "calls": rows.calls,
        "stacks": stacks.distinct,
        "configs": _configs(dump.get("pg_config") or {}),
        "status": status,
        "times": (min(times) or min(filter(None, times)), max(times)) if any(times := columns[CREATED_NS]) else None,
        "rows": [struct.pack(f"{len(column)}q", *column) for column in columns],
    }


def _interpret(groups: list[GroupRows], group_numbers: list[int], rows: Rows) -> None:
    """Sorts the rows into their groups, and has each group's dialect correct them."""
    is_transfer = [call[0] in (SEND, RECV) for call in rows.calls]
    by_group = sorted(range(len(group_numbers)), key=group_numbers.__getitem__)
    start = 0
    for group in groups:
        stop = bisect_right(by_group, group.index, start, key=group_numbers.__getitem__)
        group.rows, start = by_group[start:stop], stop
        group.transfers = {row for row in group.rows if is_transfer[rows.call[row]]} if any(is_transfer) else set()
        group.timeout_s = float(rows.entries.value(group.rows[-1], "timeout_ms") or 0) / 1000
        dialect_of(group.backend)(group, rows)


def _integers(values: list[Any]) -> list[int]:
    return values.copy() if set(map(type, values)) == {int} else [int(value or 0) for value in values]


class _Stacks:
    """Numbers the distinct stacks of a dump, so that each is kept only once."""

    def __init__(self) -> None:
        self.distinct: list[tuple[Any, ...]] = [()]
        self._by_value: dict[tuple[Any, ...], int] = {(): 0}
        self._frame = cache(lambda frame: (text_of(frame[0]), _count(frame[1]), text_of(frame[2])))

    def indexes(self, stacks: list[list[Raw] | None]) -> Iterator[int]:
        # PyTorch's pickles share one dictionary for each distinct frame.
        identities = [(*map(id, frames),) if frames else () for frames in stacks]
        index_of = {
            key: self._index(frames or []) for key, frames in dict(zip(identities, stacks, strict=True)).items()
        }
        return map(index_of.__getitem__, identities)

    def _index(self, frames: list[Raw]) -> int:
        value = tuple(map(_place_of, frames[:MAX_FRAMES]))
        if (index := self._by_value.setdefault(value, len(self.distinct))) == len(self.distinct):
            self.distinct.append(tuple(map(self._frame, value)))
        return index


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
