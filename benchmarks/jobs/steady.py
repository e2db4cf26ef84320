"""A small DDP job with a full Flight Recorder, on any backend. Arguments: a folder, and the seconds of a step.

Once the folder has a file `strike`, rank 0 calls a collective of its own.
"""

import os
import sys
import threading
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests/scenarios/jobs"))

import torch
import torch.distributed as dist
from common import device, init, ones, rank

folder, step_s = Path(sys.argv[1]), float(sys.argv[2])
init()
for _ in range(int(os.environ.get("TORCH_FR_BUFFER_SIZE", 2000))):
    dist.all_reduce(ones(4))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
[hook] = [thread for thread in threading.enumerate() if thread.name == "stallwatch"]
(folder / f"{os.getpid()}.rank").write_text(str(hook.native_id))
hook_clock, hook_s = time.pthread_getcpuclockid(hook.ident), 0.0
while True:
    # The hook cannot have held the GIL for longer than it has run since the last step.
    before_s, hook_s = hook_s, time.clock_gettime(hook_clock)
    if hook_s - before_s > 0.005:
        with open(folder / "holds", "a") as holds:
            print(time.monotonic(), hook_s - before_s, file=holds)
    time.sleep(step_s)
    optimizer.zero_grad()
    loss = model(ones(2, 8)).sum()
    if rank == 0 and (folder / "strike").exists():
        (folder / "fault").write_text(repr(time.time()))
        dist.broadcast(ones(4), 0)
    loss.backward()
    optimizer.step()
    loss.item()
