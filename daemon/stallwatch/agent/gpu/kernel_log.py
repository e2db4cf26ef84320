"""Reads the kernel log and finds the NVIDIA driver's error lines (Xids)."""

import os
import stat

from stallwatch.model.driver_lines import MAX_LINE_BYTES, DriverLine, parse

MAX_READS = 256  # in one poll, so that a poll ends even while the log is flooded


class KernelLog:
    """A reader of new lines in /dev/kmsg or a text file.

    It skips earlier lines, because their age is not reliably known.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._partial = b""
        self._fd = self._open()
        if not stat.S_ISFIFO(os.fstat(self._fd).st_mode):
            try:
                os.lseek(self._fd, 0, os.SEEK_END)
            except OSError:
                self.close()
                raise

    def poll(self) -> list[DriverLine]:
        """Returns the driver's lines since the last poll, without waiting for more."""
        found = []
        for _ in range(MAX_READS):
            try:
                chunk = os.read(self._fd, MAX_LINE_BYTES)
            except BlockingIOError:
                break
            except BrokenPipeError:  # the kernel overwrote records before we read them
                continue
            if not chunk:
                self._follow_rotation()
                break
            *lines, partial = (self._partial + chunk).split(b"\n")
            self._partial = partial[:MAX_LINE_BYTES]
            ours = (line for line in lines if b"NVRM: " in line or b"SXid" in line)
            found += [parsed for line in ours if (parsed := parse(line.decode(errors="replace")))]
        return found

    def close(self) -> None:
        os.close(self._fd)

    def _open(self) -> int:
        fd = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            os.close(fd)
            raise IsADirectoryError(f"{self._path} is a folder")
        return fd

    def _follow_rotation(self) -> None:
        """Opens the file again if log rotation has replaced or truncated it."""
        opened = os.fstat(self._fd)
        try:
            named = os.stat(self._path)
        except FileNotFoundError:  # between the rename and the new file
            return
        replaced = not os.path.samestat(opened, named)
        if stat.S_ISREG(named.st_mode) and (replaced or named.st_size < os.lseek(self._fd, 0, os.SEEK_CUR)):
            fd = self._open()
            self.close()
            self._fd, self._partial = fd, b""
