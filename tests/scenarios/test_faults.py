"""The table of scenarios on gloo, and what becomes of an incident, in real jobs under real torchrun."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests.scenarios.backends import GLOO
from tests.scenarios.harness import JOBS, STALLWATCH, line_of, run, torchrun
from tests.scenarios.live import check, run_scenario
from tests.scenarios.table import scenarios_on

# Written for NCCL's sake, or run live by another test. CI replays them from recordings.
NOT_IN_CI = (
    "metric_on_rank_zero",
    "late_for_first_collective",
    "late_for_first_transfer",
    "late_for_device_mesh",
    "late_between_ring_and_all_reduce",
    "late_stage_of_batched_pipeline",
    "asleep_in_backward",
    "slow_to_the_first_ring",
    "subgroups_and_pipeline",
    "work_in_backward",
    "async_save",
)
CASES = [
    pytest.param(scenario, marks=[pytest.mark.exhaustive] if scenario.name in NOT_IN_CI else [])
    for scenario in scenarios_on("gloo")
]


def run_fault(folder, name, ranks):
    watcher = run(folder, torchrun("faults.py", name, folder, ranks=ranks), "--on-incident", "abort")
    assert len(watcher.incidents()) == 1, watcher.stderr
    return watcher, watcher.incidents()[0]


@pytest.mark.parametrize("scenario", CASES, ids=str)
def test_scenario(tmp_path, scenario):
    if scenario.name == "runaway_regex" and torch.__version__ < (2, 9):
        scenario = replace(scenario, dumps=1)  # its _WorkerServer does not know gloo
    check(run_scenario(tmp_path, scenario, GLOO), scenario)


def test_torchfrtrace_and_analyze_find_the_same_mismatch(tmp_path):
    watcher, incident = run_fault(tmp_path, "metric_on_rank_zero", 3)
    folder = watcher.folder_of(incident)
    assert watcher.process.returncode == 86
    assert [(x["rank"], x["line"]) for x in incident["culprits"]] == [
        (0, line_of("faults.py", "# metric_on_rank_zero"))
    ]
    assert incident["quotes"][0]["line"] == line_of("faults.py", "zero guard")
    assert (folder / "report.html").read_text().count("all_gather") > 1

    for path in (folder, folder / "dumps"):
        again = json.loads(subprocess.check_output([*STALLWATCH, "analyze", path, "--json"]))
        assert (again["cause"], again["collective"]) == ("mismatch", incident["collective"])
        assert [(x["rank"], x["line"]) for x in again["culprits"]] == [(0, incident["culprits"][0]["line"])]

    if torch.__version__ < (2, 13):
        pytest.skip("the torchfrtrace of this torch reads only NCCL's dumps")
    torchfrtrace = [sys.executable, "-m", "torch.distributed.flight_recorder.fr_trace", folder / "dumps"]
    theirs = subprocess.run(torchfrtrace, capture_output=True, text=True, check=True).stderr
    assert re.search(rf"sequence number: {incident['collective']}\b", theirs), theirs
    assert "COLLECTIVE_TYPE_MISMATCH" in theirs


def test_two_opinions_are_both_shown_and_abort_ends_ranks_that_ignore_sigterm(tmp_path):
    watcher, incident = run_fault(tmp_path, "ignores_sigterm", 2)
    assert incident["undecided"]
    assert "does not show which side is wrong" in incident["summary"]
    assert sorted(side["action"] for side in incident["sides"]) == ["all_reduce", "barrier"]
    assert watcher.process.returncode == 86


def test_mp_spawn_needs_no_launcher(tmp_path):
    watcher = run(tmp_path, [sys.executable, JOBS / "spawned.py", tmp_path])
    found = [(x["cause"], x["reason"], [(c["rank"], c["line"]) for c in x["culprits"]]) for x in watcher.incidents()]
    assert found == [("exited", "exception", [(1, line_of("spawned.py"))])], watcher.stderr
    assert watcher.process.returncode == 1
