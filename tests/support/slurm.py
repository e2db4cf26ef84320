"""Runs a command against a real Slurm that lives in namespaces of its own."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.scenarios.harness import Started, socket_path

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "deploy/slurm"
ISOLATED = ["unshare", "--net", "--uts", "--pid", "--mount", "--fork", "--kill-child", "--mount-proc"]


def run_under_slurm(folder, command, env, nodes=2):
    """Returns the command's exit status. It starts in a folder whose path is short enough for sockets."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged", "openssl", "ip"))):
        pytest.skip("needs Slurm and munge")
    if os.geteuid() or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs root, and namespaces")
    command = [*ISOLATED, "bash", ROOT / "tests/cluster/slurm.sh", *command]
    with (
        socket_path() as short,
        Started(command, folder, "slurm", {**env, "NODES": str(nodes)}, cwd=short.parent) as slurm,
    ):
        return slurm.wait(500)
