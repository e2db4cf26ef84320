import json
import os
import pickle
import random

import pytest

from stallwatch.diagnosis import diagnose
from stallwatch.model.evidence import Exit
from stallwatch.recorder import folder as folders
from stallwatch.recorder.decode import BadDump
from stallwatch.recorder.reader import DumpReader
from tests.recordings.replay import events_of
from tests.support.dumps import dump, entry, load_folder, write

WORLD = {"0": range(3)}


def with_odd_rank(prefix="nccl"):
    return [
        dump([entry(1, f"{prefix}:all_reduce"), entry(2, f"{prefix}:{last}", done=False)], WORLD)
        for last in ("all_reduce", "broadcast", "all_reduce")
    ]


def judge(folder):
    verdict = diagnose(load_folder(folder).evidence)
    return verdict and (verdict.cause, verdict.culprit_ranks)


def entries_of(tmp_path, entries, **options):
    evidence = load_folder(write(tmp_path, [dump(entries, WORLD, **options)])).evidence
    return [(x.call.operation, x.position, x.done) for x in evidence.ranks[0].entries]


@pytest.mark.parametrize("version", ["2.1", "2.4", "2.9", "2.10"])
@pytest.mark.parametrize("prefix", ["nccl", "gloo"])
def test_each_backend_and_version(tmp_path, prefix, version):
    assert judge(write(tmp_path, [{**x, "version": version} for x in with_odd_rank(prefix)])) == ("mismatch", (1,))


def nccl2_dumps(folder, scenario):
    """Each rank's last dump in a recorded run, byte for byte as torch's nccl2 backend wrote it."""
    for _, rank, event in events_of("nccl2", scenario):
        if not isinstance(event, Exit) and event.inspection:
            for raw in event.inspection.dumps:
                if raw.backend == "nccl2":
                    (folder / f"trace_{rank}").write_bytes(raw.data)
    return folder


@pytest.mark.parametrize(
    ("scenario", "verdict"),
    [
        ("async_mismatch", ("mismatch", (1,))),
        ("functional_mismatch", ("mismatch", (1,))),
        ("coalesced_size_mismatch", ("mismatch", (1,))),
        ("late_in_a_ring", ("stalled", (2,))),
        ("late_stage_of_batched_pipeline", ("stalled", (1,))),
        ("ring_of_sends", ("deadlock", (0, 1, 2))),
        ("frozen_gpu", ("stuck", ())),
    ],
)
def test_dumps_that_nccl2_wrote(tmp_path, scenario, verdict):
    assert judge(nccl2_dumps(tmp_path, scenario)) == verdict


def test_nccl2_numbers_each_transfer_so_the_open_ones_of_a_batch_are_given_one_number(tmp_path):
    rank = load_folder(nccl2_dumps(tmp_path, "late_in_a_ring")).evidence.ranks[0]
    assert [state.group.backend for state in rank.groups] == ["nccl2"]
    assert [(x.call.operation, x.call.peer, x.position, x.done) for x in rank.entries[-4:]] == [
        ("send", 1, 11, True),
        ("recv", 3, 12, True),
        ("send", 1, 13, False),
        ("recv", 3, 13, False),
    ]


def test_format_1_4_has_one_counter_plain_group_names_and_no_dtypes(tmp_path):
    dumps = with_odd_rank()
    for each in dumps:
        each.update(version="1.4", pg_config={"0": [0, 1, 2]})
        del each["pg_status"]
        for x in each["entries"]:
            x.update(seq_id=x.pop("collective_seq_id"), process_group="0")
            for key in ("p2p_seq_id", "is_p2p", "input_dtypes", "output_dtypes", "timeout_ms"):
                del x[key]
    assert judge(write(tmp_path, dumps)) == ("mismatch", (1,))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_people_save_it(tmp_path, encoding):
    for rank, each in enumerate(with_odd_rank()):
        each["pg_status"] = {"0": {"last_enqueued_collective": "2", "last_completed_collective": "1"}}
        (tmp_path / f"Rank_{rank}.JSON").write_text(json.dumps(each, indent=1), encoding, newline="\r\n")
    assert judge(tmp_path) == ("mismatch", (1,))


def test_json_of_an_idle_rank_has_no_entries_key(tmp_path):
    write(tmp_path, [dump([entry(1, done=False)], WORLD)] * 2)
    (tmp_path / "trace_2").write_text(json.dumps({"version": "2.10", "pg_config": dump([], WORLD)["pg_config"]}))
    assert judge(tmp_path) == ("stalled", (2,))


def test_raw_gloo_dumps_name_no_members(tmp_path):
    nameless = {"": {"name": "", "desc": "", "ranks": "[]"}}
    assert judge(write(tmp_path, [{**x, "pg_config": nameless} for x in with_odd_rank("gloo")])) == ("mismatch", (1,))


@pytest.mark.parametrize(
    "name", ["{}", "nccl_trace_rank_{}", "job7-2026_{}.pkl", "rank{:05}.pickle", "r{}-of-3.pkl", "r{}_host9.pkl"]
)
def test_any_file_name(tmp_path, name):
    assert judge(write(tmp_path, with_odd_rank(), name)) == ("mismatch", (1,))


def test_two_runs_in_one_folder_are_not_mixed(tmp_path):
    write(tmp_path, with_odd_rank(), "new_{}")
    write(tmp_path, [dump([entry(2, "nccl:reduce")], WORLD)], "old_{}")
    assert judge(tmp_path) == ("mismatch", (1,))
    assert load_folder(tmp_path).skipped == {
        "old_0": "it seems to be from another run, because other files cover the same ranks"
    }


def test_sequence_numbers_past_32_bits(tmp_path):
    assert entries_of(tmp_path, [entry(1, collective_seq_id=2**40 + 1)]) == [("all_reduce", 2**40 + 1, True)]


def test_a_batch_takes_its_state_from_the_entry_that_closes_it(tmp_path):
    def batch(number, done):
        parts = [entry(number, name, done=False) for name in ("nccl:send 0->1", "nccl:recv 0<-1")]
        return [*parts, entry(number, "nccl:coalesced", done=done, is_p2p=True)]

    assert entries_of(tmp_path, batch(1, True) + batch(2, False)) == [
        ("send", 1, True),
        ("recv", 1, True),
        ("send", 2, False),
        ("recv", 2, False),
    ]


def test_coalesced_collectives_are_one_position(tmp_path):
    parts = [entry(1, "nccl:_broadcast_oop", done=False), entry(1, "nccl:_broadcast_oop", done=False)]
    assert entries_of(tmp_path, [*parts, entry(1, "nccl:coalesced")]) == [("coalesced", 1, True)]


def test_an_entry_stuck_in_its_launch_reads_completed_but_is_not(tmp_path):
    assert entries_of(tmp_path, [entry(1, retired=False)]) == [("all_reduce", 1, False)]


def test_only_the_newest_use_of_a_group_name_counts(tmp_path):
    assert entries_of(tmp_path, [entry(7), entry(1, "nccl:broadcast", pg_id=3)]) == [("broadcast", 1, True)]


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def tuple_bomb():
    doubling = b"".join(b"h%ch%c\x86q%c0" % (n, n, n + 1) for n in range(60))
    return b"\x80\x02)q\x000" + doubling + b"}h\x3cK\x01s."


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (lambda folder: b"", "empty"),
        (lambda folder: pickle.dumps(with_odd_rank()[0])[:200], "truncated"),
        (lambda folder: b'{"version": "2.10", "entr', "truncated"),
        (lambda folder: b"step 1 loss 0.3\n", "neither a pickle nor JSON"),
        (lambda folder: pickle.dumps({"weights": [1]}), "not a Flight Recorder dump"),
        (lambda folder: pickle.dumps({"version": "2.10", "entries": [1]}), "not a Flight Recorder dump"),
        (lambda folder: pickle.dumps(dump([], {"0": [10**9]})), "rank outside"),
        (lambda folder: pickle.dumps(Hostile(folder / "ran")), "would load the Python object"),
        (lambda folder: b"\x80\x02Nr\xff\xff\xff\x7f.", "memory|not a Flight Recorder dump"),
        (lambda folder: b'{"a":' * 200_000, "nested too deeply"),
        (lambda folder: tuple_bomb(), "took far longer"),
    ],
)
@pytest.mark.slow
def test_a_bad_file_is_named_and_the_rest_are_read(tmp_path, content, why):
    write(tmp_path, with_odd_rank())
    (tmp_path / "other_0").write_bytes(content(tmp_path))
    loaded = load_folder(tmp_path)
    assert any(part in loaded.skipped["other_0"] for part in why.split("|")), loaded.skipped
    assert diagnose(loaded.evidence).culprit_ranks == (1,)
    assert not (tmp_path / "ran").exists()


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "trace_0").open("wb") as file:
        file.truncate(folders.MAX_DUMP_BYTES + 1)
    assert load_folder(tmp_path).skipped == {"trace_0": "it is larger than 256 MB"}


def test_damaged_dumps_are_read_or_refused(tmp_path):
    good = with_odd_rank()
    reader, chance, outcomes = DumpReader(), random.Random(1), set()
    for _ in range(400):
        data = bytearray(chance.choice([pickle.dumps(good[0], 2), json.dumps(good[0]).encode()]))
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.choice(b"0123456789-[]KJN\x00\xff")
        try:
            reader.tabulate([bytes(data)])
        except BadDump:
            outcomes.add("refused")
        else:
            if "read" not in outcomes or chance.random() < 0.05:
                (write(tmp_path, good) / "trace_0").write_bytes(data)
                diagnose(load_folder(tmp_path).evidence)
            outcomes.add("read")
    reader.close()
    assert outcomes == {"read", "refused"}
