"""A healthy training script in the usual style, with its usual conditions and jumps. Tests plant bugs in copies."""

import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
ddp_rank = int(os.environ["RANK"])
master_process = ddp_rank == 0
max_iters, eval_interval, log_interval, eval_only, always_save = 30, 10, 5, False, True
torch.manual_seed(ddp_rank)
raw_model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 1))
model = DistributedDataParallel(raw_model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def get_batch(iter_num):
    return torch.randn(4, 16) * (100 if (ddp_rank, iter_num) == (1, 12) else 1)


@torch.no_grad()
def estimate_loss():
    return raw_model(torch.randn(4, 16)).tanh().pow(2).mean().item()


iter_num, best_loss = 0, 1e9
while True:
    iter_num += 1
    if iter_num > max_iters:
        break
    if iter_num % eval_interval == 0 and master_process:
        val_loss = estimate_loss()
        if val_loss < best_loss or always_save:
            best_loss = val_loss
    if iter_num == 1 and eval_only:
        break
    loss = model(get_batch(iter_num)).abs().mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if iter_num % log_interval == 0 and master_process:
        print(f"iter {iter_num}: loss {loss.item():.4f}")
    time.sleep(0.02)
dist.destroy_process_group()
