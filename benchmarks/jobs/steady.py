"""A small DDP job with a full Flight Recorder, on any backend. Arguments: a folder, and the seconds of a step.

Once the folder has a file `strike`, rank 0 calls a collective of its own.
"""

import json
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
for _ in range(2000):
    dist.all_reduce(ones(4))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
hook = [str(thread.native_id) for thread in threading.enumerate() if thread.name == "stallwatch"]
(folder / f"{os.getpid()}.rank").write_text(json.dumps(hook))
while True:
    time.sleep(step_s)
    optimizer.zero_grad()
    loss = model(ones(2, 8)).sum()
    if rank == 0 and (folder / "strike").exists():
        (folder / "fault").write_text(repr(time.time()))
        dist.broadcast(ones(4), 0)
    loss.backward()
    optimizer.step()
    loss.item()
