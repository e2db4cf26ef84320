"""The table of scenarios and the contract of backends on real NCCL, with all ranks on one GPU."""

import pytest
import torch

from tests.gpu.hardware import require_gpus
from tests.hook import contract
from tests.scenarios.backends import on_one_gpu
from tests.scenarios.live import check, run_scenario
from tests.scenarios.table import scenarios_on

BACKEND = on_one_gpu("nccl" if torch.__version__ < (2, 15) else "nccl2")


@pytest.mark.parametrize("scenario", [each for each in scenarios_on(BACKEND.name) if not each.needs_rig], ids=str)
def test_scenario(tmp_path, scenario):
    require_gpus(1)
    check(run_scenario(tmp_path, scenario, BACKEND), scenario)


def test_the_backend_keeps_the_contract(tmp_path):
    require_gpus(1)
    contract.check(tmp_path, BACKEND)
