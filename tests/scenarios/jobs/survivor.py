"""The last rank dies. The others catch the error, form a smaller group, and finish: survivor.py FOLDER."""

import os
import sys
import time
from pathlib import Path

import torch.distributed as dist
from common import join, rank, steps, world

folder = Path(sys.argv[1])
join()
if rank == world - 1:
    time.sleep(1.5)
    os._exit(1)
try:
    steps(1)
except RuntimeError:
    while not (folder / "go-on").exists():
        time.sleep(0.05)
    dist.destroy_process_group()
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world - 1)
steps(100)
dist.destroy_process_group()
