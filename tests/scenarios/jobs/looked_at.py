"""Steps with a loss of NaN until a file in the folder that its argument names says otherwise."""

import ctypes
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import join, ones, rank, wait_for_device, world

import stallwatch

folder = Path(sys.argv[1])
join()
steps, total, done = 0, 0.0, False
while not done:
    stallwatch.watch_numerics(torch.tensor(float("nan")))
    orders = torch.tensor([float((folder / name).exists()) for name in ("stop", "sleep", "hold")])
    values = torch.cat([orders, torch.tensor([rank + 1.0])]).to(ones(1).device)
    dist.all_reduce(values)
    wait_for_device()
    done, sleeps, holds, part = values.tolist()
    steps, total = steps + 1, total + part
    if holds and rank == world - 1:
        ctypes.PyDLL(None).sleep(600)  # holds the GIL
    if sleeps or holds:
        time.sleep(600)  # asleep
    time.sleep(0.02)
os.write(1, f"rank {rank} mean {total / steps}\n".encode())
dist.destroy_process_group()
