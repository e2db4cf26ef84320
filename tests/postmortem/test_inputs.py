"""Dumps and logs in folders, archives and pipes, alone and together, and the limits on all that."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile

import pytest

from stallwatch.postmortem import inputs
from stallwatch.postmortem.analysis import CannotAnalyze, analyze_paths
from stallwatch.postmortem.logs import store
from stallwatch.report.html import render_report
from tests.cli.test_analyze import WITHOUT_TORCH
from tests.mcp.agent import in_process
from tests.recorder.test_folders import history, with_late_rank
from tests.support.dumps import write
from tests.support.incidents import mismatch
from tests.support.log_lines import timeout, timeouts, torchrun, traceback
from tests.support.logs import analyze_text
from tests.support.saved import save

LATE = (timeouts([0, 1, 3]) + torchrun(1, -6)).encode()
DUMPS = {f"host{r // 2}/trace_{r}": pickle.dumps(each) for r, each in enumerate(with_late_rank(4, 2))}


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(files, mode="w:gz"):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


PACKINGS = {
    "folders": lambda files: {f"run/{name}": data for name, data in files.items()},
    "gzip": lambda files: {f"{name}.gz": gzip.compress(data) for name, data in files.items()},
    "bzip2": lambda files: {f"{name}.bz2": bz2.compress(data) for name, data in files.items()},
    "xz": lambda files: {f"{name}.xz": lzma.compress(data) for name, data in files.items()},
    "zip": lambda files: {"run7.zip": zipped({**files, "__MACOSX/._trace_2": b"\0\5"})},
    "tar": lambda files: {"all": tarred(files, "w")},
    "nested": lambda files: {"a.tgz": tarred({"b.zip": zipped(PACKINGS["gzip"](files))})},
}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("files", [DUMPS, {"job.log": LATE}], ids=["dumps", "log"])
def test_any_packing(tmp_path, packing, files):
    analysis = analyze_paths([put(tmp_path, PACKINGS[packing](files))])
    assert (analysis.record.culprit_ranks, analysis.skipped) == ((2,), {})


def test_local_ranks_in_a_folder_for_each_host(tmp_path):
    files = {f"node{r // 2}/trace_{r % 2}": data for r, data in enumerate(DUMPS.values())}
    put(tmp_path, files)
    for paths in ([tmp_path], [tmp_path / "node0", tmp_path / "node1"]):
        record = analyze_paths(paths).record
        assert (record.culprit_ranks, record.undecided, "local ranks" in record.notes[-1]) == ((2,), False, True)


def test_an_incident_in_an_archive(tmp_path):
    folder = save(tmp_path, *mismatch())
    archive = shutil.make_archive(tmp_path / "incident", "zip", folder.parent, folder.name)
    assert analyze_paths([tmp_path / archive]).record == analyze_paths([folder]).record
    shutil.copytree(folder, folder.with_name("other"))
    with pytest.raises(CannotAnalyze, match="Give the folder of one incident"):
        analyze_paths([folder.parent])


def together(folder, dumps, log):
    (write(folder, dumps) / "job.log").write_text(log)
    return analyze_paths([folder])


def test_dumps_decide_what_the_log_cannot(tmp_path):
    dumps = [history(6, 3, last="broadcast" if rank == 1 else "all_reduce") for rank in range(3)]
    record = together(tmp_path, dumps, timeout(0, number=6) + torchrun(0, -6, range(3))).record
    assert (record.cause, record.culprit_ranks, record.culprits[0].host) == ("mismatch", (1,), "node-a")


def test_a_rank_without_a_dump_is_cleared_by_its_timeout(tmp_path):
    dumps = dict.fromkeys((0, 1), history(6, 3))
    assert analyze_paths([write(tmp_path, dumps)]).record.culprit_ranks == (2,)
    assert together(tmp_path, dumps, timeouts(range(3), number=6)).record.culprit_ranks == ()


def test_the_log_says_why_a_rank_left_no_dump(tmp_path):
    record = together(tmp_path, dict.fromkeys((0, 1), history(6, 3)), traceback(2, "KeyError: 1")).record
    assert (record.cause, record.reason, record.culprit_ranks) == ("exited", "exception", (2,))


def test_dumps_from_another_attempt_than_the_log_are_left_out(tmp_path):
    analysis = together(tmp_path, with_late_rank(4, 0), LATE.decode())
    assert (analysis.record.culprit_ranks, "another attempt" in analysis.skipped["trace_1"]) == ((2,), True)


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (LATE.decode().encode("utf-16"), "save it as UTF-8"),
        (b"\x28\xb5\x2f\xfd....", "packed with zstd"),
        (zipped({"job.log": LATE})[:-30], "truncated or damaged"),
        (gzip.compress(gzip.compress(tarred({"a": zipped({"b": LATE})}))), "more than 4 layers"),
        (tarred({"n" * (2 << 20): LATE}), "a header is too large"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, content, why):
    with pytest.raises(CannotAnalyze, match=why):
        analyze_paths([put(tmp_path, {"job": content}) / "job"])


def test_a_log_that_is_cut_short_is_used_but_its_silences_are_not():
    analysis = analyze_text(gzip.compress(LATE + os.urandom(20_000).hex().encode())[:-5000])
    assert (analysis.record.cause, analysis.record.culprits) == ("stalled", ())
    assert "Its start was used" in analysis.skipped["job0.log"]


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_an_archive_writes_nothing_and_may_not_unpack_without_bound(tmp_path, monkeypatch, pack):
    put(tmp_path, {"in/a": pack({"../../out.log": LATE, str(tmp_path / "abs"): b"x"})})
    assert analyze_paths([tmp_path / "in"]).record.culprit_ranks == (2,)
    assert sorted(x.name for x in tmp_path.rglob("*")) == ["a", "in"]
    monkeypatch.setattr(inputs, "FREE_BYTES", 1 << 20)
    with pytest.raises(CannotAnalyze, match="500 times their size"):
        analyze_paths([put(tmp_path, {"in/a": pack({"log": b"a" * (16 << 20)})})])
    monkeypatch.setattr(inputs, "MAX_FILES", 3)
    with pytest.raises(CannotAnalyze, match="more than 3 files"):
        analyze_paths([put(tmp_path, {"in/a": pack(dict.fromkeys("abcd", b"x"))})])


def test_a_pipe_or_a_loop_in_a_folder_blocks_nothing(tmp_path):
    os.mkfifo(put(tmp_path, {"job.log": LATE}) / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert set(analyze_paths([tmp_path]).skipped) == {"pipe", "loop"}


def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_EVENT_BYTES", 1 << 18)
    errors = "".join(timeout(0, number=number) for number in range(1, 500))
    put(tmp_path, {"job.log": b"x" * (40 << 20) + errors.encode() + LATE})
    tracemalloc.start()
    record = analyze_paths([tmp_path]).record
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (peak < 16 << 20, "only the latest were used" in record.notes[-1]) == (True, True)


def test_standard_input_and_hostile_text(tmp_path):
    log = traceback(1, "ValueError: <script>alert(1)</script>\x1b]0;title\x07\u202e") + torchrun(1, 1)
    command = [sys.executable, "-c", WITHOUT_TORCH, "analyze", "-", "--report", tmp_path / "out.html"]
    printed = subprocess.check_output(command, input=gzip.compress(log.encode())).decode()
    assert "stdin:4: [rank1]: ValueError: <script>alert(1)</script>\\x1b]0;title\\x07\\u202e" in printed
    assert "Culprit: rank 1 on node-a, at /srv/train.py:12" in printed
    page = (tmp_path / "out.html").read_text()
    assert ("<script" in page, "\x1b" in page, "&lt;script&gt;" in page) == (False, False, True)


def test_the_report_and_the_tools_work_on_logs(tmp_path):
    analysis = analyze_paths([put(tmp_path, {"logs/a/job.log": LATE})])
    assert "logs/a/job.log:1</code>" in render_report(analysis.incident, analysis.evidence)
    with in_process(tmp_path / "logs", state_dir=tmp_path / "state") as agent:
        for path in (".", "a/job.log"):
            reply = agent.ask("analyze_dumps", path=path)
            assert (reply["confidence"], reply["culprits"][0]["rank"]) == ("likely", 2)
            assert "outstanding" in json.dumps(agent.ask("compare_ranks", incident=path))
            assert agent.ask("get_stacks", incident=path)["stacks"]
        (tmp_path / "secret.log").write_bytes(LATE)
        (tmp_path / "logs/a/link").symlink_to(tmp_path / "secret.log")
        assert "does not lead into" in agent.refusal("analyze_dumps", path=".")
