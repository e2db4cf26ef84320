"""The Slurm example, under a real Slurm in namespaces of its own."""

import json
import os
import sys
from pathlib import Path

import pytest

from stallwatch.settings.load import load_settings
from tests.scenarios.harness import JOBS, environment, line_of
from tests.support.slurm import EXAMPLE, run_under_slurm


def test_the_shipped_settings_load():
    agent, coordinator = (load_settings(EXAMPLE / f"{name}.yaml", {}) for name in ("agent", "coordinator"))
    assert agent.coordinator.rpartition(":")[2] == coordinator.listen.rpartition(":")[2]


@pytest.mark.timeout(600)
def test_the_batch_script_catches_a_mismatch_across_nodes(tmp_path):
    (tmp_path / "mismatch").touch()
    submit = ["sbatch", "--wait", "--chdir", tmp_path, "--output", tmp_path / "job.out", EXAMPLE / "train.sbatch"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = environment(PATH=path, NPROC_PER_NODE=2, STALLWATCH_ON_INCIDENT="abort")
    status = run_under_slurm(tmp_path, [*submit, JOBS / "cluster_steps.py", tmp_path], env)
    output = (tmp_path / "job.out").read_text()
    assert status == 86, output
    (incident,) = [json.loads(x.read_text()) for x in tmp_path.glob(".stallwatch/incidents/*/incident.json")]
    assert (incident["job"], incident["cause"], incident["dumps"]) == ("train-1", "mismatch", 4)
    assert [(x["rank"], x["line"]) for x in incident["culprits"]] == [(3, line_of("cluster_steps.py", "# mismatch"))]
    assert incident["culprits"][0]["host"] in ("n1", "n2")
    assert "job train-1 cannot continue" in output
    assert not list(tmp_path.glob(".stallwatch-job-*"))
