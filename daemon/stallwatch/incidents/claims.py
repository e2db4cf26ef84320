"""Tells whether some process still looks after an incident, in a state folder that several `stallwatch run` share.

The process holds a lock on the incident's folder while the job lives. The kernel drops it if the process is killed.
"""

import contextlib
import fcntl
import os

from stallwatch.incidents.files import INCIDENTS, Store

MAX_CLAIMS = 64  # each takes a descriptor, and `run` needs only a few


class Claims:
    """The locks of this process. Its methods block on the disk."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._descriptors: dict[str, int] = {}

    def take(self, name: str) -> bool:
        """False if another process holds it, or if the file system has no such locks."""
        if len(self._descriptors) >= MAX_CLAIMS:
            return False
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            descriptor = os.open(self._store.folder(INCIDENTS, name), os.O_RDONLY | os.O_DIRECTORY)
            on_failure.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._descriptors[name] = descriptor
            on_failure.pop_all()
            return True
        return False

    def release(self, name: str) -> None:
        if name in self._descriptors:
            os.close(self._descriptors.pop(name))

    def release_all(self) -> None:
        for name in list(self._descriptors):
            self.release(name)
