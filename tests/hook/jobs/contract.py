"""Takes two ranks through known states, and saves what rank 0's hook says in each, in the folder argv[1]."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.append(str(Path(__file__).parents[2] / "scenarios/jobs"))
from common import init, ones, rank, steps, wait_for_device

from stallwatch.hook import lifecycle
from stallwatch.hook.cadence import Timing
from stallwatch.model.heartbeat import FromHook, InspectRank
from stallwatch.wire import codec

folder, thread = Path(sys.argv[1]), ThreadPoolExecutor(1)


def ask(**request):
    return thread.submit(lifecycle._installed[0]._observer.inspect, InspectRank(1, **request), Timing()).result()


def save(name, is_finished=True, force=True):
    while rank == 0 and is_finished and any(lane.outstanding for lane in ask().heartbeat.lanes):
        time.sleep(0.05)
    if rank == 0:
        (folder / name).write_bytes(codec.encode(FromHook(inspection=ask(entries=True, frames=True, force=force))))


init()
steps(3)
save("idle", force=False)
save("three finished")

while rank == 1 and not (folder / "one open").exists():
    time.sleep(0.05)
work = dist.broadcast(ones(2, 3, dtype=torch.int32), 1, async_op=True)  # the open call
save("one open", is_finished=False)
work.wait()
wait_for_device()

for _ in range(2):
    dist.recv(ones(1), 0) if rank else dist.send(ones(1), 1)
steps(1)
save("after transfers")
dist.destroy_process_group()
