"""The job that record.py records: DDP with two more groups. It trains, stalls, goes on, and ends in a mismatch."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

CULPRIT, STEP_S, TRAIN_S = 5, 0.2, 60.0
rank, marks = int(os.environ["RANK"]), Path(sys.argv[1])
device = torch.device("cuda", rank)
torch.cuda.set_device(device)
dist.init_process_group("nccl")
tensor, data = dist.new_group(group_desc="tensor"), dist.new_group(group_desc="data")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loss = torch.ones(4096, device=device)


def compute_metrics():
    while not (marks / "go_on").exists():
        time.sleep(0.5)


def train_step(batch, fault):
    time.sleep(STEP_S)
    output = model(batch.to(device))
    for group in (tensor, data) * 3:
        dist.all_reduce(loss, group=group)
    output.sum().backward()
    optimizer.step()
    torch.cuda.synchronize()
    if rank == CULPRIT and fault:
        (marks / fault).touch()
        if fault == "stalled":
            compute_metrics()
        else:
            dist.broadcast(loss, 0)
    dist.all_reduce(loss)
    torch.cuda.synchronize()


faults = {round(TRAIN_S / STEP_S): "stalled", round(TRAIN_S / STEP_S) + 20: "mismatch"}
for step, batch in enumerate(DataLoader(torch.ones(100_000, 64), batch_size=8)):
    train_step(batch, faults.get(step))
