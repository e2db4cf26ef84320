"""What lets one job run on any backend. BACKEND is gloo unless set. With ONE_GPU, all ranks share the first GPU."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
BACKEND = os.environ.get("BACKEND", "gloo")
MIXED = "cpu:gloo,cuda:nccl"
LARGE = 1 << 22  # elements. NCCL lets a smaller send finish before it is received.
device = torch.device("cpu")
if BACKEND == "nccl":
    device = torch.device("cuda", 0 if "ONE_GPU" in os.environ else rank)
    if "ONE_GPU" in os.environ:
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"  # NCCL refuses two ranks of one host on one GPU
    torch.cuda.set_device(device)
    torch.ones(1, device=device).mul_(2)  # loading a kernel later would wait for those that hang


def ones(*shape, **options):
    return torch.ones(*shape, device=device, **options)


def init(backend=BACKEND, eager=False, **options):
    """`eager` binds the device, so that NCCL connects at once and new_group splits the world."""
    dist.init_process_group(backend, **options, **({"device_id": device} if eager and BACKEND == "nccl" else {}))


def join(backend=BACKEND, **options):
    init(backend, **options)
    steps(4)


def wait_for_device():
    if BACKEND == "nccl":
        torch.cuda.synchronize()


def steps(count):
    for _ in range(count):
        dist.all_reduce(ones(4))
        wait_for_device()
        time.sleep(0.02)


def exchange_in_a_ring():
    ring = [
        dist.P2POp(dist.isend, ones(LARGE), (rank + 1) % world),
        dist.P2POp(dist.irecv, ones(LARGE), (rank - 1) % world),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    wait_for_device()


def compute(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        sorted(range(2000), key=str)


class InBackward(torch.autograd.Function):
    """Calls a function during backward, which on a GPU runs on autograd's own thread."""

    @staticmethod
    def forward(context, tensor, function):
        context.function = function
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        context.function()
        return gradient, None


def train_on_a_thread(function):
    """As Ray Train does, which joins the group on one thread and trains on another."""
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def join_engine_group(number, folder):
    """A group that is built by hand, as trainers do to send weights to an inference engine."""
    store = dist.FileStore(str(Path(folder, "engine-store")), 2)
    group, _ = dist.distributed_c10d._new_process_group_helper(
        2, number, [], dist.Backend("gloo"), store, group_name="weights", timeout=dist.default_pg_timeout
    )
    dist.distributed_c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
    return group


def start_engine(folder, delay_s):
    """A process outside the job. It joins one all_reduce after the delay, and ends when its parent does."""
    command = [sys.executable, __file__, folder, str(delay_s)]
    engine = subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | {"STALLWATCH": "0", "BACKEND": "gloo"})
    from stallwatch import pause  # here, because other jobs run where stallwatch is not installed

    with pause("engine start"):  # on a busy machine, its import of torch outlasts a test's stall_after
        return engine, join_engine_group(0, folder)


def run_engine(folder, delay_s):
    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0))).start()
    group = join_engine_group(1, folder)
    time.sleep(delay_s)
    group.allreduce([torch.ones(4)]).wait()


def run(scenarios):
    """Runs the function that the first argument names. The second is a folder for the job to use."""
    scenarios[sys.argv[1]]()
    wait_for_device()


if __name__ == "__main__":
    run_engine(sys.argv[1], float(sys.argv[2]))
