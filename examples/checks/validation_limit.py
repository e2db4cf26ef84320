"""A validation limit of 10 is not a multiple of 4 micro-batches, so stage 0 runs out of data and the job hangs.

stallwatch run --on-incident abort -- torchrun --nproc-per-node 2 validation_limit.py [--repaired]
"""

import sys
from contextlib import suppress
from math import ceil

import torch
import torch.distributed as dist

import stallwatch

MICRO_BATCHES = 4
LIMIT = 8 if "--repaired" in sys.argv else 10

dist.init_process_group("gloo")
rank, last = dist.get_rank(), dist.get_world_size() - 1
stallwatch.check_batch_limit(LIMIT, MICRO_BATCHES, name="validation limit")

stage = torch.nn.Linear(8, 8)
inputs = iter(torch.utils.data.DataLoader(torch.randn(LIMIT, 4, 8), batch_size=None))
with torch.no_grad(), suppress(StopIteration):
    for _ in range(ceil(LIMIT / MICRO_BATCHES) * MICRO_BATCHES):
        activation = next(inputs) if rank == 0 else torch.empty(4, 8)
        if rank > 0:
            dist.recv(activation, rank - 1)
        if rank < last:
            dist.send(stage(activation), rank + 1)
dist.barrier()
dist.destroy_process_group()
