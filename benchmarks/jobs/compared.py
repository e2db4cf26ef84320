"""One training loop for every tool: compared.py FAULT FOLDER [TIMEOUT_S].

The function that FAULT names runs in every step. Its argument is true once, on one rank. A comment with its name marks
the line to be found. The GPU's and the network's faults come from the rig's switches, at that same step.
"""

import functools
import os
import queue
import re
import signal
import socket
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from common import LARGE, init, ones, rank, wait_for_device, world
from torch.distributed.elastic.multiprocessing.errors import record
from torch.utils.data import DataLoader, Dataset

CULPRIT, FAULT_STEP = int(os.environ["CULPRIT"]), int(os.environ["FAULT_STEP"])
STEPS = 2 * FAULT_STEP
name, folder = sys.argv[1], Path(sys.argv[2])
group_options = {"timeout": timedelta(seconds=float(sys.argv[3]))} if sys.argv[3:] else {}


def extra_collective(now):
    if now:
        dist.all_gather([ones(2) for _ in range(world)], ones(2))  # extra_collective


def two_ranks(now):
    if now:
        dist.barrier()  # two_ranks


def wrong_size(now):
    dist.all_reduce(ones(4096 if now else 64))  # wrong_size


def wrong_root(now):
    dist.broadcast(ones(4), src=rank if now else 0)  # wrong_root


def wrong_reduction(now):
    dist.all_reduce(ones(4), op=dist.ReduceOp.MAX if now else dist.ReduceOp.SUM)  # wrong_reduction


def swallowed_error(now):
    try:
        if now:
            raise MemoryError("out of memory")
        dist.all_reduce(ones(16))
    except MemoryError:
        pass


@functools.cache
def second_group():
    return dist.new_group(**group_options)


def group_order(now):
    groups = [None, second_group()]
    for group in reversed(groups) if now else groups:
        dist.all_reduce(ones(4), group=group)  # group_order
        wait_for_device()


def skipped_send(now):
    if rank > 0:
        dist.recv(ones(LARGE), rank - 1)
    if rank < world - 1 and not now:
        dist.send(ones(LARGE), rank + 1)


def blocked_read(now):
    if now:
        client, _server = socket.socketpair()
        client.recv(1)  # blocked_read


class Samples(Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        if (rank, index) == (CULPRIT, FAULT_STEP):
            time.sleep(600)  # stuck_loader
        return index


@functools.cache
def batches():
    return iter(DataLoader(Samples(), num_workers=1))


def stuck_loader(now):
    next(batches())


@functools.cache
def uploads():
    def upload():
        while True:
            if waiting.get():
                time.sleep(600)  # stuck_thread
            waiting.task_done()

    waiting = queue.Queue()
    threading.Thread(target=upload, daemon=True).start()
    return waiting


def stuck_thread(now):
    uploads().put(now)
    uploads().join()


def held_gil(now):
    re.fullmatch(r"(\w+ ?)+\.", "ha" * 40 if now else "ok.")  # held_gil


def busy_loop(now):
    while now:
        sum(len(str(number)) for number in range(1000))  # busy_loop


def stopped(now):
    if now:
        os.kill(os.getpid(), signal.SIGSTOP)  # stopped


def crash(now):
    if now:
        raise KeyError("label")  # crash


def killed(now):
    if now:
        os.kill(os.getpid(), signal.SIGKILL)  # killed


def leaves(now):
    if now:
        sys.exit(0)  # leaves


def note_fault():
    (folder / "fault.new").write_text(repr(time.time()))
    (folder / "fault.new").rename(folder / "fault")


def wait_until_all_have_started():
    """On a busy machine, one rank can take longer than a threshold to import torch."""
    (folder / f"{rank}.started").touch()
    while len(list(folder.glob("*.started"))) < world:
        time.sleep(0.05)


@record
def main():
    monitor = None
    if "FT_RANK_MONITOR_IPC_SOCKET" in os.environ:
        from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

        monitor = RankMonitorClient()
    wait_until_all_have_started()
    if monitor:
        monitor.init_workload_monitoring()
    if name == "late_for_init" and rank == CULPRIT:
        note_fault()
        time.sleep(600)  # late_for_init
    init(**group_options)
    fault, gradients = globals().get(name, lambda now: None), ones(256)
    for step in range(STEPS):
        if now := (rank, step) == (CULPRIT, FAULT_STEP):
            note_fault()
        fault(now)
        dist.all_reduce(gradients)
        gradients.cpu()
        time.sleep(0.05)
        if monitor:
            monitor.send_heartbeat()
    dist.destroy_process_group()


main()
