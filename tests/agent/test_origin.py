"""Which Slurm job and which launcher the agent finds for a process."""

import pytest

from stallwatch.agent.ranks.origin import slurm_job_in
from stallwatch.model.launchers import is_launcher


@pytest.mark.parametrize(
    ("cgroup", "job"),
    [
        ("0::/system.slice/slurmstepd.scope/job_4211/step_0/user/task_0\n", "4211"),
        ("0::/system.slice/n1_slurmstepd.scope/job_7/step_batch/user/task_0\n", "7"),
        ("9:pids:/\n6:freezer:/slurm/uid_1000/job_52/step_1\n", "52"),
        ("4:cpu,cpuacct:/slurm_n2/uid_0/job_3/step_0/slurm/uid_0/job_9\n", "3"),
        ("0::/user.slice/user-1000.slice/user@1000.service/slurm/uid_0/job_5\n", ""),
        ("0::/user.slice/user@1000.service/system.slice/slurmstepd.scope/job_5\n", ""),
        ("0::/system.slice/slurmstepd.scope/s8G3Q1PXMV2A00/step_0\n", ""),
    ],
)
def test_only_a_cgroup_that_slurm_has_made_names_a_job(cgroup, job):
    assert slurm_job_in(cgroup) == job


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python /venv/bin/torchrun train.py", True),
        ("python -u -m torch.distributed.run train.py", True),
        ("python /venv/bin/stallwatch run -- torchrun train.py", False),
        ("python train.py --launcher torchrun", False),
        ("bash", False),
    ],
)
def test_a_program_that_only_mentions_a_launcher_is_not_one(command, expected):
    assert is_launcher(command.split()) == expected
