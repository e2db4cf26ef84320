"""Each rank starts a child in a session of its own, which the launcher does not end. Then the ranks disagree."""

import subprocess
import sys
from pathlib import Path

import torch.distributed as dist
from common import join, ones, rank

join()
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
Path(sys.argv[1], f"child{child.pid}").touch()
dist.barrier()
if rank == 0:
    dist.all_reduce(ones(1))
else:
    dist.barrier()
