"""Healthy jobs that look like faults, chosen by the first argument. Each outlasts the stall threshold or a proof."""

import os
import sys
import threading
import time

import torch
import torch.distributed as dist
from common import (
    BACKEND,
    LARGE,
    MIXED,
    InBackward,
    compute,
    device,
    exchange_in_a_ring,
    init,
    join,
    ones,
    rank,
    run,
    start_engine,
    steps,
    train_on_a_thread,
    wait_for_device,
)
from torch.nn.parallel import DistributedDataParallel

LONG_S = float(os.environ["LONG_S"])  # more than the stall threshold
BRIEF_S = 3.0  # less than the threshold, but more than a proof takes


def async_save():
    import torch.distributed.checkpoint as checkpoint

    init(MIXED if BACKEND == "nccl" else "gloo")
    saver = dist.new_group() if BACKEND == "gloo" else None  # two threads cannot share one backend of a group
    model = DistributedDataParallel(torch.nn.Linear(64, 1).to(device))
    saving = None
    for step in range(60):
        model(ones(4, 64)).sum().backward()
        wait_for_device()
        if step % 10 == 5:
            if saving:
                saving.result()
            saving = checkpoint.async_save(
                model.state_dict(), checkpoint_id=f"{sys.argv[2]}/{step}", process_group=saver
            )
        compute(BRIEF_S if (rank, step) == (0, 50) else 0.01)
    saving.result()


def wait_on_a_future():
    join()
    model = DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
    for step in range(6):
        model(ones(4)).backward()
        wait_for_device()
        if (rank, step) == (0, 3):
            result = torch.futures.Future()
            threading.Timer(BRIEF_S, result.set_result, [0.9]).start()
            result.wait()


def slow_to_the_first_ring():
    init()
    compute(LONG_S if rank == 1 else 0)
    for _ in range(5):
        exchange_in_a_ring()


def subgroups_and_pipeline():
    init(eager=True)
    compute(BRIEF_S if rank == 3 else 0)
    stage = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    for step in range(6):
        for _ in range(2):
            dist.send(ones(LARGE), rank + 2) if rank < 2 else dist.recv(ones(LARGE), rank - 2)
        dist.all_reduce(ones(4), group=stage)
        exchange_in_a_ring()
        compute(LONG_S if (rank, step) == (3, 3) else 0)


def receive_posted_early():
    join()
    pipe = dist.new_group()
    for late in (0, BRIEF_S):
        pending = dist.irecv(ones(4), 0, pipe) if rank == 1 and late else None
        for _ in range(3):
            dist.all_reduce(total := ones(4))
            total.cpu()  # to wait for the whole device would be to wait for the receive
        if rank == 0:
            time.sleep(late)
            dist.send(ones(4), 1, pipe)
        elif rank == 1:
            (pending or dist.irecv(ones(4), 0, pipe)).wait()
        steps(1)


def work_in_backward():
    join()
    InBackward.apply(ones(1, requires_grad=True), lambda: compute(LONG_S if rank == 1 else 0)).backward(ones(1))


def work_on_the_training_thread():
    def train():
        for step in range(6):
            compute(LONG_S if (rank, step) == (1, 3) else 0)
            dist.all_reduce(ones(4))
            wait_for_device()

    init()
    train_on_a_thread(train)


def engine_is_late():
    join()
    if rank == 0:
        engine, weights = start_engine(sys.argv[2], delay_s=2)
        dist.all_reduce(torch.ones(4), group=weights)
        engine.communicate()


def work_with_blocking_waits():
    join()
    compute(LONG_S if rank == 0 else 0)


def deep_run_ahead():
    """The rig makes each kernel slow."""
    join()
    gradients = ones(64)
    for _ in range(int(LONG_S / 0.06)):
        dist.all_reduce(gradients.mul_(0.5))


def work_while_the_others_destroy():
    join()
    compute(LONG_S if rank == 0 else 0)
    dist.destroy_process_group()


if __name__ == "__main__":
    run(globals())
    if dist.is_initialized():
        steps(1)
        dist.destroy_process_group()
