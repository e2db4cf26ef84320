"""File descriptors that stay harmless if the job closes them, as `os.closerange` does.

The kernel then gives their numbers to the job's next files, which the hook must not read, write or close. So the hook
uses high numbers, which the job reaches last, and checks before each use that a number is still its own.
"""

import asyncio
import errno
import fcntl
import os
import resource
import selectors
import socket
from typing import Any

_HIGHEST = 8192  # the kernel's table of a process grows with its highest number
_ROOM = 64


class OwnSocket(socket.socket):
    """A non-blocking socket with a high number. Once the job has closed it, every use raises OSError."""

    def __init__(self, original: socket.socket, number: int | None = None) -> None:
        """Takes the place of `original`, at the lowest free number from `number`."""
        if number is None:
            number = max(3, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _HIGHEST) - _ROOM)
        with original:
            super().__init__(fileno=fcntl.fcntl(original, fcntl.F_DUPFD_CLOEXEC, number))
        self._identity = self._identity_now()
        self.setblocking(False)

    @property
    def is_lost(self) -> bool:
        return self._identity_now() != self._identity

    def recv(self, *arguments: Any) -> bytes:
        self._check()
        return super().recv(*arguments)

    def send(self, *arguments: Any) -> int:
        self._check()
        return super().send(*arguments)

    def sendmsg(self, *arguments: Any) -> int:
        self._check()
        return super().sendmsg(*arguments)

    def close(self) -> None:
        if self.is_lost:
            self.detach()
        super().close()

    def __del__(self) -> None:
        if hasattr(self, "_identity"):
            self.close()

    def _check(self) -> None:
        if self.is_lost:
            raise OSError(errno.EBADF, "the job has closed this descriptor")

    def _identity_now(self) -> tuple[int, int] | None:
        try:
            found = os.fstat(self.fileno())
        except OSError:
            return None
        return found.st_dev, found.st_ino


def own_socket_pair(second_number: int | None = None) -> tuple[OwnSocket, OwnSocket]:
    first, second = socket.socketpair()
    with first:
        own_second = OwnSocket(second, second_number)
        return OwnSocket(first), own_second


class OwnEventLoop(asyncio.SelectorEventLoop):
    """An event loop whose only descriptors are `OwnSocket`s. It uses poll, because epoll would be one more."""

    def __init__(self, selector: selectors.PollSelector | None = None) -> None:
        super().__init__(selector or selectors.PollSelector())

    async def create_unix_connection(self, protocol_factory: Any, path: Any = None, **keywords: Any) -> Any:
        connection = OwnSocket(socket.socket(socket.AF_UNIX))
        try:
            connection.connect(path)  # a Unix socket connects at once, or not at all
        except OSError:
            connection.close()
            raise
        return await super().create_unix_connection(protocol_factory, sock=connection, **keywords)

    # asyncio calls the next two for the pair of sockets through which other threads wake the loop.
    def _make_self_pipe(self) -> None:
        self._ssock, self._csock = own_socket_pair()
        self._add_reader(self._ssock.fileno(), self._read_from_self)  # type: ignore[attr-defined]

    def _read_from_self(self) -> None:
        if self._ssock.is_lost or self._csock.is_lost:
            self.remove_reader(self._ssock.fileno())
            self._ssock.close()
            self._csock.close()
            self._make_self_pipe()
        else:
            super()._read_from_self()  # type: ignore[misc]
