"""Decodes a pickle of PyTorch's without unpickling every entry, as most entries repeat an earlier one.

PyTorch writes each string and frame once, and from then on a reference to it. So two entries of the same call from the
same line are the same bytes, but for a few counters and times. The pickle is cut into pieces where entries seem to end.
Pieces of one length have those numbers at the same places, so they are blanked in all of them at once. The pickle is
then folded: it keeps one example of each distinct piece, with a marker in the place of each number.

Every byte is still compared, and the unpickler still decides what the bytes mean. The result is used only if each
marker turns up as the value of the right field. Otherwise the dump is decoded whole, which gives the same entries more
slowly, or the reason why it is damaged.
"""

import pickle
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress, count, islice, pairwise
from operator import itemgetter, not_
from typing import Any, NamedTuple

from stallwatch.recorder import opcodes
from stallwatch.recorder.columns import Entries, Raw, T
from stallwatch.recorder.decode import MAX_DUMP_BYTES, BadDump, decode
from stallwatch.recorder.opcodes import BETWEEN_ENTRIES, Number
from stallwatch.recorder.table import MAX_ENTRIES

MIN_REPEATS = 8  # an example costs about as much as unpickling this many entries
_CREATED = "time_created_ns"
_NUMBERS = (
    _CREATED,
    "record_id",
    "collective_seq_id",
    "seq_id",
    "p2p_seq_id",
    "op_id",
    "duration_ms",
    "time_discovered_started_ns",
    "time_discovered_completed_ns",
)
_MARKER = b"\xfestallwatch\xfe"
_MARKERS = {name: _MARKER + bytes([index]) for index, name in enumerate(_NUMBERS)}


class _Block(NamedTuple):
    """Pieces of one length, which seem to have their numbers at the same places."""

    pieces: list[int]  # their indexes, in order
    data: bytes  # their bytes, joined
    length: int
    numbers: list[Number]


class _Example(NamedTuple):
    """A piece with markers in the place of its numbers."""

    data: bytes
    markers: dict[str, bytes]


class _FoldedEntries(Entries):
    """Entries that share examples. Their numbers are read from the pickle's bytes when they are asked for."""

    def __init__(self, examples: list[Raw], example_of: list[int], blocks: list[_Block], row_of: list[int]) -> None:
        """`row_of` has the entry of each piece, or -1 if the piece was unpickled as it is."""
        super().__init__(examples)
        self._example_of, self._blocks, self._row_of = example_of, blocks, row_of
        self._pick = itemgetter(*example_of)  # gives a tuple, as there are several entries

    def __len__(self) -> int:
        return len(self._example_of)

    def value(self, row: int, name: str, default: Any = None) -> Any:
        value = self.examples[self._example_of[row]].get(name, default)
        return self.column(name, default)[row] if name in _MARKERS and value == _MARKERS[name] else value

    def spread(self, values: Iterable[T]) -> list[T]:
        return list(self._pick(list(values)))

    def _read_column(self, name: str, default: Any) -> list[Any]:
        column, row_of = [*super()._read_column(name, default), None], self._row_of  # the last place is for row -1
        for block in self._blocks:
            for number in (each for each in block.numbers if each.name == name):
                for piece, value in zip(block.pieces, _values(block, number), strict=True):
                    column[row_of[piece]] = value
        return column[:-1]


def decode_folded(data: bytes) -> tuple[Raw, Entries] | None:
    """The dump and its entries, or None if it has to be decoded whole. Run it only in the worker process.

    The dump's own list of entries holds only the newest, with its `record_id`.
    """
    if not data.startswith(opcodes.PROTOCOL_2) or len(data) > MAX_DUMP_BYTES or _MARKER in data:
        return None
    try:
        return _fold(data)
    except (BadDump, MemoryError):
        return None


def _fold(data: bytes) -> tuple[Raw, Entries] | None:
    pieces = data.split(BETWEEN_ENTRIES, MAX_ENTRIES)
    spare = len(pieces) // MIN_REPEATS  # how many more examples would still save time
    by_length = _grouped(range(1, len(pieces) - 1), map(len, pieces[1:-1]))
    if not 0 < len(by_length) <= spare:
        return None
    names = {key: name for name in _NUMBERS if (key := opcodes.reference_to(name, data))}
    # A piece's kind is the first piece of its block that is equal to it, or 0 if it must be unpickled as it is.
    kinds, examples, blocks = [0] * len(pieces), {}, []
    for block in (block for indexes in by_length for block in _blocks(pieces, indexes, names)):
        blocks.append(block)
        first_with: dict[tuple[bytes], int] = {}
        firsts = list(map(first_with.setdefault, _blanked(block), block.pieces))
        if (spare := spare - len(first_with)) < 0:
            return None
        examples.update({first: x for first in first_with.values() if (x := _example(pieces[first], block))})
        for piece, first in zip(block.pieces, firsts, strict=True):
            kinds[piece] = first if first in examples else 0
    runs = [(run, list(dict.fromkeys(kinds[run.start : run.stop]))) for run in _runs(kinds)]
    kept = (examples[kind].data if kind else pieces[run.start] for run, distinct in runs for kind in distinct)
    dump = decode(BETWEEN_ENTRIES.join(kept))
    found = dump.get("entries")
    if not isinstance(found, list) or set(map(type, found)) != {dict}:
        return None
    if (placed := _place(found, [(run, distinct) for run, distinct in runs if distinct[0]], kinds, examples)) is None:
        return None
    if len(placed[0]) == len(found):
        return None  # no entries share an example
    entries = _FoldedEntries(found, placed[0], blocks, placed[1])
    return dump | {"entries": [{"record_id": entries.value(-1, "record_id", -1)}]}, entries


def _grouped(indexes: Iterable[int], keys: Iterable[int]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, key in zip(indexes, keys, strict=True):
        groups[key].append(index)
    return list(groups.values())


def _blocks(pieces: list[bytes], indexes: list[int], names: Mapping[bytes, str]) -> Iterator[_Block]:
    """The blocks among pieces of one length. A longer stack and a shorter list of sizes can add up to the same."""

    def block_of(indexes: list[int]) -> _Block:
        last = pieces[indexes[-1]]  # the first is the likeliest to define something
        return _Block(indexes, b"".join([pieces[x] for x in indexes]), len(last), opcodes.numbers_in(last, names))

    blocks = [block := block_of(indexes)]
    opcodes_at = (block.data[number.start :: block.length] for number in block.numbers)
    if not block.numbers or any(each != each[:1] * len(each) for each in opcodes_at):
        key = next((key for key, name in names.items() if name == _CREATED), b"") + pickle.LONG1
        blocks = [block_of(part) for part in _grouped(indexes, (pieces[index].find(key) for index in indexes))]
    return (block for block in blocks if any(number.name == _CREATED for number in block.numbers))


def _blanked(block: _Block) -> Iterator[tuple[bytes]]:
    data, zeros = bytearray(block.data), bytes(len(block.pieces))
    for number in block.numbers:
        for at in range(number.digits, number.stop):
            data[at :: block.length] = zeros
    return struct.iter_unpack(f"{block.length}s", data)


def _values(block: _Block, number: Number) -> tuple[Any, ...]:
    width = number.stop - number.digits
    data = bytearray(width * len(block.pieces))
    for offset in range(width):
        data[offset::width] = block.data[number.digits + offset :: block.length]
    return struct.unpack(number.format % len(block.pieces), data)


def _example(piece: bytes, block: _Block) -> _Example | None:
    """None if the piece does not have its block's numbers, or if another piece may depend on it."""
    markers = {number.name: _MARKERS[number.name] for number in block.numbers}
    if len(markers) < len(block.numbers):
        return None  # a key occurs twice
    last, data, at = block.data[-block.length :], b"", 0
    for number in block.numbers:
        if piece[number.start : number.digits] != last[number.start : number.digits]:
            return None
        data += piece[at : number.start] + pickle.SHORT_BINBYTES + bytes([opcodes.MARKER_BYTES]) + _MARKERS[number.name]
        at = number.stop
    data += piece[at:]
    return _Example(data, markers) if opcodes.defines_nothing(data) else None


def _runs(kinds: list[int]) -> Iterator[range]:
    """Ranges of pieces in which equal bytes mean equal values.

    A piece of kind 0 is alone in its range, as it may define something anew. So is the one before, which it may change.
    """
    as_they_are = compress(count(), map(not_, kinds))
    edges = sorted({edge for piece in as_they_are for edge in (max(piece - 1, 0), piece, piece + 1)})
    return (range(start, stop) for start, stop in pairwise(edges))


def _place(
    found: list[Raw], runs: Sequence[tuple[range, list[int]]], kinds: list[int], examples: Mapping[int, _Example]
) -> tuple[list[int], list[int]] | None:
    """The example of each entry, and the entry of each piece. None unless all examples were found, in their order."""
    example_of: list[int] = []
    row_of = [-1] * len(kinds)
    unread, waiting = enumerate(found), iter(runs)
    for index, entry in unread:
        if entry.get(_CREATED) != _MARKERS[_CREATED]:
            example_of.append(index)
            continue
        run, distinct = next(waiting, (range(0), []))
        own = [entry, *(each for _, each in islice(unread, max(len(distinct) - 1, 0)))]
        if len(own) != len(distinct):
            return None
        if not all(examples[kind].markers.items() <= each.items() for kind, each in zip(distinct, own, strict=True)):
            return None
        index_of = dict(zip(distinct, count(index)))
        row_of[run.start : run.stop] = range(len(example_of), len(example_of) + len(run))
        example_of += [index_of[kind] for kind in kinds[run.start : run.stop]]
    return None if next(waiting, None) else (example_of, row_of)
