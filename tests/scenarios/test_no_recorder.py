"""A torch that has no recorder for gloo (before 2.8), or whose recorder is turned off."""

import pytest
import torch

from tests.scenarios.harness import environment, line_of, run, torchrun

COMPLAINT = "no Flight Recorder for gloo here"


def run_blind(folder, command, stall_after):
    flags = ("--stall-after", stall_after, "--on-incident", "abort")
    off = {"TORCH_FR_BUFFER_SIZE": 0} if hasattr(torch._C._distributed_c10d, "_dump_fr_trace") else {}
    return run(folder, command, *flags, env=environment(**off))


@pytest.mark.parametrize(
    ("name", "cause", "culprit"), [("asleep_beside_a_logger", "stalled", 2), ("early_stop", "exited", 1)]
)
def test_the_hook_says_so_once_and_stacks_still_name_the_line(tmp_path, name, cause, culprit):
    watcher = run_blind(tmp_path, torchrun("faults.py", name, ranks=3), 3)
    found = [(x["cause"], [(c["rank"], c["line"]) for c in x["culprits"]]) for x in watcher.incidents()]
    assert found == [(cause, [(culprit, line_of("faults.py", f"# {name}"))])], watcher.stderr
    from_hooks = watcher.stderr.count(f"stallwatch: {COMPLAINT}")
    from_agent = watcher.stderr.count(f"of job faults: {COMPLAINT}")
    assert (from_hooks, from_agent) == (3, 1)


def test_a_mismatch_is_reported_without_a_guess_at_its_culprit(tmp_path):
    watcher = run_blind(tmp_path, torchrun("faults.py", "two_opinions"), 3)
    assert [(x["proven"], x["undecided"]) for x in watcher.incidents()] == [(False, True)], watcher.stderr


def test_a_healthy_job_is_no_incident(tmp_path):
    watcher = run_blind(tmp_path, torchrun("seeded.py", tmp_path), 10)
    assert (watcher.incidents(), watcher.process.returncode) == ([], 0), watcher.stderr
