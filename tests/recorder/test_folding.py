"""The quick ways to read dumps give what the plain ways give."""

import pickle
import random
import subprocess
import sys

import pytest

from stallwatch.diagnosis import diagnose
from stallwatch.postmortem.analysis import analyze_folder
from stallwatch.recorder.decode import BadDump, decode
from stallwatch.recorder.export import export, pickle_as_torch_does
from stallwatch.recorder.folding import decode_folded
from stallwatch.recorder.table import tabulate
from tests.support.dumps import dump, entry, load_folder
from tests.support.made_up_dumps import pickle_like_torch, random_dump


def table_or_error(*decoded):
    try:
        return tabulate(*decoded)
    except BadDump:
        return "refused"


def is_folded_rightly(data):
    """Whether it was folded. If it was, it must be the dump that the unpickler gives, field by field."""
    if (folded := decode_folded(data)) is None:
        return False
    whole, (header, entries) = decode(data), folded
    assert table_or_error(*folded) == table_or_error(whole)
    assert {**header, "entries": None} == {**whole, "entries": None}
    assert header["entries"][-1]["record_id"] == whole["entries"][-1].get("record_id", -1)
    for name in {name for each in whole["entries"] for name in each}:
        assert repr(entries.column(name, "absent")) == repr([each.get(name, "absent") for each in whole["entries"]])
    return True


def test_random_dumps_read_the_same_folded_and_whole():
    folded = [is_folded_rightly(pickle_like_torch(random_dump(random.Random(seed)))) for seed in range(20)]
    assert sum(folded) >= 15


def test_a_damaged_dump_reads_the_same_or_is_left_to_the_plain_way():
    chance, folded = random.Random(0), 0
    entries = [entry(seq, line=seq % 2 + 1, time_created_ns=seq << 40) for seq in range(300, 360)]
    for each in entries[2:]:
        each["frames"] = entries[each["record_id"] % 2]["frames"]
    sound = pickle_like_torch(dump(entries, {"0": range(2)}))
    for _ in range(600):
        data, at = bytearray(sound), chance.randrange(len(sound))
        # Opcodes that are valid anywhere do the most harm: define anew, refer, pop, copy, and end an entry.
        damage = chance.choice([b"q%c" % chance.randrange(45), b"h%c" % chance.randrange(45), b"0", b"2", b"u}(", b""])
        data[at : at + chance.randrange(3)] = damage or bytes([chance.randrange(45)])
        folded += is_folded_rightly(bytes(data))
    assert 50 < folded < 600


def test_equal_bytes_are_read_anew_after_a_string_is_defined_again():
    entries = [entry(seq, time_created_ns=seq << 40) for seq in range(300, 400)]
    entries[50]["thread_name"] = "nccl:broadcast"
    data = pickle_like_torch(dump(entries, {"0": range(2)}))
    old, new = (data.index(name) + len(name) + 1 for name in (b"nccl:all_reduce", b"nccl:broadcast"))
    data = data[:new] + data[old : old + 1] + data[new + 1 :]
    assert is_folded_rightly(data)
    assert [call[0] for call in tabulate(*decode_folded(data))["calls"]] == ["all_reduce", "broadcast"]


def test_an_exported_dump_is_the_same_data_and_can_be_folded():
    made = random_dump(random.Random(1), entries=1200)  # Python's pickler breaks a list after 1,000 items
    assert pickle.loads(pickle_as_torch_does(made)) == made
    backend = made["entries"][0]["profiling_name"].partition(":")[0]
    groups = [(name, backend, "", [(0, 4, 1)]) for name in made["pg_config"]]
    assert is_folded_rightly(export([decode(pickle_like_torch(made))], groups, {}))


@pytest.mark.parametrize("seed", range(4))
def test_the_verdict_needs_no_times(tmp_path, seed):
    chance = random.Random(seed)
    for rank in range(4):
        own = random_dump(random.Random(seed), entries=120)
        for each in own["entries"]:
            each["time_created_ns"] += chance.randrange(1000)
        if rank == 2:
            del own["entries"][-chance.randrange(1, 5) :]
            own["entries"][chance.randrange(100)]["input_dtypes"] = ["Half"]
        (tmp_path / f"trace_{rank}").write_bytes(pickle_like_torch(own))
    loaded = load_folder(tmp_path)
    assert loaded.untimed.ranks[0].entries is loaded.untimed.ranks[3].entries
    assert loaded.evidence.ranks[0].entries != loaded.evidence.ranks[3].entries
    assert diagnose(loaded.untimed) == diagnose(loaded.evidence)


def test_a_mismatch_early_in_a_full_buffer_is_found(tmp_path):
    for rank in range(3):
        entries = [
            entry(seq, size=(8 if (rank, seq) == (1, 305) else 4,), time_created_ns=(1 << 60) + seq + rank)
            for seq in range(300, 2300)
        ]
        data = pickle_like_torch(dump(entries, {"0": range(3)}))
        assert len(decode_folded(data)[1].examples) < 10
        (tmp_path / f"trace_{rank}").write_bytes(data)
    analysis = analyze_folder(tmp_path)
    assert (analysis.record.cause, analysis.record.culprit_ranks, analysis.record.collective) == ("mismatch", (1,), 305)
    assert analysis.evidence.ranks[2].entries[0].created_ns == (1 << 60) + 302


@pytest.mark.slow
def test_what_torch_writes_can_be_folded():
    job = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for step in range(400):
    dist.all_reduce(torch.ones(step % 3 + 1))
sys.stdout.buffer.write(torch._C._distributed_c10d._dump_fr_trace())
"""
    data = subprocess.check_output([sys.executable, "-c", job])
    assert is_folded_rightly(data[data.index(b"\x80\x02") :])
