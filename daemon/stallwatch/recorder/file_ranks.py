"""Works out which rank wrote each dump. A dump does not say, but it lists groups that its rank must be a member of.

Each number in the files' paths is tried as the rank: as it is, counted from 1, and counted anew on each host. The
reading that gives the most ranks, and that the dumps' groups allow, is taken.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stallwatch.model.ranks import MAX_WORLD_SIZE
from stallwatch.recorder.saved import SavedDump

_NUMBER = re.compile(r"(?<![a-z])([a-z]*)([^a-z0-9]{0,3})(?<![0-9])([0-9]+)")
_NODE_NUMBER = re.compile(r"(?:node|host|worker|machine)[-_]?(?:rank[-_]?)?([0-9]{1,6})(?![0-9])")
_MAX_NUMBERS = 8  # the last ones of a path
_MAX_COLUMNS = 32
# Where the dumps list no members, only their count shows that a number is a rank and not a pid or a date.
_MAX_RANKS_PER_FILE = 8
_MAX_LABELLED_RANK = 4096


class Number(NamedTuple):
    """A number in a file's path, with the text on either side of it."""

    before: str
    value: int
    after: str


@dataclass(frozen=True)
class FileRanks:
    """One reading of the files' names."""

    ranks: Mapping[SavedDump, int]  # only those that the contents allow
    column: Hashable = None  # which number of a path was read
    note: str = ""  # how, if it is not simply the rank
    is_guess: bool = False  # other ranks would fit the names and the contents as well

    def number_in(self, name: str) -> Number | None:
        return _numbers(name).get(self.column)


def find_ranks(dumps: Sequence[SavedDump]) -> FileRanks:
    """The best reading. A dump whose groups allow only one rank gets that rank, whatever its name."""
    columns: dict[Hashable, dict[SavedDump, Number]] = defaultdict(dict)
    for dump in dumps:
        for column, number in _numbers(dump.name).items():
            columns[column][dump] = number
    likeliest = sorted(columns, key=lambda column: (not _is_labelled(column), -len(columns[column])))[:_MAX_COLUMNS]
    ways: tuple[Callable[[Hashable, Mapping[SavedDump, Number]], FileRanks], ...] = (_as_it_is, _from_one, _by_host)
    readings = (way(column, columns[column]) for way in ways for column in likeliest)
    best = max(readings, key=lambda reading: len(set(reading.ranks.values())), default=FileRanks({}))
    known = {dump: dump.only_rank for dump in dumps if dump not in best.ranks and dump.only_rank is not None}
    if not known:
        return best
    note = "Where a file's name did not fit its contents, the rank is the only one that is in all of the dump's groups."
    return FileRanks({**best.ranks, **known}, best.column, f"{best.note} {note}".strip(), best.is_guess)


def _numbers(name: str) -> dict[Hashable, Number]:
    """A path's numbers, the last first. Each is listed by the word before it, and by its place from either end."""
    name = name.lower()
    found: dict[Hashable, Number] = {}
    matches = list(_NUMBER.finditer(name))[-_MAX_NUMBERS:]
    words: list[str] = []
    for from_end, match in enumerate(reversed(matches)):
        if len(match[3]) < 20:
            number = Number(name[: match.start(3)], int(match[3]), name[match.end() :])
            word = match[1] or match[2]
            found[word, words.count(word)] = found[-1 - from_end] = found[len(matches) - 1 - from_end] = number
            words.append(word)
    return found


def _is_labelled(column: Hashable) -> bool:
    return isinstance(column, tuple) and column[0].endswith("rank")


def _allowed(column: Hashable, ranks: Mapping[SavedDump, int]) -> dict[SavedDump, int]:
    values = sorted(set(ranks.values()))
    dense = (value for count, value in enumerate(values, 1) if value < _MAX_RANKS_PER_FILE * count)
    limit = max(max(dense, default=-1), _MAX_LABELLED_RANK if _is_labelled(column) else -1)
    return {
        dump: rank
        for dump, rank in ranks.items()
        if dump.may_be(rank) and rank <= (MAX_WORLD_SIZE - 1 if dump.groups else limit)
    }


def _as_it_is(column: Hashable, numbers: Mapping[SavedDump, Number]) -> FileRanks:
    ranks = _allowed(column, {dump: number.value for dump, number in numbers.items()})
    if ranks and min(ranks.values()) == 1 and not any(dump.groups for dump in ranks):
        note = (
            "No file has the number 0, and these dumps do not list the job's ranks. Either rank 0 left no dump, or "
            "the files are numbered from 1 and every rank here is too high by one."
        )
        return FileRanks(ranks, column, note, is_guess=True)
    return FileRanks(ranks, column)


def _from_one(column: Hashable, numbers: Mapping[SavedDump, Number]) -> FileRanks:
    if any(number.value == 0 or not dump.groups for dump, number in numbers.items()):
        return FileRanks({})
    ranks = _allowed(column, {dump: number.value - 1 for dump, number in numbers.items()})
    return FileRanks(ranks, column, "The files are numbered from 1, so the file with the number 1 is rank 0.")


def _by_host(column: Hashable, numbers: Mapping[SavedDump, Number]) -> FileRanks:
    """The number is a local rank, and the text before it stands for the host."""
    hosts: dict[str, dict[SavedDump, int]] = defaultdict(dict)
    for dump, number in sorted(numbers.items(), key=lambda item: _natural_order(item[1].before)):
        hosts[number.before][dump] = number.value
    per_host = max(number.value for number in numbers.values()) + 1
    world_size = max(dump.world_size for dump in numbers)
    node_numbers = [int(found[-1]) for host in hosts if (found := _NODE_NUMBER.findall(host))]
    are_numbered = len(set(node_numbers)) == len(hosts)
    if not world_size:
        are_copies = len({b"".join(dump.table["rows"]) for dump in numbers}) <= per_host
        if per_host > _MAX_RANKS_PER_FILE * len(numbers) or (are_copies and not are_numbered):
            return FileRanks({})
        world_size = per_host * len(hosts)
    if world_size % per_host or per_host * len(hosts) > world_size:
        return FileRanks({})
    count = world_size // per_host
    are_node_ranks = are_numbered and min(node_numbers) == 0 and max(node_numbers) < count
    ranks: dict[SavedDump, int] = {}
    taken: set[int] = set()
    is_guess = False
    for order, local_ranks in enumerate(hosts.values()):
        fitting = _fitting_places(local_ranks, per_host, count)
        first, second = next(fitting, None), next(fitting, None)
        place = first if second is None else node_numbers[order] if are_node_ranks else order
        if place is None or place in taken:
            return FileRanks({})
        taken.add(place)
        is_guess |= second is not None and not are_node_ranks
        ranks.update({dump: place * per_host + local for dump, local in local_ranks.items()})
    note = f"The files are numbered anew on each host, so they were read as local ranks, {per_host} to a host."
    if is_guess:
        note += " The dumps do not show the order of the hosts. It was taken from their names, and may be wrong."
    return FileRanks({dump: rank for dump, rank in ranks.items() if dump.may_be(rank)}, column, note, is_guess)


def _fitting_places(local_ranks: Mapping[SavedDump, int], per_host: int, count: int) -> Iterator[int]:
    """The places in the order of hosts that the contents of one host's dumps allow."""
    narrowest = min((dump.groups[0] for dump in local_ranks if dump.groups), key=len, default=range(count * per_host))
    tried = set()
    for place in (rank // per_host for rank in narrowest):
        if place not in tried and all(dump.may_be(place * per_host + local) for dump, local in local_ranks.items()):
            yield place
        tried.add(place)


def _natural_order(text: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), text)
