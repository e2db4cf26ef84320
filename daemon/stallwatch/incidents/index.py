"""The rows of all incidents, or all snapshots, of one state folder.

The folders are the truth. Each refresh compares every record's size and time with what was read before, and reads only
those that differ. So it sees what any other process or release has written, and needs no lock. What was read is cached
in `index/`, which may be deleted at any time.
"""

import base64
import contextlib
import json
import os
import stat
import sys
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stallwatch.incidents import files, pruned
from stallwatch.incidents.rows import Row, in_order, row_of
from stallwatch.incidents.saved import CannotRead, UnreadableIncident, read_incident

VERSION = 1  # raise it when `row_of` or `lost_time` gives other values for the same record
SAVE_AFTER = 200  # rows that were read from their files; fewer take no time worth saving
MAX_INDEX_BYTES = 1 << 30
UNREAD = -1  # in place of a stamp, so that the file is read again next time


class _Cache(NamedTuple):
    """What has been read. A file is named by its path within the state folder."""

    stamps: dict[str, int]  # for each file, a number that changes when the file does
    rows: list[Row]  # oldest first
    origins: list[str]  # for each row, its file


class Listing(NamedTuple):
    """Rows, oldest first, and what could not be read."""

    rows: list[Row]
    unreadable: list[UnreadableIncident]


class Index:
    """Its methods block on the disk. `resolve` is called with each path before it is read, and may raise CannotRead."""

    def __init__(
        self, root: Path, kind: str = files.INCIDENTS, resolve: Callable[[Path], Path] = Path, may_write: bool = True
    ) -> None:
        self._root, self._kind, self._resolve, self._may_write = root, kind, resolve, may_write
        self._cache: _Cache | None = None
        self._unsaved = 0

    def refresh(self) -> Listing:
        """Raises CannotRead if a folder cannot be listed."""
        cache, stamps = self._cache or self._load(), dict(self._stamps())
        unreadable: list[UnreadableIncident] = []
        if changed := [name for name, stamp in stamps.items() if stamp != cache.stamps.get(name) or stamp == UNREAD]:
            found: list[tuple[Row, str]] = []
            for name in changed:
                rows, problem = self._read(name)
                found += ((row, name) for row in rows)
                self._unsaved += 0 if problem else len(rows)
                if problem:
                    stamps[name], path = UNREAD, self._root / name
                    folder = path if name.startswith(files.PRUNED) else path.parent
                    unreadable.append(UnreadableIncident(folder.name, folder, problem))
            cache = _updated(cache, stamps, set(changed), found)
        elif len(stamps) != len(cache.stamps):
            cache = _updated(cache, stamps, set(), [])
        self._cache = cache
        if self._may_write and self._unsaved >= SAVE_AFTER:
            self._save(cache)
        # A process that was killed while pruning may have left an incident twice.
        return Listing(list({row.id: row for row in cache.rows}.values()), unreadable)

    def _stamps(self) -> Iterator[tuple[str, int]]:
        """Each file that holds rows. This loop takes most of a query's time, so it avoids pathlib."""
        root, kind = str(self._root), self._kind
        for name in self._names_in(files.PRUNED) if kind == files.INCIDENTS else ():
            with contextlib.suppress(OSError):
                if name.endswith(".jsonl") and stat.S_ISREG((info := os.stat(f"{root}/{files.PRUNED}/{name}")).st_mode):
                    yield f"{files.PRUNED}/{name}", info.st_ctime_ns + info.st_size
        for name in filter(files.ID.fullmatch, self._names_in(kind)):
            for file in (files.DOCUMENT, files.PENDING):
                path = f"{kind}/{name}/{file}"
                try:
                    info = os.stat(f"{root}/{path}")
                    yield path, info.st_ctime_ns + info.st_size
                except OSError as error:
                    if (
                        isinstance(error, FileNotFoundError | NotADirectoryError)
                        and not (self._root / path).is_symlink()
                    ):
                        continue
                    yield path, UNREAD  # reading it will give the cause
                break

    def _names_in(self, kind: str) -> list[str]:
        try:
            return sorted(os.listdir(self._resolve(self._root / kind)))
        except (FileNotFoundError, NotADirectoryError, CannotRead):
            return []
        except OSError as error:
            raise CannotRead(f"cannot read {self._root / kind}: {error.strerror}") from None

    def _read(self, name: str) -> tuple[list[Row], str]:
        path = self._root / name
        try:
            if name.startswith(files.PRUNED):
                rows, damaged = pruned.read_day(self._resolve(path))
                return rows, f"{path} is damaged in {damaged:,} of its lines" if damaged else ""
            return [row_of(read_incident(path.parent, self._resolve(path)).record, path.parent.name)], ""
        except CannotRead as error:
            return [], str(error)
        except OSError as error:
            return [], f"cannot read {path}: {error.strerror}"

    def _load(self) -> _Cache:
        """Empty if the file is missing, damaged or from another version."""
        with contextlib.suppress(OSError, CannotRead, ValueError, TypeError, LookupError, RecursionError):
            path = self._resolve(self._root / files.INDEX / self._kind)
            if path.is_file() and path.stat().st_size <= MAX_INDEX_BYTES:
                header, _, body = path.read_bytes().partition(b"\n")
                if header == _header(body):
                    names, stamps, origins, *columns = json.loads(body)
                    rows = map(Row._make, zip(*map(_unpacked, columns), strict=True))
                    return _Cache(dict(zip(names, stamps, strict=True)), list(rows), [names[x] for x in origins])
        return _Cache({}, [], [])

    def _save(self, cache: _Cache) -> None:
        self._unsaved = 0
        with contextlib.suppress(OSError):
            # Another user, such as root, would leave a folder that the owner cannot write to.
            if self._root.stat().st_uid == os.geteuid():
                numbers = {name: number for number, name in enumerate(cache.stamps)}
                about_files = list(cache.stamps), list(cache.stamps.values()), [numbers[x] for x in cache.origins]
                columns = map(_packed, zip(*cache.rows, strict=True))
                body = json.dumps([*about_files, *columns], separators=(",", ":")).encode()
                files.Store(self._root).write_index(self._kind, _header(body) + b"\n" + body)


def _updated(cache: _Cache, stamps: dict[str, int], changed: set[str], found: list[tuple[Row, str]]) -> _Cache:
    pairs = [
        pair for pair in zip(cache.rows, cache.origins, strict=True) if pair[1] in stamps and pair[1] not in changed
    ]
    pairs = sorted([*pairs, *found], key=lambda pair: (*in_order(pair[0]), not pair[0].is_pruned))
    return _Cache(stamps, [row for row, _ in pairs], [origin for _, origin in pairs])


def _packed(column: Sequence[Any]) -> tuple[list[Any], str]:
    """Its distinct values, and which of them each row has. Most columns have few, so this is quick to load."""
    numbers: dict[Any, int] = {}
    keys = (tuple(value) if isinstance(value, list) else value for value in column)
    chosen = array("I", (numbers.setdefault(key, len(numbers)) for key in keys))
    return list(numbers), base64.b64encode(chosen).decode()


def _unpacked(column: tuple[list[Any], str]) -> Iterator[Any]:
    values, chosen = column
    return map(values.__getitem__, array("I", base64.b64decode(chosen)))


def _header(body: bytes) -> bytes:
    return f"{VERSION} {sys.byteorder} {','.join(Row._fields)} {zlib.crc32(body)}".encode()
