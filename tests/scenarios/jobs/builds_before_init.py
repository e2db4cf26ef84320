"""A healthy job. Rank 1 builds an extension before init_process_group, and rank 0 polls until that is done."""

import os
import sys
import time
from pathlib import Path

import torch.distributed as dist

built, seconds = Path(sys.argv[1], "built"), float(sys.argv[2])
if os.environ["RANK"] == "1":
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        sorted(str(number) for number in range(1000))
    built.touch()
else:
    while not built.exists():
        time.sleep(0.1)
    time.sleep(3)  # it follows a little later
dist.init_process_group("gloo")
dist.barrier()
dist.destroy_process_group()
