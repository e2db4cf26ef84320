"""Decodes a pickle of PyTorch's without unpickling every entry, as most entries repeat an earlier one.

PyTorch writes each string and frame once, and from then on a reference to it. So two entries of the same call from the
same line are the same bytes, but for a few counters and times. A regular expression cuts those numbers out. The pickle
is then folded: it keeps one example of each distinct entry, with a marker in the place of each number.

The expression only proposes where to cut. What the bytes mean is still decided by the unpickler, and the result is used
only if every marker turns up as the value of the right field. Otherwise the dump is decoded whole, which gives the
same entries more slowly, or the reason why it is damaged.
"""

import pickle
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import compress, count, islice, pairwise
from typing import Any, NamedTuple

from stallwatch.recorder.columns import Entries, Raw
from stallwatch.recorder.decode import MAX_DUMP_BYTES, BadDump, decode

MIN_ENTRIES = 64  # fewer are unpickled in less time than the expression takes to compile
MIN_REPEATS = 4  # an example costs about as much as unpickling this many entries
# In PyTorch's order. The fields of one tuple stand next to each other.
_NUMBERS = (
    ("record_id",),
    ("collective_seq_id", "p2p_seq_id", "op_id"),
    ("time_created_ns", "duration_ms"),
    ("time_discovered_started_ns", "time_discovered_completed_ns"),
)
_MARKER = b"\xfestallwatch\xfe"
_PROTOCOL_2 = pickle.PROTO + b"\x02"

# These are pickle's opcodes, which the documentation of `pickletools` explains.
_NUMBER = rb"M..|K.|N|\x8a\x08.{8}|J....|G.{8}"
_REFERENCE = rb"h.|j...."
_ATOM = rb"(?:%b|%b|[\x88\x89]|C\x0d.{13})" % (_REFERENCE, _NUMBER)  # the last is a marker
_LIST = rb"\](?:\(%(item)b*e|%(item)ba)?"
_INNER = rb"(?:%b|%b)" % (_ATOM, _LIST % {b"item": _ATOM})
_REPEATABLE = re.compile(
    rb"\}\((?:(?:%b)(?:%b(?:%b\x86)?|%b))*u" % (_REFERENCE, _ATOM, _ATOM, _LIST % {b"item": _INNER}), re.DOTALL
)
"""An entry that defines nothing, so that leaving it out changes no other entry."""


class _Layout(NamedTuple):
    """How to cut the entries of one dump."""

    pattern: re.Pattern[bytes]  # its groups hold all of an entry, but for the keys before the numbers
    texts: list[int]  # the groups that are the same in equal entries, counted from 1
    numbers: dict[str, int]  # the group of each number
    markers: dict[str, bytes]
    template: bytes  # makes an example from the texts


class _Run(NamedTuple):
    """Neighbouring entries with no definition between them, so that equal bytes mean equal values."""

    start: int
    stop: int
    examples: list[int]  # each is the number of the first entry of the dump that has those bytes


def decode_folded(data: bytes) -> tuple[Raw, Entries] | None:
    """The dump and its entries. None if it has to be decoded whole. Run it only in the worker process."""
    if not data.startswith(_PROTOCOL_2) or len(data) > MAX_DUMP_BYTES or _MARKER in data:
        return None
    references = tuple(tuple((name, x) for name in names if (x := _reference(data, name))) for names in _NUMBERS)
    record, _, times, _ = references
    if not (record and times) or data.count(times[0][1] + pickle.LONG1) < MIN_ENTRIES:
        return None
    try:
        return _fold(data, _layout(_reference(data, "frames"), references))
    except (BadDump, MemoryError):
        return None


def _reference(data: bytes, text: str) -> bytes:
    """The opcode by which the pickle seems to refer to a string that it has defined. Empty if there is none."""
    written = pickle.BINUNICODE + len(text).to_bytes(4, "little") + text.encode()
    if (start := data.find(written)) < 0:
        return b""
    index = start + len(written) + 1
    opcode = data[index - 1 : index]
    if opcode == pickle.BINPUT:
        return pickle.BINGET + data[index : index + 1]
    return pickle.LONG_BINGET + data[index : index + 4] if opcode == pickle.LONG_BINPUT else b""


@lru_cache(maxsize=64)
def _layout(frames: bytes, references: tuple[tuple[tuple[str, bytes], ...], ...]) -> _Layout:
    pattern, template, group = b"", b"", count(1)
    texts, numbers, markers = [], {}, {}
    start = rb"\}\((?=%b)" % b"|".join(re.escape(key) for key in (frames, references[0][0][1]) if key)
    for neighbours in filter(None, references):
        # Up to the key's second byte, where it follows the first. This is quicker than `.*?`, and cannot run away.
        first, second = (re.escape(neighbours[0][1][at : at + 1]) for at in (0, 1))
        other = rb"[^%b]{0,4096}" % second
        pattern += rb"(%b%b(?:(?<!%b)%b%b){0,32})(?<=%b)" % (start, other, first, second, other, first)
        template, start = template + b"%b", b"(?=[hj])"
        texts.append(next(group))
        for index, (name, key) in enumerate(neighbours):
            rest = key if index else key[1:]
            numbers[name], markers[name] = next(group), _MARKER + bytes([len(markers)])
            pattern += rb"%b(%b)" % (re.escape(rest), _NUMBER)
            template += rest.replace(b"%", b"%%") + pickle.SHORT_BINBYTES + b"\x0d" + markers[name]
    pattern += rb"((?=[hju])[^u]{0,1024}(?:u(?![}e])[^u]{0,1024}){0,8}u)(?=[}e])"
    return _Layout(re.compile(pattern, re.DOTALL), [*texts, next(group)], numbers, markers, template + b"%b")


def _fold(data: bytes, layout: _Layout) -> tuple[Raw, Entries] | None:
    parts, step = layout.pattern.split(data), layout.pattern.groups + 1
    gaps = parts[::step]  # before each entry that was cut, and after the last
    first_with: dict[tuple[bytes, ...], int] = {}
    texts = zip(*(parts[group::step] for group in layout.texts), strict=True)
    firsts = list(map(first_with.setdefault, texts, count()))
    if not firsts or len(first_with) * MIN_REPEATS > len(firsts):
        return None
    written = {first: layout.template % texts for texts, first in first_with.items()}
    runs = _runs(firsts, gaps, {first for first, example in written.items() if not _REPEATABLE.fullmatch(example)})
    folded = [piece for run in runs for piece in (gaps[run.start], *map(written.__getitem__, run.examples))]
    dump = decode(b"".join([*folded, gaps[-1]]))
    examples = dump.pop("entries", None)
    if not isinstance(examples, list) or set(map(type, examples)) != {dict}:
        return None

    example_of: list[int] = []
    uncut: list[tuple[int, Raw]] = []  # each with the number of cut entries before it
    unread, waiting, cut = enumerate(examples), iter(runs), 0
    for index, example in unread:
        if example.get("record_id") != layout.markers["record_id"]:
            example_of.append(index)
            uncut.append((cut, example))
            continue
        if (run := next(waiting, None)) is None:
            return None
        found = [example, *(each for _, each in islice(unread, len(run.examples) - 1))]
        if len(found) < len(run.examples) or not all(layout.markers.items() <= each.items() for each in found):
            return None
        index_of = dict(zip(run.examples, count(index)))
        example_of += [index_of[first] for first in firsts[run.start : run.stop]]
        cut = run.stop
    if cut < len(firsts):
        return None
    numbers = {name: partial(_column, name, parts[group::step], uncut) for name, group in layout.numbers.items()}
    entries = Entries(examples, example_of, numbers)
    newest = examples[example_of[-1]]
    if "record_id" in newest:
        newest = {**newest, "record_id": entries.value(-1, "record_id")}
    return dump | {"entries": [newest]}, entries


def _runs(firsts: list[int], gaps: list[bytes], unrepeatable: set[int]) -> list[_Run]:
    """An entry is a run of its own if it defines something, or if a gap follows, which could still change it."""
    alone = {before for after in compress(count(), gaps) if (before := after - 1) >= 0}
    if unrepeatable:
        alone.update(compress(count(), map(unrepeatable.__contains__, firsts)))
    edges = sorted({0, len(firsts), *alone, *(entry + 1 for entry in alone)})
    return [_Run(a, b, list(dict.fromkeys(firsts[a:b]))) for a, b in pairwise(edges)]


def _column(name: str, written: Iterable[bytes], uncut: Sequence[tuple[int, Raw]], default: Any) -> list[Any]:
    """One of the numbers, for each entry."""
    cut: list[Any] = pickle.loads(b"](%be." % b"".join(written))  # safe: each piece has matched _NUMBER
    values, taken = [], 0
    for before, entry in uncut:
        values += cut[taken:before]
        values.append(entry.get(name, default))
        taken = before
    return values + cut[taken:]
