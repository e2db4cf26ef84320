"""The state folder. Files appear whole or not at all, and old ones make room for new ones. Methods block."""

import contextlib
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from stallwatch.model.incident import Document

INCIDENTS, SNAPSHOTS, NODE_DUMPS = "incidents", "snapshots", "node-dumps"
DOCUMENT, PENDING, EVIDENCE, REPORT, WARNINGS = (
    "incident.json",
    "pending.json",
    "evidence.binpb",
    "report.html",
    "warnings.jsonl",
)
DUMPS = "dumps"  # the folder within an incident or a snapshot
_DUMP_PREFIX = "trace_"  # torchfrtrace reads the rank from what follows
_KINDS = (INCIDENTS, SNAPSHOTS, NODE_DUMPS)
MAX_WARNINGS_BYTES = 16 << 20
ID = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{4}")


def new_id(unix_s: float) -> str:
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(unix_s))}-{secrets.token_hex(2)}"


def dump_name(rank: int) -> str:
    return f"{_DUMP_PREFIX}{rank}"


def dumps_in(folder: Path) -> dict[int, Path]:
    """By rank."""
    files = ((file.name.removeprefix(_DUMP_PREFIX), file) for file in folder.glob(f"{_DUMP_PREFIX}*"))
    return {int(rank): file for rank, file in files if rank.isdecimal()}


def write_atomically(path: Path, data: bytes, durable: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def read_document(path: Path) -> Document | None:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) and {"id", "job", "status", "culprits"} <= document.keys() else None


class Store:
    def __init__(self, root: Path, max_bytes: float = float("inf"), max_age_s: float = float("inf")) -> None:
        self.root = root
        self._max_bytes, self._max_age_s = max_bytes, max_age_s

    def folder(self, kind: str, name: str) -> Path:
        if not ID.fullmatch(name):
            raise ValueError(f"{name[:60]!r} is not an incident id")
        return self.root / kind / name

    def write(self, kind: str, name: str, file: str, data: bytes, durable: bool = False) -> None:
        # Reports hold source code, so other users of the node may not read them.
        (self.root / kind).mkdir(mode=0o750, parents=True, exist_ok=True)
        write_atomically(self.folder(kind, name) / file, data, durable)

    def write_dump(self, kind: str, name: str, rank: int, data: bytes) -> None:
        self.write(kind, name, f"{DUMPS}/{dump_name(rank)}", data)

    def write_document(self, kind: str, document: Document, file: str = DOCUMENT) -> None:
        self.write(kind, document["id"], file, json.dumps(document, indent=1).encode() + b"\n", durable=True)

    def documents(self, file: str = DOCUMENT) -> list[Document]:
        """Oldest first. A folder without a readable document is passed over."""
        found = ((folder, read_document(folder / file)) for folder in self._folders(INCIDENTS))
        documents = [document for folder, document in found if document and document["id"] == folder.name]
        return sorted(documents, key=lambda document: (str(document.get("detected_at")), document["id"]))

    def append_warning(self, warning: Document) -> None:
        path = self.root / WARNINGS
        self.root.mkdir(parents=True, exist_ok=True)
        if path.exists() and path.stat().st_size > min(MAX_WARNINGS_BYTES, self._max_bytes / 8):
            path.replace(path.with_suffix(".jsonl.1"))
        line = json.dumps(warning).encode() + b"\n"
        with path.open("ab", buffering=0) as file:
            size = file.tell()
            if file.write(line) != len(line):
                file.truncate(size)  # a full disk must not leave half a line
                raise OSError("the disk is full")

    def remove_drafts(self) -> None:
        """Those that a killed process has left."""
        for draft in (x for kind in _KINDS for x in (self.root / kind).rglob(".draft-*.tmp")):
            with contextlib.suppress(OSError):
                draft.unlink()

    def prune(self, now: float, keep: frozenset[str] = frozenset(), kinds: tuple[str, ...] = _KINDS) -> list[str]:
        """Removes folders past the age cap, then the oldest past the size cap. Returns their names."""
        folders = sorted((x for kind in kinds for x in self._folders(kind)), key=lambda x: x.name)
        sizes = {folder: _size(folder) for folder in folders}
        total, removed = sum(sizes.values()), []
        for folder in folders:
            with contextlib.suppress(OSError):
                is_old = now - folder.stat().st_mtime > self._max_age_s
                if folder.name not in keep and (is_old or (total > self._max_bytes and folder is not folders[-1])):
                    shutil.rmtree(folder)
                    total -= sizes[folder]
                    removed.append(folder.name)
        return removed

    def _folders(self, kind: str) -> Iterator[Path]:
        with contextlib.suppress(OSError):
            yield from (path for path in list((self.root / kind).iterdir()) if ID.fullmatch(path.name))


def _size(folder: Path) -> int:
    total = 0
    for parent, _, files in os.walk(folder):
        for name in files:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
