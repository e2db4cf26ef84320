"""Finds data loaders that have more batches on some ranks than on others. Such a job hangs at the end of the epoch."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from stallwatch.model.cluster import RankStatus
from stallwatch.model.ranks import name_ranks

MAX_LINES = 64
MAX_LENGTHS_SHOWN = 4


class UnevenLoaderFinder:
    """Compares the loaders that all ranks iterate over on the same line of code. It warns once for each line."""

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def observe(self, statuses: Mapping[int, RankStatus]) -> Iterator[tuple[int, str]]:
        """Yields a rank that differs from most others, and the warning's message."""
        lengths: dict[tuple[str, int], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, status in statuses.items():
            if status.loader and status.loader.site not in self._reported:
                lengths[status.loader.site, status.loader.number][status.loader.length].append(rank)
        for (line, _), ranks_by_length in lengths.items():
            is_on_all_ranks = sum(map(len, ranks_by_length.values())) == len(statuses)
            if len(ranks_by_length) > 1 and is_on_all_ranks and len(self._reported) < MAX_LINES:
                self._reported.add(line)
                rarest = sorted(ranks_by_length.items(), key=lambda item: (len(item[1]), item[0]))[:MAX_LENGTHS_SHOWN]
                counts = "; ".join(f"{length:,} batches on {name_ranks(ranks)}" for length, ranks in rarest)
                message = (
                    f"The data loaders at {line} differ in length: {counts}. Unless the loop handles that, the job "
                    "will hang at the end of the epoch."
                )
                yield rarest[0][1][0], message
