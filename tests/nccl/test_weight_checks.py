"""The checks of weights that lie on a GPU. The rig's kernels compute nothing, so only their timing can be tested."""

import subprocess

import pytest

from tests.scenarios.backends import ON_RIG

JOB = """
import torch
from stallwatch.hook.weights import WeightChecker

torch.distributed.init_process_group("nccl")
weights = torch.nn.Parameter(torch.ones(64, device="cuda"))
optimizer, stream = torch.optim.SGD([weights], lr=0.1), torch.cuda.current_stream()
torch.cuda.synchronize()
by_default, opted_in = WeightChecker(torch, on_gpu=False), WeightChecker(torch, on_gpu=True)
by_default.note_step(optimizer)
assert stream.query() and by_default.unsent[0].weights == (0,), "by default, nothing is launched"
opted_in.note_step(optimizer)
assert not stream.query() and not opted_in.unsent, "the step goes on while the sum is still queued"
torch.cuda.synchronize()
opted_in.note_step(optimizer)
assert [check.step for check in opted_in.unsent] == [0], "a later step picks it up"
torch.distributed.destroy_process_group()
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ON_RIG, ids=str)
def test_a_check_never_waits_for_the_gpu(tmp_path, backend):
    (script := tmp_path / "job.py").write_text(JOB)
    subprocess.run(backend.command(script, ranks=1), env=backend.environment(RIG_SLOW="all:3000"), check=True)
