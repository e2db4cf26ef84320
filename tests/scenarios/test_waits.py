"""Real jobs that wait for something other than a collective, or whose fault lies before the line where they hang.

The agent reads the kernel for these, so they cannot be replayed from recordings.
"""

from dataclasses import replace

import pytest

from tests.scenarios.backends import GLOO, ON_RIG
from tests.scenarios.live import check, run_scenario
from tests.scenarios.table import healthy, mismatch, stalled

REPORTED = (
    stalled("event_writer_died", 2, "exception", (0,), "No space left on device"),
    stalled("reader_process_killed", 2, "child", (1,), "was killed by SIGKILL"),
    stalled("login_prompt", 2, "io", (0,), "standard input"),
    mismatch("empty_validation_shard", 3, "branch", (2,), "if len(labels) > 0:"),
    mismatch("batch_without_anchors", 3, "branch", (1,), "except NoAnchors:"),
    stalled("decoder_lock_inherited", 2, "dataloader", (1,), "with decoder:"),
    stalled("child_never_ends_its_line", 2, "child", (0,), "waiting for a child process: python"),
    mismatch("validation_through_ddp", 3, "branch", (0,), "if rank == 0 and epoch == 1:"),
    healthy("upload_by_a_worker", 2),
    healthy("others_poll_for_a_download", 2),
)
SCENARIOS = [replace(x, script="reported.py", needs_ptrace=True) for x in REPORTED]
IN_CI = ()


@pytest.mark.parametrize(
    ("backend", "scenario"),
    [
        pytest.param(
            backend, x.on(backend.name), marks=[] if backend is GLOO and x.name in IN_CI else [pytest.mark.exhaustive]
        )
        for backend in (GLOO, *ON_RIG)
        for x in SCENARIOS
        if backend.name in x.backends
    ],
    ids=str,
)
def test_scenario(tmp_path, backend, scenario):
    check(run_scenario(tmp_path, scenario, backend), scenario)
