"""The layout of the state folder, and the calls that write and prune it.

incidents/ID/     incident.json (pending.json until the evidence is saved), report.html, evidence.binpb, dumps/
snapshots/ID/     the same, for evidence that was saved without an incident
node-dumps/ID/    dumps that an agent keeps on its own node
profiles/ID/      profile.json and report.html, from `stallwatch profile`
step-times/       the step times of each job name's latest runs
pruned/DAY.jsonl  a row for each incident that was deleted, so that sums still count it
index/            a cache of the rows of all of these
warnings.jsonl
attempts.jsonl    the attempts of jobs that have ended
"""

import calendar
import contextlib
import errno
import json
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from stallwatch.incidents.record import IncidentRecord

INCIDENTS, SNAPSHOTS, NODE_DUMPS = "incidents", "snapshots", "node-dumps"
DOCUMENT, PENDING, EVIDENCE, REPORT, WARNINGS = (
    "incident.json",
    "pending.json",
    "evidence.binpb",
    "report.html",
    "warnings.jsonl",
)
PROFILES, PROFILE = "profiles", "profile.json"
PRUNED, INDEX, ATTEMPTS = "pruned", "index", "attempts.jsonl"
DUMPS = "dumps"  # the folder within an incident or a snapshot
_DUMP_PREFIX = "trace_"  # torchfrtrace reads the rank from what follows
# An agent and a coordinator may share a folder, so each deletes only what it has written itself.
COORDINATOR_KINDS = (INCIDENTS, SNAPSHOTS, PROFILES)
MAX_LOG_BYTES = 16 << 20  # of warnings.jsonl and attempts.jsonl
ID = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{4}")
ID_TIME = "%Y%m%dT%H%M%SZ"
_LAST_ID_S = calendar.timegm((9999, 12, 31, 23, 59, 59))
# Reports and warnings quote source code and outputs, so only the owner and the owner's group may read them.
_FILE_MODE, _FOLDER_MODE = 0o640, 0o750


def new_id(unix_s: float) -> str:
    return f"{time.strftime(ID_TIME, time.gmtime(unix_s))}-{secrets.token_hex(2)}"


def time_for_next_id(unix_s: float, taken: Iterable[str]) -> float:
    """The present time, unless the clock has gone back: then the second after the newest id.

    So ids sort in the order in which they were made, which `last`, the lists and pruning rely on.
    """
    for name in sorted(taken, reverse=True):
        with contextlib.suppress(ValueError):
            newest_s = calendar.timegm(time.strptime(name.partition("-")[0], ID_TIME))
            return min(newest_s + 1, _LAST_ID_S) if newest_s > unix_s else unix_s
    return unix_s


def dump_name(rank: int) -> str:
    return f"{_DUMP_PREFIX}{rank}"


def dumps_in(folder: Path) -> dict[int, Path]:
    """The dump files in a folder, by rank."""
    files = ((file.name.removeprefix(_DUMP_PREFIX), file) for file in folder.glob(f"{_DUMP_PREFIX}*"))
    return {int(rank): file for rank, file in files if rank.isdecimal()}


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, _FILE_MODE)


def write_atomically(path: Path, data: bytes, durable: bool = False) -> None:
    """The file's folder must exist."""
    draft = path.with_name(f".draft-{secrets.token_hex(4)}.tmp")
    try:
        with open(draft, "wb", opener=_open_private) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


class Store:
    """One state folder. Its methods block on the disk, and each file appears whole or not at all."""

    def __init__(self, root: Path, max_bytes: float = float("inf"), max_age_s: float = float("inf")) -> None:
        self.root = root
        self._max_bytes, self._max_age_s = max_bytes, max_age_s

    def folder(self, kind: str, name: str) -> Path:
        if not ID.fullmatch(name):
            raise ValueError(f"{name[:60]!r} is not an incident id")
        return self.root / kind / name

    def write(self, kind: str, name: str, file: str, data: bytes, durable: bool = False) -> None:
        path = self.folder(kind, name) / file
        self._create_folders(path.parent)
        write_atomically(path, data, durable)

    def write_dump(self, kind: str, name: str, rank: int, data: bytes) -> None:
        self.write(kind, name, f"{DUMPS}/{dump_name(rank)}", data)

    def create_folder(self, kind: str, name: str) -> None:
        """Raises FileExistsError if the id is taken."""
        try:
            self._create_folders(self.root / kind)
        except FileExistsError as error:
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), error.filename) from None
        self.folder(kind, name).mkdir(_FOLDER_MODE)

    def write_record(self, kind: str, record: IncidentRecord, file: str = DOCUMENT) -> None:
        self.write(kind, record.id, file, json.dumps(record.to_json(), indent=1).encode() + b"\n", durable=True)

    def write_pending(self, record: IncidentRecord) -> None:
        self.write_record(INCIDENTS, record, PENDING)

    def write_incident(self, record: IncidentRecord) -> None:
        """Writes `incident.json`, which takes the place of `pending.json`."""
        folder = self.folder(INCIDENTS, record.id)
        try:
            self.write_record(INCIDENTS, record)
        finally:
            if (folder / DOCUMENT).exists():
                (folder / PENDING).unlink(missing_ok=True)
            elif (folder / PENDING).exists():
                (folder / PENDING).replace(folder / DOCUMENT)  # the disk may be full, and a rename needs no space

    def set_aside(self, name: str, revision: int) -> None:
        """Keeps the report and the evidence of a verdict that was replaced, as `report-1.html` and so on."""
        for file in (self.folder(INCIDENTS, name) / each for each in (REPORT, EVIDENCE)):
            if file.exists() and not (kept := file.with_stem(f"{file.stem}-{revision}")).exists():
                file.replace(kept)

    def dump_sizes(self, name: str) -> dict[int, int]:
        """The bytes of each of an incident's dumps, by rank."""
        with contextlib.suppress(OSError):
            return {rank: file.stat().st_size for rank, file in dumps_in(self.folder(INCIDENTS, name) / DUMPS).items()}
        return {}

    def append_warning(self, line: bytes) -> None:
        self.append_to_log(WARNINGS, line)

    def append_to_log(self, file: str, line: bytes) -> None:
        """Adds a line to a file of JSON lines. A file that is full is renamed, and replaces the one before it."""
        path = self.root / file
        self._create_folders(self.root)
        for each in (path, path.with_suffix(".jsonl.1")):
            with contextlib.suppress(OSError):  # earlier releases left these readable by all
                if (mode := each.stat().st_mode) & stat.S_IRWXO:
                    each.chmod(stat.S_IMODE(mode) & ~stat.S_IRWXO)
        if path.exists() and path.stat().st_size > min(MAX_LOG_BYTES, self._max_bytes / 8):
            path.replace(path.with_suffix(".jsonl.1"))
        self.append(path, line)

    def append(self, path: Path, line: bytes) -> None:
        self._create_folders(path.parent)
        with open(path, "ab", buffering=0, opener=_open_private) as file:
            size = file.tell()
            if file.write(line) != len(line):
                file.truncate(size)  # a full disk must not leave half a line
                raise OSError("the disk is full")

    def write_index(self, name: str, data: bytes) -> None:
        self._create_folders(self.root / INDEX)
        write_atomically(self.root / INDEX / name, data)

    def remove_drafts(self, kinds: tuple[str, ...]) -> None:
        """Removes the half-written files that a killed process has left."""
        for draft in (x for kind in kinds for x in (self.root / kind).rglob(".draft-*.tmp")):
            with contextlib.suppress(OSError):
                draft.unlink()

    def prune(
        self, now: float, keep: frozenset[str], kinds: tuple[str, ...], remove: Callable[[Path], None] = shutil.rmtree
    ) -> list[str]:
        """Removes folders past the age cap, then the oldest past the size cap. Returns their names."""
        folders = sorted((x for kind in kinds for x in self.folders(kind)), key=lambda x: x.name)
        sizes = {folder: _size(folder) for folder in folders}
        total, removed = sum(sizes.values()), []
        for folder in folders:
            with contextlib.suppress(OSError):
                is_old = now - folder.stat().st_mtime > self._max_age_s
                if folder.name not in keep and (is_old or (total > self._max_bytes and folder is not folders[-1])):
                    remove(folder)
                    total -= sizes[folder]
                    removed.append(folder.name)
        return removed

    def _create_folders(self, folder: Path) -> None:
        """Creates the state folder and those in it down to `folder`. One that exists keeps its mode."""
        path = self.root
        path.mkdir(0o755, parents=True, exist_ok=True)
        for name in folder.relative_to(self.root).parts:
            (path := path / name).mkdir(_FOLDER_MODE, exist_ok=True)

    def ids(self) -> list[str]:
        """Those of all incidents and snapshots."""
        return [folder.name for kind in COORDINATOR_KINDS for folder in self.folders(kind)]

    def folders(self, kind: str) -> Iterator[Path]:
        with contextlib.suppress(OSError):
            yield from (path for path in list((self.root / kind).iterdir()) if ID.fullmatch(path.name))


def _size(folder: Path) -> int:
    total = 0
    for parent, _, files in os.walk(folder):
        for name in files:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
