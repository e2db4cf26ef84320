"""A dump's entries, read one field at a time. That is much quicker in Python than reading one entry at a time."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, TypeVar

T = TypeVar("T")
Raw = dict[str, Any]


class Entries:
    """The entries of one dump.

    Work that does not depend on an entry's counters and times is done on `examples`, and then spread to the entries.
    Here each entry is its own example. In `folding.py` many entries share one.
    """

    def __init__(self, examples: Sequence[Raw]) -> None:
        self.examples = examples
        self._columns: dict[tuple[str, Any], list[Any]] = {}

    def __len__(self) -> int:
        return len(self.examples)

    def column(self, name: str, default: Any = None) -> list[Any]:
        """One field of each entry. The list is shared, so do not change it."""
        if (name, default) not in self._columns:
            self._columns[name, default] = self._read_column(name, default)
        return self._columns[name, default]

    def value(self, row: int, name: str, default: Any = None) -> Any:
        """One field of one entry."""
        return self.examples[row].get(name, default)

    def of_examples(self, name: str, default: Any = None) -> Iterable[Any]:
        """One field of each example. Of a counter or a time, it shows only whether there may be one."""
        return map(dict.get, self.examples, repeat(name), repeat(default))

    def spread(self, values: Iterable[T]) -> list[T]:
        """Turns a value for each example into a value for each entry."""
        return list(values)

    def _read_column(self, name: str, default: Any) -> list[Any]:
        return self.spread(self.of_examples(name, default))
