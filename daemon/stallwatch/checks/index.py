"""Scans a .npy array of indices, or Megatron's .idx file, for values that have overflowed or soon will.

It reads the file in chunks, so its memory use does not depend on the file's size.
"""

import importlib
import os
import struct
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

CHUNK_BYTES = 8 << 20
_MAX_HEADER_BYTES = 10_000
_MAX_COLUMNS = 16  # a narrow table, such as pairs of document and offset, holds one sequence in each column
_NOT_A_REAL_SIZE = "No dataset is that large, so check the code that computed the values."
_WRAPPED_EARLIER = (
    "The array itself is wide enough, so the values wrapped before they were stored. Look for a narrower dtype in the "
    "code that computed them, such as a sum over int32."
)
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<QBQQ")  # version, the code of the tokens' dtype, sequences, document boundaries


class UnreadableIndex(Exception):
    """The file is not a complete .npy array of integers or Megatron index."""


@dataclass(frozen=True)
class IndexReport:
    """The result of a scan: one line that describes the array, and one for each problem."""

    summary: str
    problems: tuple[str, ...]


class _Column:
    """Statistics of one sequence of indices, updated chunk by chunk. Positions count from its start."""

    def __init__(self, limits: Any) -> None:
        self.count = self.negatives = self.wraps = 0
        self.least, self.greatest = limits.max, limits.min
        self.first_negative = self.first_wrap = (0, 0)  # position and value
        self._range = limits.max - limits.min + 1
        self._last: Any = None
        self._longest_rise = self._longest_wrap = 0
        self._ascends = True

    def add(self, values: Any) -> None:
        least = int(values.min())
        self.least, self.greatest = min(self.least, least), max(self.greatest, int(values.max()))
        if least < 0:
            negative = values < 0
            if not self.negatives:
                first = int(negative.argmax())
                self.first_negative = (self.count + first, int(values[first]))
            self.negatives += int(negative.sum())
        if self._ascends:
            self._follow_order(values)
        self.count += len(values)
        self._last = values[-1:].copy()

    def _follow_order(self, values: Any) -> None:
        """Looks for overflow in an ascending sequence.

        Unsigned values never turn negative. Their overflow shows as a drop that, modulo the dtype's range, is an
        ordinary step up.
        """
        import numpy

        before = numpy.concatenate((values[:1] if self._last is None else self._last, values[:-1]))
        steps = (values - before).view(f"u{values.itemsize}")  # modulo the range of the dtype
        drops = values < before
        if drops.any():
            if not self.wraps:
                first = int(drops.argmax())
                self.first_wrap = (self.count + first, int(values[first]))
            self.wraps += int(drops.sum())
            self._longest_wrap = max(self._longest_wrap, int(steps[drops].max()))
            steps[drops] = 0
        self._longest_rise = max(self._longest_rise, int(steps.max()))
        self._ascends = max(self._longest_rise, self._longest_wrap) <= self._range // 4

    @property
    def has_wrapped(self) -> bool:
        return self._ascends and 0 < self._longest_wrap <= 8 * self._longest_rise


def scan_index(path: Path, min_headroom: float) -> IndexReport:
    """Scans the file.

    `min_headroom` is the share of the dtype's positive range that must be unused. Raises UnreadableIndex.
    """
    try:
        importlib.import_module("numpy")
    except ImportError:
        raise UnreadableIndex("reading it needs numpy: pip install numpy") from None
    try:
        if path.exists() and not path.is_file():  # opening a pipe would block
            raise UnreadableIndex("it is not a regular file")
        with path.open("rb") as file:
            if file.read(len(_MEGATRON_MAGIC)) == _MEGATRON_MAGIC:
                return _scan_megatron(file, min_headroom)
            file.seek(0)
            return _scan_array(file, *_read_header(file), min_headroom)
    except OSError as error:
        raise UnreadableIndex(error.strerror or str(error)) from None


def _scan_megatron(file: BinaryIO, min_headroom: float) -> IndexReport:
    """After its header come each sequence's length, its byte offset in the .bin file, and each document's start."""
    import numpy

    if len(header := file.read(_MEGATRON_HEADER.size)) < _MEGATRON_HEADER.size:
        raise UnreadableIndex("it is truncated within its header")
    version, _, sequences, documents = _MEGATRON_HEADER.unpack(header)
    if version != 1:
        raise UnreadableIndex(f"it is a Megatron index of version {version}, and only version 1 is known")
    _check_size(file, 12 * sequences + 8 * documents)
    arrays = (
        ("sequence lengths", sequences, "<i4", False),
        ("byte offsets", sequences, "<i8", True),
        ("document starts", documents, "<i8", True),
    )
    reports = {
        name: _scan_array(file, (count,), False, numpy.dtype(dtype), min_headroom, must_ascend)
        for name, count, dtype, must_ascend in arrays
    }
    summary = "; ".join(["a Megatron index", *(f"{name}: {report.summary}" for name, report in reports.items())])
    return IndexReport(summary, tuple(f"In the {name}: {x}" for name, each in reports.items() for x in each.problems))


def _scan_array(
    file: BinaryIO, shape: tuple[int, ...], by_column: bool, dtype: Any, min_headroom: float, must_ascend: bool = False
) -> IndexReport:
    import numpy

    limits, columns = numpy.iinfo(dtype), _scan(file, shape, by_column, dtype)
    summary = f"{dtype.name}{list(shape)}"
    if not prod(shape):
        return IndexReport(f"{summary}, empty", ())
    least, greatest = min(column.least for column in columns), max(column.greatest for column in columns)
    problems = _wrap_problems(columns, dtype, must_ascend)
    headroom = 1 - greatest / limits.max
    if not problems and headroom < min_headroom:
        problems.append(
            f"Too little headroom: the largest value, {greatest:,}, leaves {headroom:.1%} of {dtype.name}, "
            f"whose maximum is {limits.max:,}. "
            + (_NOT_A_REAL_SIZE if dtype.itemsize == 8 else "Use a wider dtype before the data grows.")
        )
    return IndexReport(f"{summary}, values from {least:,} to {greatest:,}", tuple(problems))


def _read_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, Any]:
    from numpy.lib import format as npy

    try:
        major, _ = npy.read_magic(file)
        start = file.tell()
        if int.from_bytes(file.read(2 if major == 1 else 4), "little") > _MAX_HEADER_BYTES:
            raise ValueError(f"its header is longer than {_MAX_HEADER_BYTES:,} bytes")
        file.seek(start)
        shape, by_column, dtype = (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(file)
    except Exception as error:  # numpy's parser raises many kinds
        raise UnreadableIndex(f"it is not a .npy file or a Megatron .idx file: {str(error)[:200]}") from None
    if dtype.kind not in "iu":
        raise UnreadableIndex(f"it holds {dtype.name}, not integers")
    if min(shape, default=0) < 0:
        raise UnreadableIndex(f"its header gives the impossible shape {list(shape)}")
    _check_size(file, prod(shape) * dtype.itemsize)
    return shape, by_column, dtype


def _check_size(file: BinaryIO, needed: int) -> None:
    if (present := os.fstat(file.fileno()).st_size - file.tell()) < needed:
        raise UnreadableIndex(f"it is truncated: it has {present:,} bytes of data, and its header says {needed:,}")


def _scan(file: BinaryIO, shape: tuple[int, ...], by_column: bool, dtype: Any) -> list[_Column]:
    import numpy

    width = shape[1] if len(shape) == 2 and 0 < shape[1] <= _MAX_COLUMNS else 1
    rows = prod(shape) // width
    columns = [_Column(numpy.iinfo(dtype)) for _ in range(width)]
    for interleaved in [[column] for column in columns] if by_column else [columns]:
        row_bytes = len(interleaved) * dtype.itemsize
        chunk_rows = max(1, CHUNK_BYTES // row_bytes)
        for start in range(0, rows, chunk_rows):
            wanted = min(chunk_rows, rows - start) * row_bytes
            data = file.read(wanted)  # not a memory map, whose pages count against the process
            if len(data) < wanted:
                raise UnreadableIndex("it shrank while it was read")
            chunk = numpy.frombuffer(data, dtype).astype(dtype.newbyteorder("="), copy=False)
            for offset, column in enumerate(interleaved):
                column.add(chunk[offset :: len(interleaved)])
    return columns


def _wrap_problems(columns: list[_Column], dtype: Any, must_ascend: bool) -> list[str]:
    problems, advice = [], _WRAPPED_EARLIER if dtype.itemsize == 8 else "Build it again in int64."
    for index, column in enumerate(columns):
        place = "position {:,}" if len(columns) == 1 else f"row {{:,}} of column {index}"
        if column.negatives:
            position, value = column.first_negative
            found = f"{column.negatives:,} of {column.count:,} values are negative; the first is {value:,}"
        elif column.has_wrapped:
            position, value = column.first_wrap
            found = f"the values ascend to the top of {dtype.name}, then start again from {value:,}"
        elif must_ascend and column.wraps:
            position, value = column.first_wrap
            found = f"the values should ascend, but drop to {value:,}"
        else:
            continue
        problems.append(f"Likely integer wrap-around: {found} at {place.format(position)}. {advice}")
    return problems
