"""Lists of ranks, kept and printed as ranges."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

MAX_WORLD_SIZE = 1 << 20
MAX_PRINTED_RANGES = 12


@dataclass(frozen=True, slots=True)
class Members:
    """The global ranks of a group, in the group's order. They are kept as ranges, since a group can be huge."""

    runs: tuple[range, ...] = ()

    @classmethod
    def of(cls, ranks: Iterable[int]) -> "Members":
        runs: list[range] = []
        start = step = count = 0
        for rank in ranks:
            if count == 1 and rank != start:
                step = rank - start
            if count and rank == start + count * step:
                count += 1
                continue
            if count:
                runs.append(range(start, start + count * step, step))
            start, step, count = rank, 1, 1
        if count:
            runs.append(range(start, start + count * step, step))
        return cls(tuple(runs))

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.runs)

    def __len__(self) -> int:
        return sum(map(len, self.runs))

    def __contains__(self, rank: object) -> bool:
        return any(rank in run for run in self.runs)

    def global_rank(self, group_rank: int) -> int | None:
        for run in self.runs:
            if 0 <= group_rank < len(run):
                return run[group_rank]
            group_rank -= len(run)
        return None


def rank_ranges(ranks: Iterable[int], limit: int = MAX_PRINTED_RANGES) -> str:
    """Ranks as text, such as '0, 2-5'."""
    ordered, start = sorted(set(ranks)), 0
    spans: list[str] = []
    while start < len(ordered) and len(spans) < limit:
        # Within a range, a rank less its index stays the same. A search finds its end without visiting each rank.
        end = bisect_right(range(len(ordered)), ordered[start] - start, start, key=lambda at: ordered[at] - at)
        spans.append(str(ordered[start]) if end == start + 1 else f"{ordered[start]}-{ordered[end - 1]}")
        start = end
    text, hidden = ", ".join(spans), len(ordered) - start
    return f"{text} and {hidden:,} more" if hidden else text


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as 'rank 3' or 'ranks 0-2'."""
    distinct = set(ranks)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {rank_ranges(distinct)}"
