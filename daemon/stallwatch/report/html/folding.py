"""Merges ranks that look alike and cuts long lists, so that the page stays small for any job."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Some(Generic[T]):
    """A shortened list: the items that are shown, and the number that are not."""

    shown: Sequence[T]
    hidden: int = 0

    def __bool__(self) -> bool:
        return bool(self.shown)


class Ranks(NamedTuple):
    """Ranks that share a row. Culprits never share one with other ranks."""

    numbers: Sequence[int]
    blamed: bool


def first(items: Sequence[T], limit: int) -> Some[T]:
    return Some(items[:limit], max(0, len(items) - limit))


def fold(pairs: Iterable[tuple[int, K]], culprits: Collection[int], limit: int) -> Some[tuple[Ranks, K]]:
    """Merges ranks with equal keys into one row each, and keeps at most `limit` rows, the culprits' first."""
    alike: dict[tuple[bool, K], list[int]] = {}
    for rank, key in pairs:
        alike.setdefault((rank in culprits, key), []).append(rank)
    rows = [(Ranks(sorted(set(ranks)), blamed), key) for (blamed, key), ranks in alike.items()]
    rows.sort(key=lambda row: (-len(row[0].numbers), row[0].numbers[0]))
    blamed_rows = [row for row in rows if row[0].blamed]
    other_rows = [row for row in rows if not row[0].blamed]
    # However many culprits there are, keep some of their peers to compare them with.
    kept = blamed_rows[: limit - min(len(other_rows), limit // 3)]
    kept += other_rows[: limit - len(kept)]
    kept.sort(key=lambda row: (not row[0].blamed, row[0].numbers[0]))
    return Some(kept, len(rows) - len(kept))
