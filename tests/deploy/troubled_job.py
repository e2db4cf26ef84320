"""Rank 1 has a slow loader, another learning rate and a failing probe. It hangs while the file argv[1] exists."""

import datetime
import os
import sys
import time

import torch
import torch.distributed as dist

import stallwatch

dist.init_process_group("gloo")
rank = dist.get_rank()
group = dist.new_group(timeout=datetime.timedelta(seconds=60))
probe = stallwatch.Probe("answer", run=lambda: "NaN" if rank else "1", schema={"type": "number"}, every_steps=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01 * (rank + 1))
for _ in torch.utils.data.DataLoader(range(10**6), collate_fn=lambda batch: time.sleep(0.25 * rank)):
    time.sleep(0.1)
    while rank and os.path.exists(sys.argv[1]) and not time.sleep(1):  # culprit
        pass
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    probe.step()
