"""The limits that stallwatch shares with the job."""

import math
import subprocess
import sys

import pytest

from stallwatch.runtime import headroom
from stallwatch.runtime.headroom import Need


@pytest.mark.parametrize("membership", ["0::/pod/box", "5:pids:/pod/box"])
def test_the_tightest_pids_limit_counts(tmp_path, membership):
    root = tmp_path / ("pids" if "pids" in membership else "")
    for folder, limit in (("pod", "100"), ("pod/box", "max")):
        (root / folder).mkdir(parents=True)
        (root / folder / "pids.max").write_text(limit)
        (root / folder / "pids.current").write_text("60")
    (tmp_path / "cgroup").write_text(membership)
    assert headroom.free_in_cgroups(tmp_path, tmp_path / "cgroup") == 40


@pytest.mark.parametrize(
    ("threads", "address_space", "words"),
    [(100, 1e9, None), (99, math.inf, "pids.max by 1"), (math.inf, 9e8, "`ulimit -d` by 100 MB")],
)
def test_a_need_may_take_a_tenth_of_what_is_free(monkeypatch, threads, address_space, words):
    monkeypatch.setattr(headroom, "free_threads", lambda: threads)
    monkeypatch.setattr(headroom, "free_address_space", lambda: address_space)
    shortage = Need(10, 100_000_000).shortage()
    assert shortage.endswith(words) if words else not shortage


def test_what_a_process_has_mapped_is_not_free():
    code = (
        "import mmap; from stallwatch.runtime.headroom import free_address_space as free;"
        "before = free(); kept = mmap.mmap(-1, 10**8); print(round(before / 1e9), round((before - free()) / 1e7))"
    )
    assert subprocess.check_output(["prlimit", "--as=2000000000", sys.executable, "-c", code], text=True) == "2 10\n"
