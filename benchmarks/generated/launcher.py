"""A fork server that stands in for torchrun, so that torch is imported once and not in every rank.

It reads the paths of job folders from its input, and forks a launcher for each. As under torchrun, that launcher is
the parent of the ranks and holds their store. The ranks leave through the interpreter's ordinary exit.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import time
import uuid
from importlib.metadata import entry_points
from pathlib import Path

import torch
import torch.distributed as dist
from faults import faulty_plan
from folder import JobFolder
from job import Rank
from plan import Plan, healthy_plan

# What the hook and DDP would otherwise import in every rank.
SLOW_IMPORTS = (
    "grpclib.client",
    "google.protobuf.descriptor_pool",
    "google.protobuf.internal.builder",
    "torch._dynamo",
)
POLL_S = 0.1  # torchrun's


def serve() -> JobFolder:
    """Returns only in a new launcher."""
    sys.modules.setdefault("triton", None)  # it is not used, and would report the frozen objects as leaks
    for name in SLOW_IMPORTS:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    assert not torch.cuda.is_initialized()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready", flush=True)
    for line in sys.stdin:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return JobFolder(Path(line.rstrip("\n")))
    os._exit(0)


def launch(plan: Plan, folder: JobFolder) -> None:
    """Returns only in a new rank."""
    server = os.getppid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log_to(folder.path / "launcher.log")
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    os.environ.update(environment(plan, port))
    running = {}
    for rank in range(plan.world_size):
        if (pid := os.fork()) == 0:
            listener.close()
            log_to(folder.path / f"rank-{rank}.log")
            os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)))
            return
        running[pid] = rank
    try:
        # The store starts a thread, so it comes after the forks.
        _store = dist.TCPStore(
            "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        supervise(plan, folder, running, server)
    finally:
        for pid in running:
            os.kill(pid, signal.SIGKILL)
        for pid in running:
            os.waitpid(pid, 0)
        folder.mark("gone")
    os._exit(0)


def supervise(plan: Plan, folder: JobFolder, running: dict[int, int], server: int) -> None:
    statuses: dict[int, int] = {}
    may_end_peers = plan.launcher_ends_peers
    while running and os.getppid() == server and not folder.read("stop"):
        time.sleep(POLL_S)
        for pid in list(running):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                statuses[running.pop(pid)] = os.waitstatus_to_exitcode(status)
                folder.write("statuses", statuses)
        if may_end_peers and any(statuses.values()):
            may_end_peers = False
            for pid in running:
                os.kill(pid, signal.SIGTERM)


def environment(plan: Plan, port: int) -> dict[str, str]:
    variables = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(plan.world_size))
    freezes = plan.fault and plan.fault.kind == "gpu_freezes"
    return variables | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": str(uuid.uuid4()),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "RIG_SYNC_SPINS": str(int(plan.spins)),
        "RIG_SLOW": plan.slow_gpu,
        "RIG_FREEZE": f"{plan.fault.rank}:{plan.fault.kernel}" if freezes else "",
    }


def log_to(path: Path) -> None:
    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)


def main() -> None:
    hooks = entry_points(group="torch.backends", name="stallwatch")
    folder = serve()
    order = folder.read("order")
    plan = (faulty_plan if order["is_faulty"] else healthy_plan)(order["seed"], order["backend"])
    launch(plan, folder)
    if order["socket"]:
        # With these set, `import torch` ends by calling the same entry point.
        os.environ.update(STALLWATCH="1", STALLWATCH_SOCKET=order["socket"], STALLWATCH_JOB=folder.name)
        hooks["stallwatch"].load()()
    Rank(plan, folder).run()


if __name__ == "__main__":
    main()
