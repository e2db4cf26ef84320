"""How much a thread has done, from the text of its files in /proc."""

from collections.abc import Sequence
from dataclasses import dataclass

BUSY_SHARE = 0.2


@dataclass(frozen=True, slots=True)
class ThreadUsage:
    """The CPU time and the bytes of I/O that a thread has used up to the time `at`."""

    at: float
    active_s: float  # on a CPU or waiting for one, so that a starved thread still counts as busy
    moved_bytes: int

    @classmethod
    def parse(cls, at: float, schedstat: str, io: str) -> "ThreadUsage":
        counts = dict(line.split(": ") for line in io.splitlines())
        moved = sum(int(counts.get(name, 0)) for name in ("rchar", "wchar", "read_bytes"))
        return cls(at, sum(map(int, schedstat.split()[:2])) / 1e9, moved)

    @classmethod
    def total(cls, at: float, usages: Sequence["ThreadUsage"]) -> "ThreadUsage":
        return cls(at, sum(each.active_s for each in usages), sum(each.moved_bytes for each in usages))

    def was_busy_since(self, earlier: "ThreadUsage") -> bool:
        return self.active_s - earlier.active_s > BUSY_SHARE * (self.at - earlier.at)
