"""Faults that need a GPU, chosen by the first argument. A comment names the line to be found."""

import time

import torch
import torch.distributed as dist
from common import MIXED, exchange_in_a_ring, init, join, ones, rank, run, steps, wait_for_device


def coalesced_size_mismatch():
    join()
    buckets = [ones(size) for size in (8, 24 if rank == 1 else 16, 32)]
    with dist._coalescing_manager():  # coalesced_size_mismatch
        for bucket in buckets:
            dist.all_reduce(bucket)


def mismatch_while_hosts_run_ahead():
    join()
    if rank == 0:
        dist.broadcast(ones(1), 1)  # mismatch_while_hosts_run_ahead
    for _ in range(5000):
        dist.all_reduce(ones(4))
        time.sleep(0.02)


def split_skipped_by_non_member():
    join(eager=True)
    if rank < 2:
        dist.new_group([0, 1])
    dist.all_reduce(ones(4))  # split_skipped_by_non_member


def non_member_late_for_split():
    join(eager=True)
    if rank == 2:
        time.sleep(600)  # non_member_late_for_split
    dist.new_group([0, 1])


def collective_left_for_destroy():
    join()
    if rank == 0:
        dist.all_reduce(ones(4))  # collective_left_for_destroy
    dist.destroy_process_group()


def tensor_on_the_wrong_device():
    init(MIXED)
    for step in range(9):
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1) if (rank, step) == (1, 6) else ones(1))  # tensor_on_the_wrong_device
        wait_for_device()


def late_with_blocking_waits():
    join()
    if rank == 1:
        time.sleep(600)  # late_with_blocking_waits
    steps(1)


def mismatch_with_blocking_waits():
    join()
    if rank == 1:
        dist.all_gather([ones(4) for _ in range(3)], ones(4))  # mismatch_with_blocking_waits
    steps(1)


def correct_steps():
    """The rig's switches bring the fault."""
    init()
    gradients = ones(64)
    for _ in range(40):
        dist.all_reduce(gradients)  # correct_steps
        gradients.cpu()
        time.sleep(0.05)


def correct_ring():
    init()
    for _ in range(40):
        exchange_in_a_ring()
        time.sleep(0.05)


if __name__ == "__main__":
    run(globals())
