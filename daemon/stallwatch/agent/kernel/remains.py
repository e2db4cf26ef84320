"""What can still be read about a rank after it has died: its last call on gloo, and its cgroup's memory events."""

import contextlib
import os
import re

from stallwatch.agent.kernel.held import HeldDescriptor
from stallwatch.model import last_call
from stallwatch.runtime.proc import read_text


class MemoryEvents:
    """Counts the processes of a rank's cgroup that the kernel has killed for lack of memory."""

    def __init__(self, cgroups: str, root: str = "/sys/fs/cgroup") -> None:
        """`cgroups` is the text of /proc/<pid>/cgroup. A cgroup outside the agent's own namespace cannot be read."""
        paths = dict(re.findall(r"^\d+:(memory|):(/(?!\.\.).*)$", cgroups, re.MULTILINE))
        if "memory" in paths:
            self._path = f"{root}/memory{paths['memory']}/memory.oom_control"
        else:
            self._path = f"{root}{paths['']}/memory.events" if "" in paths else ""
        self._at_start = self._latest = self._read()

    def kills(self) -> int | None:
        """Since this object was made, or None if that is not known. A cgroup that is gone keeps its last count."""
        if self._at_start is None:
            return None
        if (count := self._read()) is None:
            return ((self._latest or 0) - self._at_start) or None
        self._latest = count
        return count - self._at_start

    def _read(self) -> int | None:
        found = re.search(r"^oom_kill (\d+)", read_text(self._path) if self._path else "", re.MULTILINE)
        return int(found[1]) if found else None


class LastCallMemory(HeldDescriptor):
    """The memory in which a hook keeps its rank's latest call. The descriptor is untrusted, so it is checked."""

    def __init__(self, descriptor_path: str) -> None:
        with contextlib.suppress(OSError):
            self._descriptor = os.open(descriptor_path, os.O_PATH | os.O_CLOEXEC)
            if os.readlink(f"/proc/self/fd/{self._descriptor}") != f"/memfd:{last_call.MEMORY_NAME} (deleted)":
                self.close()

    def read(self) -> last_call.LastCall | None:
        try:
            with open(f"/proc/self/fd/{self._descriptor}", "rb") as memory:
                return last_call.parse(memory.read(last_call.SIZE))
        except OSError:
            return None
