"""Trains with checkpoints, and resumes from the latest: resumable.py FOLDER STEPS FAULT...

A fault such as `stall@7` strikes the last rank once, at step 7. With `stall@7!` it strikes in every attempt. Rank 0
adds a line to `attempts` when it starts and one to `steps` for each step, and writes a digest to `weights` at the end.
"""

import hashlib
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from common import device, init, rank, world

folder, steps, faults = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
STEP_S, SAVE_EVERY = float(os.environ.get("STEP_S", 0.02)), int(os.environ.get("SAVE_EVERY", 5))


def strike(step):
    for fault in faults:
        kind, _, when = fault.partition("@")
        if when.rstrip("!") != str(step) or ((folder / fault).exists() and not when.endswith("!")):
            continue
        (folder / fault).write_text(os.environ.get("SLURMD_NODENAME", ""))
        if kind == "stall":
            time.sleep(3600)  # stall
        elif kind == "mismatch":
            dist.broadcast(torch.ones(3, device=device), 0)  # mismatch
        elif kind == "raise":
            raise ValueError("a bad sample")  # raise
        elif kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif kind.startswith("xid"):
            with Path(os.environ["FAKE_NVML"], "xids").open("a") as events:
                events.write("0 79\n")
            time.sleep(3600 if kind == "xid-hang" else 1)
            raise RuntimeError("CUDA error: unspecified launch failure")


def heartbeats():
    """nvidia-resiliency-ext's launcher needs a call in each step."""
    if "FT_RANK_MONITOR_IPC_SOCKET" not in os.environ:
        return lambda: None
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    monitor = RankMonitorClient()
    monitor.init_workload_monitoring()
    return monitor.send_heartbeat


def train():
    torch.manual_seed(0)
    saved, beat = folder / "checkpoint", heartbeats()
    start, weights = torch.load(saved) if saved.exists() else (0, torch.randn(8))
    if rank == 0:
        with (folder / "attempts").open("a") as attempts:
            attempts.write(f"{start} {os.environ.get('SLURM_JOB_NODELIST', '')}\n")
    for step in range(start, steps):
        if rank == world - 1:
            strike(step)
        began = time.monotonic()
        time.sleep(STEP_S)
        sample = torch.randn(8, generator=torch.Generator().manual_seed(step * world + rank))
        gradient = ((weights @ sample - 1) * sample).to(device)
        dist.all_reduce(gradient)
        weights -= 0.01 * gradient.cpu()
        beat()
        if rank == 0:
            with (folder / "steps").open("a") as times:
                times.write(f"{step} {time.monotonic() - began}\n")
        if rank == 0 and (step + 1) % SAVE_EVERY == 0:
            torch.save((step + 1, weights), folder / "draft")
            (folder / "draft").replace(saved)
    if rank == 0:
        (folder / "weights").write_text(hashlib.sha256(repr(weights.tolist()).encode()).hexdigest())


init(timeout=timedelta(seconds=float(os.environ.get("TIMEOUT_S", 600))))
train()
dist.destroy_process_group()
