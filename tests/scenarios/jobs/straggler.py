"""Trains until it is killed. Sleeps stand in for a device, so that ranks do not compete for the CPU.

Arguments: the layout (ddp or pipeline), the seconds of a step, and the share by which the last rank is slower.
"""

import sys
import time

import torch
import torch.distributed as dist
from common import device, init, wait_for_device
from torch.nn.parallel import DistributedDataParallel

layout, step_s, slower = sys.argv[1], float(sys.argv[2]), float(sys.argv[3])
init()
rank, last = dist.get_rank(), dist.get_world_size() - 1
model = DistributedDataParallel(torch.nn.Linear(64, 64).to(device))
batch = torch.ones(128, 64, device=device)


def compute():
    time.sleep(step_s)


def augment():
    if rank == last:
        time.sleep(slower * step_s)  # culprit


print("training since", time.time(), flush=True)
while True:
    if layout == "pipeline" and rank > 0:
        dist.irecv(batch, rank - 1).wait()
        wait_for_device()
    augment()
    compute()
    if layout == "ddp":
        model(batch).sum().backward()
    elif rank < last:
        dist.isend(batch, rank + 1).wait()
    wait_for_device()
