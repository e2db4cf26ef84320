"""A job whose script is in a folder with a name that is not UTF-8."""

import os

import pytest

from tests.scenarios.harness import run, torchrun

JOB = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
if dist.get_rank() == 1:
    dist.barrier()
dist.all_reduce(torch.ones(4))
"""


@pytest.mark.exhaustive
def test_the_verdict_keeps_its_file_line_and_reason(tmp_path):
    script = tmp_path / os.fsdecode(b"caf\xe9") / "job.py"
    script.parent.mkdir()
    script.write_text(JOB)
    [incident] = run(tmp_path, torchrun(script, ranks=3), "--on-incident", "abort").incidents()
    [culprit] = incident["culprits"]
    assert (incident["reason"], culprit["rank"], culprit["line"]) == ("branch", 1, 4)
    assert culprit["file"].endswith(r"caf\udce9/job.py")
