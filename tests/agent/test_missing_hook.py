"""A rank whose Python has not loaded the hook is told so. Only this test's own processes are scanned."""

import sys

import pytest

from stallwatch.agent.job_log.missing_hook import SCANS_NEEDED, MissingHooks
from tests.scenarios import harness

RANK = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "STALLWATCH": "Yes"}
CODE = """
import mmap, pathlib, sys, time
library = open(sys.argv[1], "rb")
mapped = mmap.mmap(library.fileno(), 0, prot=mmap.PROT_READ)
pathlib.Path("/proc/thread-self/comm").write_text(sys.argv[2])
print("ready", flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize(
    ("variables", "library", "threads", "told"),
    [
        (RANK, "libtorch_python.so", ["python", "python"], 1),
        (RANK, "libtorch_python.so", ["pt_data_worker", "stallwatch"], 0),
        (RANK, "libjax.so", ["python"], 0),
        (RANK | {"STALLWATCH": "off"}, "libtorch_python.so", ["python"], 0),
        ({"STALLWATCH": 1}, "libtorch_python.so", ["python"], 0),
    ],
)
def test_a_job_is_told_once_and_only_if_it_lacks_the_hook(tmp_path, request, variables, library, threads, told):
    (tmp_path / library).write_text("a")
    processes = []
    for number, thread in enumerate(threads):
        command = [sys.executable, "-c", CODE, tmp_path / library, thread]
        processes.append(harness.Started(command, tmp_path, number, harness.environment(**variables)))
        request.addfinalizer(processes[-1].kill)
    harness.wait_until(lambda: all(each.stdout for each in processes))
    finder, counts = MissingHooks(), []
    for _ in range(SCANS_NEEDED + 1):
        finder.scan([each.process.pid for each in processes])
        counts.append(sum(each.stderr.count("stallwatch: this job is not watched") for each in processes))
    assert counts == [0] * (SCANS_NEEDED - 1) + [told, told]
