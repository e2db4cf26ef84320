"""Checks the rig itself: run torchrun --standalone --nproc-per-node 3 selftest.py [BACKEND]"""

import os
import pickle
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

backend = sys.argv[1] if len(sys.argv) > 1 else "nccl"
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group(backend)
rank, world = dist.get_rank(), dist.get_world_size()
left, right = (rank - 1) % world, (rank + 1) % world


def own(size: int = 4) -> torch.Tensor:
    return torch.full((size,), float(rank), device="cuda")


def check(name: str, found: object, expected: object) -> None:
    assert found == expected, f"{name} on rank {rank}: {found} is not {expected}"
    if rank == 0:
        print(f"ok {name}", flush=True)


dist.all_reduce(total := own(1))
check("all_reduce", total.item(), sum(range(world)))
dist.broadcast(copy := own(1), src=1)
check("broadcast", copy.item(), 1)
dist.all_gather(parts := [own(1) for _ in range(world)], own(1))
check("all_gather", [part.item() for part in parts], list(range(world)))
dist.all_to_all_single(mixed := own(world), own(world))
check("all_to_all", mixed.tolist(), list(range(world)))
received = own(1 << 20)
for work in dist.batch_isend_irecv(
    [dist.P2POp(dist.isend, own(1 << 20), right), dist.P2POp(dist.irecv, received, left)]
):
    work.wait()
check("batch_isend_irecv", received[-1].item(), left)
pair = dist.new_group([0, 1])
if rank < 2:
    dist.all_reduce(total := own(1), group=pair)
    check("subgroup", total.item(), 1)

dist.barrier()
if rank == 1:
    time.sleep(2)
dist.all_reduce(total := own(1))
is_done = torch.cuda.current_stream().query()
check("the CPU runs ahead of a waiting stream", is_done and rank != 1, False)
check("item() waits for the stream", total.item(), sum(range(world)))

model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)).cuda())
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    model(torch.randn(4, 8).cuda()).pow(2).mean().backward()
    optimizer.step()
torch.cuda.synchronize()
check("DDP", True, True)

bindings = torch._C._distributed_c10d
is_legacy = type(dist.group.WORLD._get_backend(torch.device("cuda"))).__name__ == "ProcessGroupNCCL"
if is_legacy or "backend" in bindings._dump_fr_trace.__doc__:  # torch 2.14 cannot dump nccl2
    name = "nccl" if is_legacy else "nccl2"
    first = pickle.loads(bindings._dump_nccl_trace() if is_legacy else bindings._dump_fr_trace(backend=name))[
        "entries"
    ][0]
    check(f"Flight Recorder of {name}", (first["profiling_name"], first["state"]), (f"{name}:all_reduce", "completed"))
dist.destroy_process_group()
