import os
import subprocess
import sys

import pytest

from stallwatch.hook import identity, server
from stallwatch.hook.backends.recorder import turn_buffer_on
from stallwatch.runtime import headroom
from tests.scenarios.harness import environment

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "a", "MASTER_PORT": "1", "TORCHELASTIC_RUN_ID": "none"}
SLURM = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "2", "SLURM_NTASKS": "3", "SLURM_JOB_NAME": "sft"}


@pytest.fixture
def claim(monkeypatch):
    def under(variables, *argv):
        monkeypatch.setattr(os, "environ", dict(variables))
        monkeypatch.setattr(sys, "orig_argv", ["python", *(argv or ["train.py"])])
        return identity.from_environment()

    return under


@pytest.mark.parametrize(
    ("variables", "argv", "expected"),
    [
        (TORCHRUN, (), (1, 4)),
        (SLURM, (), (2, 3)),
        (SLURM | TORCHRUN, (), (1, 4)),
        ({}, (), None),
        (SLURM, ("/bin/torchrun", "train.py"), None),
        (TORCHRUN, ("-m", "torch.distributed.run"), None),
        (TORCHRUN, ("/bin/accelerate", "launch"), None),
        (TORCHRUN | {"RANK": "9"}, (), None),
        (TORCHRUN | {"WORLD_SIZE": "many"}, (), None),
    ],
)
def test_who_is_a_rank_before_torch_says_so(claim, variables, argv, expected):
    hello = claim(variables, *argv)
    assert (hello and (hello.rank, hello.world_size)) == expected


def test_a_child_of_a_rank_is_not_that_rank(claim, monkeypatch):
    assert claim(TORCHRUN)
    inherited = dict(os.environ)
    monkeypatch.setattr(os, "getpid", lambda: 1 << 30)
    assert claim(inherited) is None
    assert claim(inherited | {"RANK": "2"}).rank == 2


def test_the_name_comes_from_the_user_then_slurm(claim):
    assert claim(SLURM).job == "sft-7"
    assert claim(SLURM | {"STALLWATCH_JOB": "mine"}).job == "mine"


@pytest.mark.parametrize(
    ("before", "bindings", "after"),
    [
        ({}, {"_dump_fr_trace": 1}, {"TORCH_FR_BUFFER_SIZE": "2000"}),
        ({}, {}, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}),
        ({"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}, {"_dump_fr_trace": 1}, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}),
    ],
)
def test_the_buffer_is_turned_on_unless_the_user_has_chosen(monkeypatch, before, bindings, after):
    monkeypatch.setattr(os, "environ", dict(before))
    turn_buffer_on(type("Bindings", (), bindings))
    assert os.environ == after


@pytest.mark.parametrize(("setting", "free"), [("off", 1e9), ("auto", 100)])
def test_the_worker_server_stays_off(monkeypatch, setting, free):
    monkeypatch.setenv("STALLWATCH_WORKER_SERVER", setting)
    monkeypatch.setattr(headroom, "free_threads", lambda: free)
    assert server.start(type("Bindings", (), {"_WorkerServer": staticmethod(pytest.fail)})) == -1


def test_with_the_variable_unset_nothing_more_is_imported():
    code = "import sys, torch; print([name for name in sys.modules if name.startswith(('stallwatch', 'grpc'))])"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment(), text=True) == "['stallwatch']\n"


def test_a_broken_hook_does_not_break_the_import_of_torch():
    code = "import sys; sys.modules['grpclib'] = None; import torch; print('trains')"
    done = subprocess.run([sys.executable, "-c", code], env=environment(STALLWATCH=1), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "trains\n")
    [line] = done.stderr.strip().splitlines()
    assert line.startswith("stallwatch: the hook is off")
