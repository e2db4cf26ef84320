"""One rank whose steps hold the GIL from start to end. It takes turns with other such jobs, by the clock.

Arguments: a file for the steps' times, its turn, the number of turns, and the seconds of Python in each step.
"""

import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests/scenarios/jobs"))

import torch
import torch.distributed as dist
from common import device, init, ones

turn, turns, work_s = int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])
turn_s = round(work_s, 3) + 0.006
init()
for _ in range(2000):
    dist.all_reduce(ones(4))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
with open(sys.argv[1], "w", buffering=1) as times:
    while True:
        time.sleep((turn * turn_s - time.monotonic()) % (turns * turn_s))
        began = time.monotonic()
        # It counts its own CPU time, so that the work is the same however fast the machine is just then.
        until = time.thread_time() + work_s
        while time.thread_time() < until:
            pass
        optimizer.zero_grad()
        loss = model(ones(2, 8)).sum()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss.detach())
        loss.item()
        print(began, time.monotonic() - began, file=times)
