"""The table of scenarios on torch's two NCCL backends, on the rig."""

import pytest

from tests.scenarios.backends import ON_RIG
from tests.scenarios.live import check, run_scenario
from tests.scenarios.table import scenarios_on

# One of each way in which NCCL differs from gloo. The rest are replayed from recordings.
IN_CI = (
    "metric_on_rank_zero",
    "coalesced_size_mismatch",
    "split_skipped_by_non_member",
    "early_stop",
    "late_between_ring_and_all_reduce",
    "asleep_in_backward",
    "late_with_blocking_waits",
    "runaway_regex",
    "crash",
    "hung_driver",
    "ecc_error",
    "async_save",
    "subgroups_and_pipeline",
)
CASES = [
    pytest.param(backend, scenario, marks=[] if scenario.name in IN_CI else [pytest.mark.exhaustive])
    for backend in ON_RIG
    for scenario in scenarios_on(backend.name)
]


@pytest.mark.parametrize(("backend", "scenario"), CASES, ids=str)
def test_scenario(tmp_path, backend, scenario):
    check(run_scenario(tmp_path, scenario, backend), scenario)
