"""What only a real GPU shows: CUDA contexts, UUIDs, endless kernels and graphs."""

import re
import subprocess

import pytest

from tests.gpu.hardware import JOB, require_gpus
from tests.scenarios import harness

STALL_AFTER = ("--stall-after", "10")


def result_of(output):
    return re.search(r"result: (\S+)", output)[1]


def test_the_hook_does_not_start_cuda(tmp_path):
    require_gpus(1)
    run = harness.run(tmp_path, harness.torchrun(JOB, "cpu_only", ranks=1))
    assert (run.process.returncode, run.stdout.strip()) == (0, "cuda: False")


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_rank_is_joined_to_its_gpu(tmp_path, ranks):
    require_gpus(ranks)
    with harness.start_run(tmp_path, harness.torchrun(JOB, "endless_training", ranks=ranks)) as run:

        def joined():
            told = set(re.findall(r"gpu: (\d+) (GPU-[0-9a-f-]{36})", run.stdout))
            found = re.findall(r'stallwatch_gpu_rank_info{UUID="([^"]+)".*rank="(\d+)"', run.metrics())
            return len(told) == ranks and told == {(rank, uuid) for uuid, rank in found}

        assert run.until(joined)


def test_a_kernel_that_does_not_end_is_an_incident(tmp_path):
    require_gpus(1)
    with harness.start_run(tmp_path, harness.torchrun(JOB, "endless_kernel", ranks=1), *STALL_AFTER) as run:
        incident = run.until(run.incidents)[0]
        assert (incident["cause"], incident["dumps"]) == ("stuck", 1)


@pytest.mark.parametrize(("scenario", "ranks"), [("graphs", 1), ("graphs", 2), ("healthy", 2)])
def test_a_healthy_job_gets_the_same_result_and_no_alarm(tmp_path, scenario, ranks):
    require_gpus(ranks)
    job = harness.torchrun(JOB, scenario, ranks=ranks)
    alone = subprocess.check_output(job, env=harness.environment(), text=True)
    run = harness.run(tmp_path, job, *STALL_AFTER)
    assert run.process.returncode == 0, run.stderr
    assert result_of(run.stdout) == result_of(alone)
    assert (run.incidents(), run.warnings()) == ([], [])


def test_a_slow_host_is_a_straggler(tmp_path):
    require_gpus(2)  # ranks that share a GPU wait for each other's time slices
    with harness.start_run(tmp_path, harness.torchrun(JOB, "straggler")) as run:
        assert run.until(lambda: run.warnings("straggler"))[0]["rank"] == 1
