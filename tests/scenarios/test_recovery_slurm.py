"""`recover` under a real Slurm of three nodes, in namespaces of its own. Only the NVIDIA driver is scripted."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.agent.gpu.fakes import FakeDriver
from tests.scenarios.harness import JOBS, environment
from tests.scenarios.recovery import STEPS, actions_of
from tests.support.slurm import EXAMPLE, run_under_slurm

FAULTS = ("xid-hang@7", "xid-crash@7")
pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(900), pytest.mark.parametrize("fault", FAULTS)]
NODES = ("n1", "n2", "n3")
UNTIL_DONE = 'while [ -n "$(squeue -h -j 1)" ]; do sleep 0.5; done; scontrol show job 1 >job.txt\n'
# An agent on each node, a coordinator, and another job whose id the ranks claim.
WITH_ROOT = """
stallwatch coordinator --state-dir .stallwatch --on-incident recover --stall-after 3 2>coordinator.log &
for node in n1 n2 n3; do
    LD_LIBRARY_PATH=$PWD/$node FAKE_NVML=$PWD/$node STALLWATCH_SLURM_DRAIN=true stallwatch agent --node $node \\
        --socket $SOCKETS/$node.sock --http 127.0.0.1:0 --coordinator 127.0.0.1:9474 --state-dir $node 2>$node.log &
    until grep -q "listening for ranks" $node.log; do sleep 0.2; done
done
cat >task.sh <<'END'
export STALLWATCH=1 STALLWATCH_SOCKET=$SOCKETS/$SLURMD_NODENAME.sock SLURM_JOB_ID=2
exec torchrun --nnodes 2 --node-rank $SLURM_NODEID --master-addr 127.0.0.1 "$@"
END
sbatch --nodes 2 --comment theirs --output job.out --open-mode append --wrap "srun bash task.sh $TRAIN"
sbatch --hold --wrap true
"""


def run(folder, fault, script):
    """Each node has one GPU, which falls off the bus under the last rank. Returns the incident."""
    for node in NODES:
        FakeDriver(folder / node, gpus=1)
    prolog = folder / "prolog"
    exports = [f"echo export {name}={folder}/$SLURMD_NODENAME" for name in ("LD_LIBRARY_PATH", "FAKE_NVML")]
    prolog.write_text("\n".join(["#!/bin/sh", *exports]))
    prolog.chmod(0o755)
    env = environment(
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        SLURM_TASK_PROLOG=prolog,
        CUDA_VISIBLE_DEVICES="GPU-00000000",
        STALLWATCH_GPU_KERNEL_LOG="",
        TRAIN=f"{JOBS / 'resumable.py'} {folder} {STEPS} {fault}",
    )
    run_under_slurm(folder, ["bash", "-ec", f"export SOCKETS=$PWD; cd {folder}\n{script}"], env, nodes=len(NODES))
    output, broken = (folder / "job.out").read_text(), (folder / fault).read_text()
    job = (folder / "job.txt").read_text()
    assert all(fact in job for fact in ("JobState=COMPLETED", "Restarts=1", f"ExcNodeList={broken}")), job + output
    assert (broken, (folder / "attempts").read_text()) == ("n2", "0 n[1-2]\n5 n[1,3]\n")
    (incident,) = [json.loads(x.read_text()) for x in folder.glob(".stallwatch/incidents/*/incident.json")]
    assert (incident["reason"], incident["faulty_nodes"]) == ("gpu_fault", [broken])
    assert incident["ended_at"] <= incident["restarted_at"]
    assert f"stallwatch: replace_node after incident {incident['id']}" in job
    return incident


def test_the_batch_script_comes_back_without_the_node_whose_gpu_fell_off_the_bus(tmp_path, fault):
    variables = "NPROC_PER_NODE=1 STALLWATCH_ON_INCIDENT=recover STALLWATCH_STALL_AFTER=3"
    incident = run(tmp_path, fault, f"{variables} sbatch --output job.out {EXAMPLE}/train.sbatch $TRAIN\n{UNTIL_DONE}")
    assert actions_of(incident) == [(x, "done") for x in ("replace_node", "slurm_note", "slurm_requeue")]


def test_the_nodes_agents_requeue_and_drain_and_never_touch_a_job_that_a_rank_only_claims(tmp_path, fault):
    afterwards = "scontrol show job 2 >other.txt; sinfo -h -R -o '%N %E' >drained.txt\n"
    afterwards += "stallwatch node-check --state-dir n2 >check.txt || echo status $? >>check.txt"
    incident = run(tmp_path, fault, WITH_ROOT + UNTIL_DONE + afterwards)
    assert actions_of(incident) == [(x, "done") for x in ("replace_node", "slurm_note", "slurm_drain", "slurm_requeue")]
    assert "Comment=theirs; stallwatch" in (tmp_path / "job.txt").read_text()
    assert "stallwatch" not in (tmp_path / "other.txt").read_text().replace(str(tmp_path), "")
    assert (tmp_path / "drained.txt").read_text().startswith("n2 stallwatch: replace_node")
    assert (tmp_path / "check.txt").read_text().endswith("Xid 79; reboot the node.\nstatus 1\n")
