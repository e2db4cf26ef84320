"""Rank 1 hangs once, and writes to the file argv[1] how long the job went without a step.

With argv[2], the hang ends after that many seconds. Otherwise it lasts until the job is restarted.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import init, ones, rank, wait_for_device

LOADING_S = 4
STEPS = 160  # long enough for several points in the chart of step times
file, hang_s = Path(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else 3600
began = file.with_suffix(".began")
is_restart = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
weight = ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
init()
dist.all_reduce(ones(1))
time.sleep(LOADING_S * is_restart)
for step in range(STEPS):
    if rank == 1 and step == 30 and not is_restart:
        began.write_text(str(time.time()))
        time.sleep(hang_s)
    weight.grad = ones(4)
    dist.all_reduce(weight.grad)
    wait_for_device()
    optimizer.step()
    if rank == 1 and began.exists() and not file.exists():
        file.write_text(str(time.time() - float(began.read_text())))
    time.sleep(0.1)
dist.destroy_process_group()
