"""Checks what watching a rank on this node needs: the hook, the Flight Recorder, an agent and ptrace."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys

from grpclib.client import Channel
from grpclib.health.v1 import health_grpc, health_pb2

from stallwatch import bundle
from stallwatch.agent.inspection.errors import Unavailable
from stallwatch.agent.inspection.pyspy import read_stack
from stallwatch.service.doctor.result import CheckResult
from stallwatch.wire.endpoints import ENABLE_VARIABLE, SOCKET_VARIABLE

# This runs in a new process, so that torch is imported just as it is in a rank.
_TRY_TORCH = """
import json, sys
import torch, torch.distributed as dist
lifecycle = sys.modules.get("stallwatch.hook.lifecycle")
found = {"version": torch.__version__, "hook": bool(lifecycle and lifecycle.is_installed()), "recorders": []}
if dist.is_available():
    bindings = torch._C._distributed_c10d
    if hasattr(bindings, "_dump_fr_trace_json") and dist.is_gloo_available():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1))
        found["recorders"] += ["gloo"] if json.loads(bindings._dump_fr_trace_json(True, False)).get("entries") else []
        dist.destroy_process_group()
    if dist.is_nccl_available():
        from stallwatch.hook.backends import open_backend

        name = "nccl" if hasattr(bindings, "_dump_nccl_trace") and torch.__version__ < (2, 15) else "nccl2"
        found["recorders"] += [name] if open_backend(torch, name).is_recorded else []
print(json.dumps(found))
"""


def check_torch() -> list[CheckResult]:
    environment = {**os.environ, ENABLE_VARIABLE: "1", SOCKET_VARIABLE: os.devnull, "GLOO_SOCKET_IFNAME": "lo"}
    python, how = bundle.job_python(), ""
    if python != sys.executable:
        # stallwatch has an environment of its own, as with pipx, and `run` brings the hook to the job's.
        how = f" (tried in {python}, as under `stallwatch run`)"
        environment |= bundle.variables(environment)
    try:
        tried = subprocess.run([python, "-c", _TRY_TORCH], env=environment, capture_output=True, text=True, timeout=180)
        found = json.loads(tried.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        return [
            CheckResult("hook", False, "importing torch took over 3 minutes", "check the file system that holds torch")
        ]
    except (ValueError, IndexError):
        why = "".join(tried.stderr.splitlines()[-1:])
        return [
            CheckResult(
                "hook",
                False,
                f"a test run of torch in {python} failed: {why}",
                "activate the Python environment that your job uses, and run this there",
            )
        ]
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        fix = "unset TORCH_DEVICE_BACKEND_AUTOLOAD"
    else:
        complaint = next((line for line in tried.stderr.splitlines() if line.startswith("stallwatch:")), "")
        fix = f"use torch 2.5 or newer, and install stallwatch with pip in the same environment. {complaint}".strip()
    recorders, loads = found["recorders"], "loads" if found["hook"] else "does not load"
    hook = f"torch {found['version']} {loads} stallwatch's hook, which reports each rank's progress{how}"
    names = ("nccl2 (the NCCL backend of newer torch versions)" if name == "nccl2" else name for name in recorders)
    recorder = f"on for {' and '.join(names)}" if recorders else "off"
    return [
        CheckResult("hook", found["hook"], hook, fix),
        CheckResult(
            "recorder",
            bool(recorders),
            f"PyTorch's Flight Recorder, its log of recent collectives, is {recorder}",
            "unset TORCH_FR_BUFFER_SIZE and TORCH_NCCL_TRACE_BUFFER_SIZE, or set them to 2000; "
            "the gloo backend also needs torch 2.8 or newer",
        ),
    ]


async def check_agent(path: str) -> CheckResult:
    fix = (
        f"start `stallwatch agent`, or set {SOCKET_VARIABLE} to the socket of one that is running. "
        "You can ignore this if you use `stallwatch run`, which has its own agent"
    )
    with contextlib.closing(Channel(path=path)) as channel:
        try:
            await asyncio.wait_for(health_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()), 5)
        except Exception as error:
            why = getattr(error, "strerror", None) or type(error).__name__
            return CheckResult("agent", False, f"no agent answers on {path} ({why})", fix)
    return CheckResult("agent", True, f"an agent answers on {path}")


async def check_ptrace() -> CheckResult:
    """Checks that py-spy may read a process that it did not start, as it must for a rank."""
    fix = (
        "give the agent CAP_SYS_PTRACE, or set kernel.yama.ptrace_scope=0. Without this, stallwatch cannot name the "
        "line of a rank that is stuck while it holds Python's global interpreter lock (GIL)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True); input()"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as target:
        try:
            assert target.stdout is not None
            target.stdout.readline()
            await asyncio.to_thread(read_stack, target.pid)
        except Unavailable as error:
            return CheckResult("ptrace", False, str(error), fix)
        finally:
            target.kill()
    return CheckResult("ptrace", True, "stallwatch can read the stack of a frozen process, with py-spy")
