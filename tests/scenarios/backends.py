"""The ways to run a job: on gloo, on the rig with either of torch's NCCL backends, or on one real GPU."""

import functools
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.scenarios.harness import environment, torchrun

ROOT = Path(__file__).parents[2]
RIG = ROOT / "tests/rig/run"


@dataclass(frozen=True)
class Backend:
    """`name` is the product's word for the backend."""

    name: str
    python: Path = Path(sys.executable)
    on_rig: bool = False
    variables: dict = field(default_factory=dict)
    stall_after: int = 3

    def __str__(self):
        return self.name

    def command(self, script, *arguments, ranks=2):
        """Skips the test where the job cannot run."""
        if self.on_rig and (reason := _why_no_rig(self.python)):
            pytest.skip(reason)
        return [*[RIG] * self.on_rig, self.python, *torchrun(script, *arguments, ranks=ranks)[1:]]

    def environment(self, **extra):
        return environment(**self.variables, **extra)


def _on_rig(name):
    return Backend(name, ROOT / f".venv-{name}/bin/python", True, {"BACKEND": "nccl", "RIG_SYNC_SPINS": 0}, 4)


def on_one_gpu(name):
    """Ranks that claim different hosts talk through sockets, so they can share a GPU."""
    variables = {
        "BACKEND": "nccl",
        "ONE_GPU": 1,
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": 1,
        "NCCL_NVLS_ENABLE": 0,
        "NCCL_MNNVL_ENABLE": 0,
        "NCCL_MAX_CTAS": 2,
    }
    return Backend(name, variables=variables, stall_after=8)


GLOO, LEGACY_NCCL, NCCL2 = Backend("gloo"), _on_rig("nccl"), _on_rig("nccl2")
ON_RIG = (LEGACY_NCCL, NCCL2)


@functools.cache
def _why_no_rig(python):
    """Builds it too. A compiler that is there and fails is an error, and no reason to skip."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the rig needs Linux on x86-64"
    if not python.exists():
        return f"needs {python.parents[1].name}, which `make test-nccl` sets up"
    version = shutil.which("g++") and subprocess.check_output(["g++", "-dumpversion"], text=True)
    if not version or int(version.split(".")[0]) < 12:
        return "the rig needs g++ 12 or newer"
    subprocess.run([RIG, python, "-c", ""], check=True)
    return ""
