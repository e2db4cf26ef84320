"""A dump's entries, read one field at a time. That is much quicker in Python than reading one entry at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, TypeVar

T = TypeVar("T")
Raw = dict[str, Any]


class Entries:
    """The entries of one dump. Those that differ only in their counters and times may share one example.

    `example_of` has an index into `examples` for each entry, or is None if each entry is its own example. `numbers`
    has the fields that the examples do not hold, each as a function that is given the default and returns the column.
    """

    def __init__(
        self,
        examples: Sequence[Raw],
        example_of: Sequence[int] | None = None,
        numbers: Mapping[str, Callable[[Any], list[Any]]] | None = None,
    ) -> None:
        self.examples, self._example_of, self._numbers = examples, example_of, numbers or {}
        self._columns: dict[tuple[str, Any], list[Any]] = {}

    def __len__(self) -> int:
        return len(self.examples if self._example_of is None else self._example_of)

    def column(self, name: str, default: Any = None) -> list[Any]:
        """One field of each entry. The list is shared, so do not change it."""
        if (name, default) not in self._columns:
            read = self._numbers.get(name)
            self._columns[name, default] = read(default) if read else self.spread(self.of_examples(name, default))
        return self._columns[name, default]

    def value(self, entry: int, name: str, default: Any = None) -> Any:
        """One field of one entry."""
        if name in self._numbers:
            return self.column(name, default)[entry]
        return self.examples[entry if self._example_of is None else self._example_of[entry]].get(name, default)

    def of_examples(self, name: str, default: Any = None) -> Iterable[Any]:
        """One field of each example. Of a counter or a time, it shows only whether there is one."""
        return map(dict.get, self.examples, repeat(name), repeat(default))

    def spread(self, values: Iterable[T]) -> list[T]:
        """Turns a value for each example into a value for each entry."""
        listed = list(values)
        if self._example_of is None:
            return listed
        return [listed[example] for example in self._example_of]
