"""The folder through which the runner, the launcher and the ranks of one job tell each other how it is going."""

import json
import mmap
import time
from pathlib import Path
from typing import Any


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name

    def write(self, name: str, value: object) -> None:
        draft = self.path / f"{name}.draft"
        draft.write_text(json.dumps(value, indent=1))
        draft.rename(self.path / f"{name}.json")

    def read(self, name: str) -> Any:
        """None until it has been written."""
        try:
            return json.loads((self.path / f"{name}.json").read_text())
        except FileNotFoundError:
            return None

    def mark(self, name: str) -> None:
        self.write(name, time.time())

    def make_counters(self, world_size: int) -> None:
        (self.path / "counters").write_bytes(bytes(8 * world_size))

    def map_counters(self) -> memoryview:
        """The operations that each rank has come to. They are mapped, as writing to a file would look like work."""
        with open(self.path / "counters", "r+b") as file:
            return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def read_counters(self) -> bytes:
        return (self.path / "counters").read_bytes()
