"""Reads saved dumps as evidence. The job need not have run under stallwatch."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO

from stallwatch.model.backends import GLOO, LEGACY_NCCL
from stallwatch.model.collectives import DEFAULT_GROUP, Group, GroupState
from stallwatch.model.evidence import Evidence, RankEvidence
from stallwatch.model.ranks import Members
from stallwatch.recorder.attempts import choose_attempt
from stallwatch.recorder.decode import MAX_DUMP_BYTES, BadDump
from stallwatch.recorder.dialects.rows import CALL, DURATION_NS, GROUP, POSITION, STACK, STATE
from stallwatch.recorder.file_ranks import FileRanks, find_ranks
from stallwatch.recorder.reader import DumpReaders
from stallwatch.recorder.recording import RecordedLane, Recording, UntimedEntries, build_recording, groups_in
from stallwatch.recorder.saved import SavedDump
from stallwatch.recorder.table import Table

_TOO_LARGE = f"it is larger than {MAX_DUMP_BYTES >> 20} MB"
_OTHER_RUN = "it seems to be from another run, because other files cover the same ranks"


@dataclass(frozen=True)
class LoadedDumps:
    """The evidence in a set of dumps, and the files that were not used."""

    untimed: Evidence  # its entries lack their times, and it has no ranks if no file could be used
    skipped: Mapping[str, str]  # file name -> why
    names: tuple[str, ...] = ()  # of the files that were used
    notes: tuple[str, ...] = ()  # on how the files were read
    are_ranks_guessed: bool = False
    recordings: Mapping[int, Callable[[], Recording]] = field(default_factory=dict)  # make the entries with times

    @property
    def evidence(self) -> Evidence:
        return self.with_times(self.untimed)

    def with_times(self, evidence: Evidence) -> Evidence:
        """Evidence that was made from `untimed`, with the times put back. That takes longer than a diagnosis."""
        timed = {rank: replace(evidence.ranks[rank], entries=make().entries) for rank, make in self.recordings.items()}
        return replace(evidence, ranks={**evidence.ranks, **timed})


def list_skipped(skipped: Mapping[str, str]) -> str:
    """The first few skipped files, to end an error message with."""
    return "".join(f"\n  {name}: {why}" for name, why in list(skipped.items())[:10])


class DumpLoader:
    """Decodes dumps in worker processes as they are added, and then picks and numbers those of one attempt."""

    def __init__(self, readers: DumpReaders | None = None) -> None:
        self._readers = readers or DumpReaders()
        self._pool = ThreadPoolExecutor(len(self._readers))
        self._pending: deque[tuple[str, float, Future[Table]]] = deque()
        self._dumps: list[SavedDump] = []
        self._columns: dict[bytes, bytes] = {}  # most ranks have the same, so each is kept once
        self._unreadable: dict[str, str] = {}

    def __enter__(self) -> "DumpLoader":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._readers.close()

    def add(self, name: str, file: IO[bytes], size: int, modified_s: float) -> None:
        """Reads a file, whose `size` is 0 if not known. It waits while the workers are behind, to bound the memory."""
        if size > MAX_DUMP_BYTES:
            self.skip(name, _TOO_LARGE)
            return
        data = file.read(size + 1)  # asking for the limit would set that much memory aside each time
        if len(data) > size:
            data += file.read(MAX_DUMP_BYTES - size)
        if len(data) > MAX_DUMP_BYTES:
            self.skip(name, _TOO_LARGE)
            return
        self._pending.append((name, modified_s, self._pool.submit(self._tabulate, data)))
        self._collect(leave=len(self._readers))

    def skip(self, name: str, why: str) -> None:
        """Notes a file that cannot be read. If its name is that of a dump, its rank is unknown and not absent."""
        self._unreadable[name] = why

    def finish(self) -> LoadedDumps:
        self._collect(leave=0)
        choice = choose_attempt(self._dumps)
        reading = find_ranks(choice.dumps)
        skipped = {**self._unreadable, **{dump.name: why for dump, why in choice.left_out.items()}}
        unplaced = [dump for dump in choice.dumps if dump not in reading.ranks]
        skipped.update({dump.name: _why_no_rank(dump, reading) for dump in unplaced})
        chosen = _one_for_each_rank(reading, choice.left_out, skipped)
        if not chosen:
            return LoadedDumps(Evidence(0, {}), skipped)
        # A damaged file counts as a dump if its name is like that of one, or holds the number of a missing rank.
        patterns = {number.before for dump in chosen.values() if (number := reading.number_in(dump.name))}
        damaged = [number for name in self._unreadable if (number := reading.number_in(name))]
        damaged = [x for x in damaged if x.value not in chosen or (reading.note and x.before in patterns)]
        highest = max([*chosen, *(x.value for x in damaged if x.before in patterns and x.value <= 2 * len(chosen))])
        world_size = max(dump.world_size for dump in chosen.values()) or highest + 1
        world_size, ranks, recordings = _ranks({rank: dump.table for rank, dump in chosen.items()}, world_size)
        is_complete = not (unplaced or choice.may_be_overwritten or any(x.value <= world_size for x in damaged))
        evidence = Evidence(world_size, ranks, absence_is_evidence=is_complete and _are_gaps_single(ranks, world_size))
        names = tuple(dump.name for dump in chosen.values())
        notes = (reading.note,) if reading.note else ()
        return LoadedDumps(evidence, skipped, names, notes, reading.is_guess, recordings)

    def _tabulate(self, data: bytes) -> Table:
        table = self._readers.tabulate(data)
        rows = table["rows"]
        for column in (GROUP, POSITION, CALL, STATE, STACK, DURATION_NS):
            rows[column] = self._columns.setdefault(rows[column], rows[column])
        return table

    def _collect(self, leave: int) -> None:
        while len(self._pending) > leave:
            name, modified_s, table = self._pending.popleft()
            try:
                self._dumps.append(SavedDump(name, table.result(), modified_s))
            except BadDump as error:
                self.skip(name, str(error))


def _why_no_rank(dump: SavedDump, reading: FileRanks) -> str:
    number = reading.number_in(dump.name)
    if number is None:
        return "its name has no rank number (trace_3 would be rank 3)"
    if dump.groups:
        return f"the number {number.value} in its name is not a rank of the process groups that it lists"
    return f"the number {number.value} in its name is too large for a rank, in a job that left so few dumps"


def _one_for_each_rank(
    reading: FileRanks, other_attempts: Iterable[SavedDump], skipped: dict[str, str]
) -> dict[int, SavedDump]:
    """Files whose names differ only in the rank belong together. Of two such sets that share a rank, one is used."""

    def pattern(dump: SavedDump) -> tuple[str, str]:
        number = reading.number_in(dump.name)
        return (number.before, number.after) if number else (dump.name, "")

    def preference(dumps: list[SavedDump]) -> tuple[float, ...]:
        newest_s = max((dump.span.last_s for dump in dumps if dump.span), default=0.0)
        return len(dumps), newest_s, sum(len(x.table["stacks"]) for x in dumps), max(x.modified_s for x in dumps)

    sets: dict[tuple[str, str], list[SavedDump]] = defaultdict(list)
    for dump in reading.ranks:
        sets[pattern(dump)].append(dump)
    outdated = set(map(pattern, other_attempts))
    chosen: dict[int, SavedDump] = {}
    for key, dumps in sorted(sets.items(), key=lambda item: (preference(item[1]), item[0]), reverse=True):
        is_outdated = key in outdated and not any(dump.span for dump in dumps)
        is_clash = any(reading.ranks[dump] in chosen for dump in dumps)
        for dump in dumps:
            other = chosen.get(rank := reading.ranks[dump])
            if other and pattern(other)[0] == key[0]:
                skipped[dump.name] = f"rank {rank} has another dump, {other.name}"
            elif is_clash or is_outdated:
                skipped[dump.name] = _OTHER_RUN
            else:
                chosen[rank] = dump
    return dict(sorted(chosen.items()))


def _are_gaps_single(ranks: Mapping[int, RankEvidence], world_size: int) -> bool:
    """Whether the ranks without a dump are few, and none are neighbours. A block of them is a host left uncollected."""
    if world_size - len(ranks) > max(1, len(ranks) - 1):
        return False
    return all(rank in ranks or rank + 1 in ranks for rank in range(world_size - 1))


def _ranks(
    tables: Mapping[int, Table], world_size: int
) -> tuple[int, dict[int, RankEvidence], dict[int, Callable[[], Recording]]]:
    """The size of the job, which is at least `world_size`, each rank's untimed evidence, and how to get its times."""
    seen_in: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, table in tables.items():
        world_size = max(world_size, rank + 1)
        for key in {(recorded.name, recorded.backend) for recorded in groups_in(table)}:
            seen_in[key].append(rank)
        for _, runs in table["configs"].values():
            world_size = max([world_size, *(max(range(*run)[0], range(*run)[-1]) + 1 for run in runs)])
    # Gloo's own dumps list no members, so a group's members are taken to be the ranks that used it.
    inferred = {key: Members.of(ranks) for key, ranks in seen_in.items()}
    everyone = Members((range(world_size),))
    backends = dict(sorted(seen_in, key=lambda key: key[1] != GLOO))
    ranks, untimed = {}, UntimedEntries()
    recordings: dict[int, Callable[[], Recording]] = {}
    for rank, table in tables.items():
        groups, indexes = _groups(rank, table, inferred, everyone, backends)
        entries = untimed.of(table, groups, indexes.get)
        ranks[rank] = RankEvidence(rank, groups=tuple(map(GroupState, groups)), entries=entries)
        recordings[rank] = partial(build_recording, [table], groups, indexes.get)
    return world_size, ranks, recordings


def _groups(
    rank: int, table: Table, inferred: Mapping[tuple[str, str], Members], everyone: Members, backends: Mapping[str, str]
) -> tuple[list[Group], dict[RecordedLane, int]]:
    """A rank's groups, and the index of each that its entries name."""

    def group(name: str, backend: str, description: str, timeout_s: float = 0.0) -> Group:
        configured, runs = table["configs"].get(name, ("", ()))
        description = configured or description
        members = Members(tuple(range(*run) for run in runs))
        if rank not in members:
            is_default = description == DEFAULT_GROUP or (name == "0" and not description)
            members = everyone if is_default else inferred.get((name, backend), Members.of([rank]))
        return Group(name, backend, members, description, timeout_s)

    # After destroy_process_group and a new init_process_group, a name is used again with a higher id.
    newest = {
        (recorded.name, recorded.backend): recorded
        for recorded in sorted(groups_in(table), key=lambda recorded: recorded.id)
    }
    groups = [
        group(recorded.name, recorded.backend, recorded.description, recorded.timeout_s) for recorded in newest.values()
    ]
    indexes: dict[RecordedLane, int] = {recorded: index for index, recorded in enumerate(newest.values())}
    used = {name for name, _ in newest}
    groups += [group(name, backends.get(name, LEGACY_NCCL), "") for name in table["configs"] if name not in used]
    return groups, indexes
