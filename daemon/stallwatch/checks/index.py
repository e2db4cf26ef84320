"""Scans a .npy array of indices for values that have overflowed their integer type, or are close to it.

It reads the file in chunks, so its memory use does not depend on the file's size.
"""

import os
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

CHUNK_BYTES = 8 << 20
_MAX_HEADER_BYTES = 10_000
_MAX_COLUMNS = 16  # a narrow table, such as pairs of document and offset, holds one sequence in each column


class UnreadableIndex(Exception):
    """The file is not a complete .npy array of integers."""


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
        import numpy
    except ImportError:
        raise UnreadableIndex("reading it needs numpy: pip install numpy") from None
    try:
        if path.exists() and not path.is_file():  # opening a pipe would block
            raise UnreadableIndex("it is not a regular file")
        with path.open("rb") as file:
            shape, by_column, dtype = _read_header(file)
            limits = numpy.iinfo(dtype)
            columns = _scan(file, shape, by_column, dtype)
    except OSError as error:
        raise UnreadableIndex(error.strerror or str(error)) from None
    summary = f"{dtype.name}{list(shape)}"
    if not prod(shape):
        return IndexReport(f"{summary}, empty", ())
    least, greatest = min(column.least for column in columns), max(column.greatest for column in columns)
    problems = _wrap_problems(columns, dtype.name)
    headroom = 1 - greatest / limits.max
    if not problems and headroom < min_headroom:
        problems.append(
            f"Too little headroom: the largest value, {greatest:,}, leaves {headroom:.1%} of {dtype.name}, "
            f"whose maximum is {limits.max:,}. Use a wider dtype before the data grows."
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
        raise UnreadableIndex(f"it is not a .npy file: {str(error)[:200]}") from None
    if dtype.kind not in "iu":
        raise UnreadableIndex(f"it holds {dtype.name}, not integers")
    if min(shape, default=0) < 0:
        raise UnreadableIndex(f"its header gives the impossible shape {list(shape)}")
    needed, present = prod(shape) * dtype.itemsize, os.fstat(file.fileno()).st_size - file.tell()
    if present < needed:
        raise UnreadableIndex(f"it is truncated: it has {present:,} bytes of data, and its header says {needed:,}")
    return shape, by_column, dtype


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


def _wrap_problems(columns: list[_Column], dtype: str) -> list[str]:
    problems = []
    for index, column in enumerate(columns):
        place = "position {:,}" if len(columns) == 1 else f"row {{:,}} of column {index}"
        if column.negatives:
            position, value = column.first_negative
            found = f"{column.negatives:,} of {column.count:,} values are negative; the first is {value:,}"
        elif column.has_wrapped:
            position, value = column.first_wrap
            found = f"the values ascend to the top of {dtype}, then start again from {value:,}"
        else:
            continue
        problems.append(f"Likely integer wrap-around: {found} at {place.format(position)}. Build it again in int64.")
    return problems
