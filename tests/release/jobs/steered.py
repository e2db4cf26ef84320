"""Steps until a file in the folder that its argument names orders the last rank to go wrong."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import stallwatch

orders = Path(sys.argv[1])
print(stallwatch.__file__, flush=True)
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
side = dist.new_group()
probe = stallwatch.Probe("answer", lambda: '{"confidence": NaN}', {"type": "object"}, every_steps=10)
stallwatch.check_batch_limit(10, 4)
while True:
    probe.step()
    if rank == size - 1:
        if (orders / "stall").exists():
            os.close(os.open(orders / "stall", os.O_RDONLY))  # stall
        if (orders / "mismatch").exists():
            dist.all_gather([torch.ones(2) for _ in range(size)], torch.ones(2))  # mismatch
        if (orders / "deadlock").exists():
            dist.barrier(side)  # deadlock
        if (orders / "raise").exists():
            raise ValueError("a bad batch")  # raise
        if (orders / "kill").exists():
            os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(torch.ones(4))
    time.sleep(0.1)
