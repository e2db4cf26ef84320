"""Reads a folder of dumps as evidence. The job need not have run under stallwatch."""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from stallwatch.model.backends import GLOO, LEGACY_NCCL
from stallwatch.model.collectives import DEFAULT_GROUP, Group, GroupState
from stallwatch.model.evidence import Evidence, RankEvidence
from stallwatch.model.ranks import MAX_WORLD_SIZE, Members
from stallwatch.recorder.decode import MAX_DUMP_BYTES, BadDump
from stallwatch.recorder.reader import DumpReader
from stallwatch.recorder.recording import RecordedLane, build_recording, groups_in
from stallwatch.recorder.table import Table

MAX_WORKERS = 4
_NUMBER = re.compile(r"([0-9]+)")


class NoDumps(Exception):
    """The folder has no readable dump. The message says why each file was skipped."""


@dataclass(frozen=True)
class LoadedFolder:
    """The evidence in a folder, and the files that were not used."""

    evidence: Evidence
    skipped: Mapping[str, str]  # file name -> why


def load_folder(folder: Path, progress: Callable[[int, int], None] = lambda done, total: None) -> LoadedFolder:
    """Reads every dump in a folder. Where a rank has two, the one with more stacks is used."""
    paths = sorted(path for path in folder.iterdir() if path.is_file())
    candidates = _name_ranks(paths)
    skipped = {
        path.name: "its name has no rank number (trace_3 would be rank 3)" for path in paths if path not in candidates
    }
    sets: dict[str, dict[int, tuple[Path, Table]]] = defaultdict(dict)
    for done, (path, table) in enumerate(_read_all(list(candidates)), 1):
        prefix, rank = candidates[path]
        if isinstance(table, str):
            skipped[path.name] = table
        elif rank in sets[prefix] and len(table["stacks"]) <= len(sets[prefix][rank][1]["stacks"]):
            skipped[path.name] = f"rank {rank} has another dump, {sets[prefix][rank][0].name}"
        else:
            if rank in sets[prefix]:
                skipped[sets[prefix][rank][0].name] = f"rank {rank} has another dump, {path.name}"
            sets[prefix][rank] = path, table
        progress(done, len(candidates))
    if not sets:
        reasons = "".join(f"\n  {name}: {why}" for name, why in list(skipped.items())[:10])
        raise NoDumps(f"no Flight Recorder dump in {folder}{reasons}")
    return LoadedFolder(_evidence(_one_job(sets, skipped)), skipped)


def _name_ranks(paths: list[Path]) -> dict[Path, tuple[str, int]]:
    """Each file's prefix and rank, taken from its name: `job7_trace_3` is rank 3.

    The rank is the number after 'rank', or else the last number that differs between files with similar names.
    """
    alike: dict[tuple[str, ...], dict[Path, list[str]]] = defaultdict(dict)
    for path in paths:
        parts = _NUMBER.split(path.name.lower())
        if len(parts) > 1:
            alike[tuple(parts[::2])][path] = parts
    named = {}
    for words, files in alike.items():
        columns = range(2 * len(words) - 3, 0, -2)
        small = [at for at in columns if all(int(parts[at]) < MAX_WORLD_SIZE for parts in files.values())]
        labelled = [at for at in small if words[at // 2].rstrip("_-.= ").endswith("rank")]
        distinct = [at for at in small if len({parts[at] for parts in files.values()}) == len(files)]
        at = next(iter([at for at in labelled if at in distinct] + distinct + labelled), columns[0])
        for path, parts in files.items():
            if int(parts[at]) < MAX_WORLD_SIZE:
                named[path] = "".join(parts[:at]), int(parts[at])
    return dict(sorted(named.items()))


def _one_job(sets: Mapping[str, Mapping[int, tuple[Path, Table]]], skipped: dict[str, str]) -> dict[int, Table]:
    """The tables of one run, from sets of files with the same prefix.

    Prefixes may differ by host, so sets are merged. But two sets with the same rank are from different runs, and mixing
    them would show faults that never happened. The larger set is used, or else the newer.
    """
    tables: dict[int, Table] = {}
    for files in sorted(sets.values(), key=lambda files: (-len(files), -next(iter(files.values()))[0].stat().st_mtime)):
        if tables.keys() & files.keys():
            skipped.update(
                {
                    path.name: "it seems to be from another run, because other files cover the same ranks"
                    for path, _ in files.values()
                }
            )
        else:
            tables.update({rank: table for rank, (_, table) in files.items()})
    return dict(sorted(tables.items()))


def _read_all(paths: list[Path]) -> Iterator[tuple[Path, Table | str]]:
    readers: dict[int, DumpReader] = defaultdict(DumpReader)

    def read(path: Path) -> tuple[Path, Table | str]:
        try:
            if path.stat().st_size > MAX_DUMP_BYTES:
                return path, f"it is larger than {MAX_DUMP_BYTES >> 20} MB"
            return path, readers[threading.get_ident()].tabulate([path.read_bytes()])[0]
        except BadDump as error:
            return path, str(error)
        except OSError as error:
            return path, f"it cannot be read ({error.strerror})"

    pool = ThreadPoolExecutor(min(MAX_WORKERS, len(os.sched_getaffinity(0))))
    try:
        yield from pool.map(read, paths)
    finally:
        pool.shutdown(cancel_futures=True)
        for reader in readers.values():
            reader.close()


def _evidence(tables: dict[int, Table]) -> Evidence:
    seen_in: dict[tuple[str, str], list[int]] = defaultdict(list)
    world_size = max(tables) + 1
    for rank, table in tables.items():
        for key in {(recorded.name, recorded.backend) for recorded in groups_in(table)}:
            seen_in[key].append(rank)
        for _, runs in table["configs"].values():
            world_size = max([world_size, *(max(range(*run)[0], range(*run)[-1]) + 1 for run in runs)])
    # Gloo's own dumps list no members, so a group's members are taken to be the ranks that used it.
    inferred = {key: Members.of(ranks) for key, ranks in seen_in.items()}
    everyone = Members((range(world_size),))
    backends = dict(sorted(seen_in, key=lambda key: key[1] != GLOO))
    ranks = {rank: _rank(rank, tables.pop(rank), inferred, everyone, backends) for rank in list(tables)}
    return Evidence(world_size, ranks)


def _rank(
    rank: int, table: Table, inferred: Mapping[tuple[str, str], Members], everyone: Members, backends: Mapping[str, str]
) -> RankEvidence:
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
    entries = build_recording([table], groups, indexes.get).entries
    return RankEvidence(rank, groups=tuple(map(GroupState, groups)), entries=entries)
