"""Opens the files in whatever the user gave: files, nested folders, compressed files and archives.

Nothing is unpacked under its own name, so no name in an archive can lead outside it.
"""

import bz2
import gzip
import io
import lzma
import os
import stat
import sys
import tarfile
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

STANDARD_INPUT = Path("-")
MAX_FILES = 200_000
MAX_FOLDER_DEPTH = 16
MAX_LAYERS = 4  # of archives and compression: a tar.gz of gzipped logs has three
MAX_UNPACKED_BYTES = 32 << 30
MAX_RATIO = 500  # of unpacked to packed bytes, beyond the first FREE_BYTES
FREE_BYTES = 256 << 20
MAX_SPOOLED_BYTES = 2 << 30  # of a zip that has to be copied to a temporary file, as it is read from its end
HEAD_BYTES = 4096

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_UNSUPPORTED = {b"\x28\xb5\x2f\xfd": "zstd", b"7z\xbc\xaf": "7-Zip", b"Rar!\x1a": "RAR", b"\x04\x22\x4d\x18": "lz4"}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, UnicodeError)
_MAX_TAR_HEADER_BYTES = 1 << 20


class TooLarge(Exception):
    """The input as a whole is past a limit. The message says which."""


@dataclass(frozen=True)
class Input:
    """One open file that is neither an archive nor compressed."""

    name: str
    stream: IO[bytes]
    head: bytes  # its first bytes, which `stream` also gives
    size: int  # 0 if not known
    modified_s: float


class _Counted(io.RawIOBase):
    """A stream that shows its first bytes before it is read, and reports how much is read."""

    def __init__(self, stream: IO[bytes], count: Callable[[int], None]) -> None:
        self._stream, self._count = stream, count
        self.head = self._unread = stream.read(HEAD_BYTES)
        count(len(self.head))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._unread:
            data, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        else:
            # Unlike read, read1 gives what it has before it fails at the damaged part of a compressed file.
            data = getattr(self._stream, "read1", self._stream.read)(len(buffer))
            self._count(len(data))
        buffer[: len(data)] = data
        return len(data)


class _TarMember(tarfile.TarInfo):
    """Refuses a header so large that it would fill the memory, as tarfile reads one whole."""

    @classmethod
    def frombuf(cls, *arguments: Any) -> "_TarMember":
        member = super().frombuf(*arguments)
        if not member.isfile() and member.size > _MAX_TAR_HEADER_BYTES:
            raise tarfile.ReadError("a header is too large")
        return member


def files_below(folder: Path, on_error: Callable[[Path, str], None], depth: int = 0) -> Iterator[Path]:
    """Everything in a folder and its subfolders, in order. Hidden folders and links to folders are not entered."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        on_error(folder, f"it cannot be read ({error.strerror})")
        return
    for entry in entries:
        if not entry.is_dir(follow_symlinks=False):
            yield Path(entry.path)
        elif depth >= MAX_FOLDER_DEPTH:
            on_error(Path(entry.path), f"it is more than {MAX_FOLDER_DEPTH} folders deep")
        elif not entry.name.startswith("."):
            yield from files_below(Path(entry.path), on_error, depth + 1)


class InputReader:
    """Calls `use` with each file, and `skip` with the name of each that cannot be read and the reason."""

    def __init__(
        self, use: Callable[[Input], None], skip: Callable[[str, str], None], progress: Callable[[int, int], None]
    ) -> None:
        self._use, self._skip, self._progress = use, skip, progress
        self._files = self._read_bytes = self._unpacked_bytes = self._zipped_bytes = 0
        self._seen: set[tuple[int, int]] = set()

    def read(self, path: Path, name: str) -> None:
        """Reads a path that the user gave. The names of its files start with `name`. Raises TooLarge."""
        if path == STANDARD_INPUT:
            self._open(name, lambda: open(sys.stdin.fileno(), "rb", closefd=False))  # noqa: SIM115
        elif not path.is_dir():
            self._file(path, name, is_given=True)
        else:

            def name_of(file: Path) -> str:
                return str(Path(name, file.relative_to(path)))

            for file in files_below(path, lambda folder, why: self._skip(name_of(folder), why)):
                self._file(file, name_of(file), is_given=False)

    def _file(self, path: Path, name: str, is_given: bool) -> None:
        try:
            state = path.stat()
        except OSError as error:
            self._skip(name, f"it cannot be read ({error.strerror})")
            return
        if stat.S_ISDIR(state.st_mode):
            self._skip(name, "it is a link to a folder, which is read only if you give it as a path of its own")
        elif not (stat.S_ISREG(state.st_mode) or (is_given and stat.S_ISFIFO(state.st_mode))):
            self._skip(name, "it is not a regular file")
        elif not (is_given and (state.st_dev, state.st_ino) in self._seen):
            self._seen.add((state.st_dev, state.st_ino))
            self._open(name, lambda: path.open("rb"), state.st_size, state.st_mtime)

    def _open(
        self, name: str, opener: Callable[[], Any], size: int = 0, modified_s: float = 0.0, layers: int = 0
    ) -> None:
        self._files += 1
        if self._files > MAX_FILES:
            raise TooLarge(f"there are more than {MAX_FILES:,} files. Give only those of the failed job.")
        try:
            with opener() as file:
                self._unpack(name, file, size, modified_s, layers)
        except _DAMAGE as error:
            cause = getattr(error, "strerror", None)
            self._skip(name, f"it cannot be read ({cause})" if cause else f"it is truncated or damaged ({error})"[:200])

    def _unpack(self, name: str, file: IO[bytes], size: int, modified_s: float, layers: int) -> None:
        counted = _Counted(file, self._count_unpacked if layers else self._count_read)
        head, stream = counted.head, io.BufferedReader(counted, 1 << 16)
        decompress = next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None)
        is_zip, is_tar = head.startswith((b"PK\3\4", b"PK\5\6")), head[257:263] in (b"ustar\0", b"ustar ")
        if packer := next((packer for magic, packer in _UNSUPPORTED.items() if head.startswith(magic)), None):
            self._skip(name, f"it is packed with {packer}, which is not supported. Unpack it first.")
        elif not (decompress or is_zip or is_tar):
            self._use(Input(name, stream, head, size, modified_s))
        elif is_zip and b"/data.pklFB" in head[:512]:  # the first entry of every zip that torch.save writes
            self._skip(name, "it is a checkpoint")
        elif layers >= MAX_LAYERS:
            self._skip(name, f"it is inside more than {MAX_LAYERS} layers of archives and compression")
        elif decompress:
            self._files -= 1
            self._open(name, lambda: decompress(stream), 0, modified_s, layers + 1)
        elif is_tar:
            self._tar(name, stream, layers + 1)
        elif layers == 0 and file.seekable():
            self._zipped_bytes += size
            self._zip(name, file, layers + 1)
        else:
            with tempfile.TemporaryFile() as copy:
                while copy.tell() <= MAX_SPOOLED_BYTES and (part := stream.read(1 << 20)):
                    copy.write(part)
                if copy.tell() > MAX_SPOOLED_BYTES:
                    raise TooLarge(f"{name} is a zip of over {MAX_SPOOLED_BYTES >> 30} GB. Give it as a file.")
                self._zip(name, copy, layers + 1)

    def _tar(self, name: str, stream: IO[bytes], layers: int) -> None:
        with tarfile.open(fileobj=stream, mode="r|", tarinfo=_TarMember) as archive:
            for count, member in enumerate(archive):
                if count > MAX_FILES:
                    raise TooLarge(f"{name} has more than {MAX_FILES:,} entries")
                if member.isfile():
                    opener = partial(archive.extractfile, member)
                    self._member(name, member.name, opener, member.size, member.mtime, layers)

    def _zip(self, name: str, file: IO[bytes], layers: int) -> None:
        try:
            with zipfile.ZipFile(file) as archive:
                members = sorted((x for x in archive.infolist() if not x.is_dir()), key=lambda x: x.filename)
                self._check_size(self._unpacked_bytes + sum(x.file_size for x in members))
                for member in members:
                    if member.flag_bits & 1:
                        self._skip(f"{name}/{member.filename}", "it is encrypted")
                    elif member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                        # zipfile unpacks these methods with no bound on memory.
                        self._skip(f"{name}/{member.filename}", "the zip does not use deflate. Unpack it first.")
                    else:
                        modified_s = time.mktime((*member.date_time, 0, 0, -1))
                        opener = partial(archive.open, member)
                        self._member(name, member.filename, opener, member.file_size, modified_s, layers)
        except NotImplementedError as error:
            self._skip(name, f"it is a kind of zip that is not supported ({error})")

    def _member(
        self, archive: str, name: str, opener: Callable[[], Any], size: int, modified_s: float, layers: int
    ) -> None:
        if not name.rpartition("/")[2].startswith("._"):  # macOS adds one such file for each real one
            self._open(f"{archive}/{name.removeprefix('./')[-1000:]}", opener, size, modified_s, layers)

    def _count_read(self, count: int) -> None:
        self._read_bytes += count
        self._progress(self._files, max(self._read_bytes, self._unpacked_bytes))

    def _count_unpacked(self, count: int) -> None:
        self._unpacked_bytes += count
        self._check_size(self._unpacked_bytes)
        self._count_read(0)

    def _check_size(self, unpacked_bytes: int) -> None:
        if unpacked_bytes > MAX_UNPACKED_BYTES:
            raise TooLarge(f"the archives unpack to more than {MAX_UNPACKED_BYTES >> 30} GB. Unpack them first.")
        if unpacked_bytes > FREE_BYTES + MAX_RATIO * (self._read_bytes + self._zipped_bytes):
            raise TooLarge(f"the archives unpack to more than {MAX_RATIO:,} times their size. Unpack them first.")
