"""The job of docs/tutorial.md. It hangs when it is started with --bad-batch."""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def load_batch(step):
    batch = torch.randn(4, 8)
    if "--bad-batch" in sys.argv and dist.get_rank() == 1 and step == 12:
        batch[0, 0] = float("nan")
    return batch


def train_step(batch):
    optimizer.zero_grad()
    loss = model(batch).pow(2).mean()
    loss.backward()  # DDP calls all_reduce here, to average the gradients
    optimizer.step()


def save_checkpoint():
    """A real job would write files first, and then wait here for the other ranks."""
    dist.barrier()


dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(1, 21):
    batch = load_batch(step)
    is_bad = batch.isnan().any()
    if is_bad:
        save_checkpoint()
    else:
        train_step(batch)

if dist.get_rank() == 0:
    print("training finished")
dist.destroy_process_group()
