"""The rows of all incidents, or all snapshots, of one state folder.

The folders are the truth. Each refresh compares every record's size and time with what was read before, and reads only
those that differ. So it sees what any other process or release has written, and needs no lock. What was read is cached
in `index/`, which may be deleted at any time.
"""

import contextlib
import json
import os
import stat
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from stallwatch.incidents import files, pruned
from stallwatch.incidents.rows import Row, in_order, row_of
from stallwatch.incidents.saved import CannotRead, UnreadableIncident, read_incident

VERSION = 1  # raise it when `row_of` or `lost_time` gives other values for the same record
SAVE_AFTER = 200  # rows that were read from their files; fewer take no time worth saving
MAX_INDEX_BYTES = 1 << 30

_Sources = dict[str, tuple[str, list[Row]]]  # by a file's path within the state folder: its stamp and its rows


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
        self._sources: _Sources | None = None
        self._unsaved = 0

    def refresh(self) -> Listing:
        """Raises CannotRead if a folder cannot be listed."""
        known = self._load() if self._sources is None else self._sources
        sources: _Sources = {}
        unreadable: list[UnreadableIncident] = []
        for name, stamp in self._stamps():
            if (source := known.get(name)) and source[0] == stamp:
                sources[name] = source
                continue
            rows, problem = self._read(name)
            sources[name] = ("" if problem else stamp), rows
            self._unsaved += 0 if problem else len(rows)
            if problem:
                folder = self._root / name if name.startswith(files.PRUNED) else (self._root / name).parent
                unreadable.append(UnreadableIncident(folder.name, folder, problem))
        self._sources = sources
        if self._may_write and self._unsaved >= max(SAVE_AFTER, len(sources) // 100):
            self._save(sources)
        # Pruned rows come first, so a folder that is still there wins.
        by_id = {row.id: row for _, rows in sources.values() for row in rows}
        return Listing(sorted(by_id.values(), key=in_order), unreadable)

    def _stamps(self) -> Iterator[tuple[str, str]]:
        """Each file that holds rows, with a text that changes when the file does."""
        if self._kind == files.INCIDENTS:
            for name in self._names_in(files.PRUNED):
                with contextlib.suppress(OSError):
                    if name.endswith(".jsonl") and stat.S_ISREG((info := os.stat(self._root / files.PRUNED / name))[0]):
                        yield f"{files.PRUNED}/{name}", _stamp(info)
        root = str(self._root)  # pathlib would take most of this loop's time
        for name in filter(files.ID.fullmatch, self._names_in(self._kind)):
            for file in (files.DOCUMENT, files.PENDING):
                path = f"{self._kind}/{name}/{file}"
                try:
                    stamp = _stamp(os.stat(f"{root}/{path}"))
                except (FileNotFoundError, NotADirectoryError):
                    if not os.path.islink(f"{root}/{path}"):
                        continue
                    stamp = "?"
                except OSError:
                    stamp = "?"  # reading it will give the cause
                yield path, stamp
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

    def _load(self) -> _Sources:
        """Empty if the cache is missing, damaged or from another version."""
        with contextlib.suppress(OSError, CannotRead, ValueError, TypeError, RecursionError):
            path = self._resolve(self._root / files.INDEX / self._kind)
            if path.is_file() and path.stat().st_size <= MAX_INDEX_BYTES:
                header, _, body = path.read_bytes().partition(b"\n")
                if header == _header(body):
                    return {name: (stamp, list(map(Row._make, rows))) for name, stamp, rows in json.loads(body)}
        return {}

    def _save(self, sources: _Sources) -> None:
        self._unsaved = 0
        with contextlib.suppress(OSError):
            # Another user, such as root, would leave a folder that the owner cannot write to.
            if self._root.stat().st_uid == os.geteuid():
                listed = [(name, stamp, rows) for name, (stamp, rows) in sources.items()]
                body = json.dumps(listed, separators=(",", ":")).encode()
                files.Store(self._root).write_index(self._kind, _header(body) + b"\n" + body)


def _stamp(info: os.stat_result) -> str:
    return f"{info.st_size} {info.st_ctime_ns}"


def _header(body: bytes) -> bytes:
    return f"{VERSION} {','.join(Row._fields)} {zlib.crc32(body)}".encode()
