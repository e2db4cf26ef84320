"""A job in which something is not as the hook expects. argv[1] says what. argv[2] is a file to wait for."""

import os
import sys
import time

from stallwatch.model import backends

if sys.argv[1] == "newer_torch":
    backends.NEWEST_TESTED_TORCH = (2, 0)

import torch
import torch.distributed as dist

if sys.argv[1] == "changed_status":
    torch._C._distributed_c10d._dump_fr_trace_json = lambda *_, **__: b'{"pg_status":{"0":{"renamed":1}}}'
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if sys.argv[1] == "newer_torch" and dist.get_rank() == 2:
    dist.barrier()
while sys.argv[1] == "changed_status" and dist.get_rank() == 0 and not os.path.exists(sys.argv[2]):
    time.sleep(0.1)
dist.all_reduce(torch.ones(1))
