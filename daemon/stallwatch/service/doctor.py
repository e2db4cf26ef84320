"""Tries each thing that stallwatch depends on, for real."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass

from grpclib.client import Channel
from grpclib.health.v1 import health_grpc, health_pb2

from stallwatch.agent.inspection.pyspy import Unavailable, read_stack
from stallwatch.settings.schema import Settings
from stallwatch.wire.endpoints import ENABLE_VARIABLE, SOCKET_VARIABLE, find_socket

# Torch is tried in a process of its own, as a rank would meet it.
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


@dataclass(frozen=True)
class Finding:
    subject: str
    ok: bool
    detail: str
    fix: str = ""


def examine(settings: Settings) -> list[Finding]:
    return [*_torch(), asyncio.run(_agent(str(settings.socket or find_socket()))), asyncio.run(_ptrace())]


def _torch() -> list[Finding]:
    environment = {**os.environ, ENABLE_VARIABLE: "1", SOCKET_VARIABLE: os.devnull, "GLOO_SOCKET_IFNAME": "lo"}
    try:
        tried = subprocess.run(
            [sys.executable, "-c", _TRY_TORCH], env=environment, capture_output=True, text=True, timeout=180
        )
        found = json.loads(tried.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        return [Finding("hook", False, "importing torch took over 3 minutes", "check the file system that holds torch")]
    except (ValueError, IndexError):
        why = "".join(tried.stderr.splitlines()[-1:])
        return [
            Finding("hook", False, f"torch does not start: {why}", "install stallwatch in the environment that trains")
        ]
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        fix = "unset TORCH_DEVICE_BACKEND_AUTOLOAD"
    else:
        complaint = next((line for line in tried.stderr.splitlines() if line.startswith("stallwatch:")), "")
        fix = f"use torch 2.5 or newer, and install stallwatch with pip beside it. {complaint}".strip()
    recorders = found["recorders"]
    return [
        Finding(
            "hook", found["hook"], f"torch {found['version']} {'loads' if found['hook'] else 'does not load'} it", fix
        ),
        Finding(
            "recorder",
            bool(recorders),
            f"on for {' and '.join(recorders)}" if recorders else "nothing is recorded",
            "unset TORCH_FR_BUFFER_SIZE and TORCH_NCCL_TRACE_BUFFER_SIZE, or make them 2000; gloo needs torch 2.8",
        ),
    ]


async def _agent(path: str) -> Finding:
    fix = f"start `stallwatch agent`, or set {SOCKET_VARIABLE} to its socket; `stallwatch run` needs none"
    with contextlib.closing(Channel(path=path)) as channel:
        try:
            await asyncio.wait_for(health_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()), 5)
        except Exception as error:
            return Finding(
                "agent", False, f"no answer on {path} ({getattr(error, 'strerror', None) or type(error).__name__})", fix
            )
    return Finding("agent", True, f"answers on {path}")


async def _ptrace() -> Finding:
    """py-spy is a sibling of the process that it reads, as it is of a rank."""
    fix = (
        "give the agent CAP_SYS_PTRACE, or set kernel.yama.ptrace_scope=0; without it a rank that holds the GIL has "
        "no line"
    )
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True); input()"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as target:
        try:
            assert target.stdout is not None
            target.stdout.readline()
            await read_stack(target.pid)
        except Unavailable as error:
            return Finding("ptrace", False, str(error), fix)
        finally:
            target.kill()
    return Finding("ptrace", True, "py-spy can read a process's stack")
