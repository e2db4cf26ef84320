"""Dumps as people keep them: under any name, with files that are missing, damaged or left from an earlier attempt."""

import pickle
import shutil

import pytest

from stallwatch.diagnosis import diagnose
from tests.support.dumps import dump, entry, load_folder, write
from tests.support.shared import real_dumps

HOUR_NS = 3600 * 10**9


def judge(folder):
    verdict = diagnose(load_folder(folder).evidence)
    return verdict and (verdict.cause, verdict.culprit_ranks)


def history(calls, world=3, backend="nccl", start_s=0, last="all_reduce", waits=True):
    """One call a second. Gloo's dumps list no members."""
    names = ["all_reduce"] * (calls - 1) + [last]
    entries = [
        entry(n, f"{backend}:{name}", done=n < calls or not waits, time_created_ns=(10**9 + start_s + n) * 10**9)
        for n, name in enumerate(names, 1)
    ]
    return dump(entries, {} if backend == "gloo" else {"0": range(world)})


def with_late_rank(world, late, backend="nccl"):
    return [history(5 if rank == late else 6, world, backend, waits=rank != late) for rank in range(world)]


def put(folder, dumps, name):
    for rank, each in enumerate(dumps):
        (folder / name(rank)).write_bytes(pickle.dumps(each))
    return folder


NAMES = {
    "pid": lambda rank: f"trace_{rank}.{4000 + rank}",
    "pid first": lambda rank: f"{4000 + 7 * rank}-{rank}.pkl",
    "date": lambda rank: f"nccl_trace_{rank}_20260311_0728{10 + rank}",
    "hash": lambda rank: f"trace_{rank}_{rank * 2654435761 % 16**8:08x}",
    "local ranks": lambda rank: f"node{rank // 8}_rank{rank % 8}",
    "hosts": lambda rank: f"{('oak', 'elm')[rank // 8]}_{rank}",
    "local and global": lambda rank: f"rank{rank}_local_rank{rank % 8}",
}


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
@pytest.mark.parametrize("name", NAMES)
def test_the_rank_is_found_in_any_name(tmp_path, name, backend):
    loaded = load_folder(put(tmp_path, with_late_rank(16, 9, backend), NAMES[name]))
    assert (diagnose(loaded.evidence).culprit_ranks, loaded.skipped, loaded.are_ranks_guessed) == ((9,), {}, False)


@pytest.mark.real_dumps
@pytest.mark.parametrize(
    "name",
    [
        *NAMES.values(),
        lambda rank: f"trace_{rank + 1}",
        lambda rank: f"{('oak', 'elm')[rank // 8]}_{rank % 8}",
        lambda rank: f"trace_{rank * 7 % 16}",
        lambda rank: "abcdefghijklmnop"[rank],
    ],
)
def test_the_groups_in_real_dumps_settle_the_rank(tmp_path, name):
    for rank in range(16):
        shutil.copyfile(real_dumps("nvrx_lock_gil_1st") / f"_dump_{rank}", tmp_path / name(rank))
    assert judge(tmp_path) == ("stalled", (9, 14))


def test_numbering_from_one_is_seen_in_the_size_of_the_job(tmp_path):
    assert judge(put(tmp_path, with_late_rank(4, 2), lambda rank: f"trace_{rank + 1}")) == ("stalled", (2,))


@pytest.mark.parametrize(
    ("backend", "name", "why"),
    [
        ("gloo", lambda rank: f"trace_{rank + 1}", "numbered from 1"),
        ("nccl", lambda rank: f"{('oak', 'elm')[rank // 2]}_{rank % 2}", "order of the hosts"),
    ],
)
def test_ranks_that_stay_ambiguous_are_called_a_guess(tmp_path, backend, name, why):
    loaded = load_folder(put(tmp_path, with_late_rank(4, 2, backend), name))
    assert loaded.are_ranks_guessed
    assert why in loaded.notes[0]


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_a_huge_number_in_a_name_does_not_make_a_huge_job(tmp_path, backend):
    loaded = load_folder(write(tmp_path, dict.fromkeys((0, 1048575), history(2, 2, backend))))
    assert loaded.evidence.world_size <= 2
    assert "the number 1048575 in its name" in loaded.skipped["trace_1048575"]


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_copies_of_a_set_are_read_once(tmp_path, backend):
    for name in ("trace_{}_try0", "trace_{}_try1", "backup_{}"):
        write(tmp_path, with_late_rank(4, 2, backend), name)
    assert (judge(tmp_path), load_folder(tmp_path).evidence.world_size) == (("stalled", (2,)), 4)


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
@pytest.mark.parametrize("later_s", [20, 30_000])
def test_a_file_left_by_an_earlier_attempt_proves_no_mismatch(tmp_path, backend, later_s):
    write(tmp_path, [history(6, 3, backend, last="broadcast")] * 3)
    write(tmp_path, dict.fromkeys((0, 2), history(6, 3, backend, later_s)))
    assert judge(tmp_path) == ("stalled", (1,))
    assert "another attempt" in load_folder(tmp_path).skipped["trace_1"]


def test_a_rank_that_began_to_wait_minutes_before_the_others_is_of_the_same_attempt(tmp_path):
    waits = [dump([entry(9, done=False, time_created_ns=HOUR_NS + s * 10**9)], {"0": range(3)}) for s in (0, 500, 500)]
    assert load_folder(write(tmp_path, waits)).skipped == {}


def test_ranks_whose_files_a_later_attempt_replaced_are_not_blamed(tmp_path):
    write(tmp_path, [history(6, 8)] * 8)
    write(tmp_path, {3: history(6, 8, start_s=30_000)})
    assert judge(tmp_path) == ("stalled", ())


@pytest.mark.real_dumps
def test_real_files_from_another_run_are_left_out(tmp_path):
    for rank in range(16):
        name = "nvrx_gpu_error_2nd" if rank in (9, 14) else "nvrx_lock_gil_1st"
        shutil.copyfile(real_dumps(name) / f"_dump_{rank}", tmp_path / f"_dump_{rank}")
    assert (judge(tmp_path), set(load_folder(tmp_path).skipped)) == (("stalled", (9, 14)), {"_dump_9", "_dump_14"})


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("size", [0, 200])
def test_a_damaged_file_is_no_evidence_against_its_rank(tmp_path, backend, rank, size):
    file = write(tmp_path, [history(6, 3, backend)] * 3) / f"trace_{rank}"
    file.write_bytes(file.read_bytes()[:size])
    verdict = diagnose(load_folder(tmp_path).evidence)
    assert (verdict.culprits, verdict.undecided) == ((), True)
    assert f"no readable dump from rank {rank}" in verdict.summary


@pytest.mark.parametrize(("kept", "culprits"), [(range(8), ()), (range(8, 16), (9,)), (range(0, 16, 2), ())])
def test_a_host_whose_files_are_missing_is_not_blamed(tmp_path, kept, culprits):
    dumps = with_late_rank(16, 9)
    assert judge(write(tmp_path, {rank: dumps[rank] for rank in kept})) == ("stalled", culprits)
