"""The zip of an incident's or a snapshot's folder, made piece by piece so that its size costs no memory."""

import contextlib
import io
import os
import zipfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

CHUNK_BYTES = 1 << 20


class _Pieces(io.RawIOBase):
    """Holds what `zipfile` has written until it is taken."""

    def __init__(self) -> None:
        self._data = bytearray()

    def write(self, data: Any) -> int:
        self._data += data
        return len(data)

    def take(self) -> bytes:
        data, self._data = bytes(self._data), bytearray()
        return data


def zip_pieces(folder: Path) -> Generator[bytes, None, None]:
    """The files are under the folder's name. Links are left out, since they may lead anywhere. Raises OSError."""
    pieces = _Pieces()
    with zipfile.ZipFile(pieces, "w") as archive:
        for parent, _, names in sorted(os.walk(folder)):
            for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
                if path.is_symlink() or not path.is_file():
                    continue
                with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                    info = zipfile.ZipInfo.from_file(path, path.relative_to(folder.parent), strict_timestamps=False)
                    info.compress_type = zipfile.ZIP_DEFLATED
                    with archive.open(info, "w") as member:
                        while chunk := file.read(CHUNK_BYTES):
                            member.write(chunk)
                            yield pieces.take()
    yield pieces.take()
