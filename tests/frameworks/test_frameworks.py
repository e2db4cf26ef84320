"""Code that we did not write, under its own launcher: once healthy, and once with a fault that its users meet."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.scenarios.harness import STANDALONE, environment, free_port, line_of, run, torchrun

JOBS = Path(__file__).parent / "jobs"
PROGRAMS = Path(sys.executable).parent
FLAGS = ("--stall-after", "15", "--on-incident", "abort")


def python(script):
    return [sys.executable, script]


def without_network(script):
    """Ray looks for the machine's outside address and for a cloud's metadata service. Here it has only loopback."""
    shell = ("sh", "-c", 'ip link set lo up && exec "$@"', "sh")
    return ["unshare", "--net", "--map-root-user", *shell, *python(script)]


def accelerate(script):
    # Without MPI, this is the only mode in which it starts several processes.
    master = ("--main_process_ip", "127.0.0.1", "--main_process_port", free_port())
    return [PROGRAMS / "accelerate", "launch", "--multi_gpu", "--num_processes", 3, *master, script]


def deepspeed(script):
    master = ("--master_addr", "127.0.0.1", "--master_port", free_port())
    return [PROGRAMS / "deepspeed", "--num_accelerators", 3, "--no_local_rank", *master, script]


def ranks(count, *options):
    return lambda script: torchrun(script, ranks=count, options=(*STANDALONE, *options))


class Case(NamedTuple):
    launcher: object
    world_size: int
    cause: str
    reason: str
    culprit: int
    library: str = ""  # the part of a path in which the library's line lies


CASES = {
    "hf_trainer": Case(accelerate, 3, "mismatch", "branch", 0, "/accelerate/"),
    "lightning_trainer": Case(python, 3, "mismatch", "branch", 0, "/lightning/"),
    "pipeline": Case(ranks(3), 3, "deadlock", "data_imbalance", 0),
    "fsdp_tensor_parallel": Case(ranks(4), 4, "deadlock", "branch", 0, "/torch/distributed/checkpoint/"),
    "compiled": Case(ranks(3), 3, "mismatch", "branch", 1),
    "ray_train": Case(without_network, 3, "mismatch", "branch", 0),
    "spawn": Case(python, 3, "mismatch", "branch", 2),
    "elastic": Case(ranks(3, "--max-restarts", "1"), 3, "stalled", "unknown", 1),
    "deepspeed_zero": Case(deepspeed, 3, "deadlock", "branch", 0, "/deepspeed/"),
    "mosaic_streaming": Case(ranks(3), 3, "mismatch", "data_imbalance", 0),
}


def launch(folder, name, mode):
    command = [*CASES[name].launcher(JOBS / f"{name}.py"), mode, folder]
    return run(folder, command, *FLAGS, env=environment(HF_HUB_OFFLINE=1))


@pytest.mark.parametrize("name", CASES)
def test_a_healthy_job_is_left_alone(tmp_path, name):
    watcher = launch(tmp_path, name, "healthy")
    assert (watcher.process.returncode, watcher.incidents(), watcher.warnings()) == (0, [], []), watcher.stderr


@pytest.mark.parametrize("name", CASES)
def test_a_fault_is_traced_to_the_users_line_and_the_librarys(tmp_path, name):
    case, script = CASES[name], JOBS / f"{name}.py"
    watcher = launch(tmp_path, name, "fault")
    found = [
        (x["cause"], x["reason"], x["dumps"], [(c["rank"], c["file"], c["line"]) for c in x["culprits"]])
        for x in watcher.incidents()
    ]
    culprit = case.culprit, str(script), line_of(script)
    assert found == [(case.cause, case.reason, case.world_size, [culprit])], watcher.stderr
    library = watcher.incidents()[0]["culprits"][0]["library"]
    assert case.library in library["file"] if case.library else library is None, watcher.stderr
    assert watcher.process.returncode == (0 if name == "elastic" else 86)


def test_a_callback_that_evaluates_on_one_rank_is_found_inside_the_trainer(tmp_path):
    watcher = launch(tmp_path, "hf_trainer", "callback")
    [incident] = watcher.incidents()
    assert (incident["cause"], [x["rank"] for x in incident["culprits"]]) == ("mismatch", [0]), watcher.stderr
    assert re.search(r"stacks part in .* into .*evaluate.* into training_step", watcher.stderr), watcher.stderr
    assert "if state.is_world_process_zero and state.global_step == 3:" in watcher.stderr
