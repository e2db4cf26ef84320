"""Each rank drops the broken samples of its own shard, so epochs differ in length and the job hangs.

stallwatch run --on-incident abort -- torchrun --nproc-per-node 2 dropped_samples.py [--repaired]
"""

import sys
import time

import torch
import torch.distributed as dist

import stallwatch

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
samples = torch.randn(240, 8)
samples[1:24:2] = torch.nan


def without_broken(rows: torch.Tensor) -> torch.Tensor:
    kept = rows[rows.isfinite().all(dim=1)]
    stallwatch.count_skipped(len(rows) - len(kept))
    return kept


if "--repaired" in sys.argv:  # drop first, then split into equal shards
    clean = without_broken(samples)
    shard = clean[rank::world_size][: len(clean) // world_size]
else:
    shard = without_broken(samples[rank::world_size])

for batch in torch.utils.data.DataLoader(shard, batch_size=4):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    time.sleep(0.1)  # stands in for a larger model
dist.barrier()
dist.destroy_process_group()
