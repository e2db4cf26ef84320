"""One small job for each kind of fault, chosen by the first argument. A comment names the line to be found."""

import atexit
import os
import re
import signal
import sys
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from common import (
    LARGE,
    InBackward,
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
    world,
)
from torch.utils.data import DataLoader, Dataset, IterableDataset


def watched_ranks():
    from stallwatch.service.client import ask_all
    from stallwatch.settings.schema import Settings

    return [x for answer in ask_all(Settings(), "GET", "/api/jobs") for job in answer["jobs"] for x in job["ranks"]]


def until_the_agent_knows_the_group():
    """A rank that freezes before its first heartbeat with a group gives no dump."""
    while not any(x["pid"] == os.getpid() and x["collectives"] for x in watched_ranks()):
        time.sleep(0.1)


def until_a_rank_is_stopped():
    """A peer that waits any sooner has the rank's recorder read while it still answers."""
    while not any(psutil.Process(x["pid"]).status() == psutil.STATUS_STOPPED for x in watched_ranks()):
        time.sleep(0.1)


def metric_on_rank_zero():
    join()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
    for step in range(9):
        model(ones(4)).backward()
        if rank == 0 and step == 5:  # metric_on_rank_zero guard
            dist.all_gather([ones(2) for _ in range(3)], ones(2))  # metric_on_rank_zero


def async_mismatch():
    join()
    pending = []
    if rank == 1:
        pending.append(dist.broadcast(ones(4), 0, async_op=True))  # async_mismatch
    else:
        pending.append(dist.all_reduce(ones(4), async_op=True))
    pending += [dist.all_reduce(ones(8), async_op=True) for _ in range(20)]
    for work in pending:
        work.wait()


def uneven_shards():
    join()
    for batch in DataLoader(range(rank, 10, 3), batch_size=None):
        dist.all_reduce(torch.tensor(batch).to(device))  # uneven_shards
        wait_for_device()
    dist.barrier()


def different_root():
    join()
    dist.broadcast(ones(4), src=1 if rank == 2 else 0)  # different_root
    dist.barrier()


def two_opinions():
    join()
    (dist.barrier if rank else lambda: dist.all_reduce(ones(1)))()


def larger_tensor():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or the launcher may end the witnesses before they speak
    join()
    for step in range(8):
        dist.all_reduce(ones(4096 if (rank, step) == (1, 6) else 64))  # larger_tensor


def silent_dtype():
    join()
    dist.all_reduce(ones(4, dtype=torch.int32 if rank == 2 else torch.float32))  # silent_dtype
    steps(3)


def barrier_in_finally():
    join()
    try:
        if rank == 1:
            raise ValueError("bad sample")
        steps(1)
    finally:
        dist.barrier()  # barrier_in_finally


def skipped_new_group():
    join()
    if rank < 2:
        dist.new_group([0, 1])
    everyone = dist.new_group([0, 1, 2])  # skipped_new_group
    dist.barrier(everyone)


def mismatch_after_reinit():
    for round_ in range(2):
        store = dist.FileStore(f"{sys.argv[2]}/store{round_}", 3)
        init(store=store, rank=rank, world_size=3)
        if round_ == 1 and rank == 2:
            dist.barrier()  # mismatch_after_reinit
        for _ in range(3 + round_):
            dist.all_reduce(ones(1 + round_))
        dist.destroy_process_group()


def group_order():
    join()
    pair = dist.new_group([1, 2])
    for step in range(6):
        groups = [None, pair] if rank else [None]
        for group in reversed(groups) if (rank, step) == (2, 4) else groups:
            dist.all_reduce(ones(1), group=group)  # group_order
        wait_for_device()


def ring_of_sends():
    join()
    dist.send(ones(LARGE), (rank + 1) % 3)  # ring_of_sends


def batch_of_receives():
    join()
    receives = [dist.P2POp(dist.irecv, ones(1), 1 - rank)]
    dist.batch_isend_irecv(receives)[0].wait()  # batch_of_receives


def stage_runs_out():
    join()
    batches = iter(DataLoader(torch.ones(6, 1), batch_size=None))
    try:
        for _ in range(8):
            dist.recv(ones(1), 0) if rank else dist.send(next(batches).to(device), 1)
            wait_for_device()
    except StopIteration:
        pass
    dist.barrier()  # stage_runs_out


def runaway_regex():
    join()
    until_the_agent_knows_the_group()
    re.fullmatch(r"(\w+ ?)+\.", "ha" * 40 if rank == 1 else "ok.")  # runaway_regex
    steps(1)


def lock_before_init():
    while rank == 1:
        time.sleep(600)  # lock_before_init
    join()


def asleep_beside_a_logger():
    def upload():
        with tempfile.TemporaryFile(buffering=0) as log:
            while log.write(b"x" * 1000):
                time.sleep(0.05)

    join()
    pair = dist.new_group([1, 2])
    threading.Thread(target=upload, daemon=True).start()
    if rank == 2:
        threading.Event().wait()  # asleep_beside_a_logger
    if rank:
        dist.all_reduce(ones(1), group=pair)
    steps(1)


class Hanging(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        time.sleep(600 if (rank, index) == (1, 3) else 0)  # stuck_loader worker
        return index


def stuck_loader():
    join()
    for _ in DataLoader(Hanging(), num_workers=1):  # stuck_loader
        steps(1)


class Filtered(IterableDataset):
    def __iter__(self):
        yield from range(3 if rank == 1 else 4)


def filtered_samples():
    join()
    for _ in DataLoader(Filtered()):
        steps(1)
    time.sleep(600)  # filtered_samples


def stuck_compiler():
    join()
    if rank == 1:
        torch.compile(lambda x: x + 1, backend=lambda graph, inputs: time.sleep(600))(torch.ones(1))  # stuck_compiler
    steps(1)


def exception_in_living_process():
    join()
    atexit.register(time.sleep, 600)
    if rank == 1:
        raise KeyError("label")  # exception_in_living_process
    steps(1)


def stopped():
    join()
    until_the_agent_knows_the_group()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)  # stopped
    until_a_rank_is_stopped()
    steps(1)


def early_stop():
    join()
    steps(0 if rank == 1 else 3)
    dist.destroy_process_group()  # early_stop


def killed():
    join()
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    steps(3)


def crash():
    join()
    if rank == 1:
        raise MemoryError("out of memory")  # crash
    steps(3)


def exit_without_destroy():
    join()
    if rank == 1:
        sys.exit(0)
    steps(3)


def functional_mismatch():
    from torch.distributed import _functional_collectives as functional

    join()
    if rank == 1:
        functional.wait_tensor(functional.all_gather_tensor(ones(4), 0, dist.group.WORLD))  # functional_mismatch
    steps(3)


def late_for_first_collective():
    init()
    if rank == 1:
        time.sleep(600)  # late_for_first_collective
    steps(1)


def late_for_first_transfer():
    join()
    if rank == 1:
        time.sleep(600)  # late_for_first_transfer
    if rank > 0:
        dist.recv(ones(LARGE), rank - 1)
    if rank < world - 1:
        dist.send(ones(LARGE), rank + 1)
    steps(1)


def late_for_device_mesh():
    init(eager=True)
    if rank == 3:
        time.sleep(600)  # late_for_device_mesh
    dist.device_mesh.init_device_mesh(device.type, (2, 2))
    steps(1)


def late_in_a_ring():
    init()
    for step in range(9):
        if (rank, step) == (2, 5):
            time.sleep(600)  # late_in_a_ring
        exchange_in_a_ring()


def late_between_ring_and_all_reduce():
    init()
    for step in range(9):
        exchange_in_a_ring()
        if (rank, step) == (1, 5):
            time.sleep(600)  # late_between_ring_and_all_reduce
        steps(1)


def late_stage_of_batched_pipeline():
    def move(operation, peer):
        for work in dist.batch_isend_irecv([dist.P2POp(operation, ones(LARGE), peer)]):
            work.wait()
        wait_for_device()

    join()
    for step in range(9):
        if rank > 0:
            move(dist.irecv, rank - 1)
        if (rank, step) == (1, 5):
            time.sleep(600)  # late_stage_of_batched_pipeline
        if rank < world - 1:
            move(dist.isend, rank + 1)
        steps(1)


def asleep_in_backward():
    def recompute():
        time.sleep(600 if rank == 1 else 0)  # asleep_in_backward

    join()
    InBackward.apply(ones(1, requires_grad=True), recompute).backward(ones(1))
    steps(1)


def asleep_on_the_training_thread():
    def train():
        for step in range(9):
            time.sleep(600 if (rank, step) == (1, 5) else 0.02)  # asleep_on_the_training_thread
            dist.all_reduce(ones(4))
            wait_for_device()

    init()
    train_on_a_thread(train)


def engine_does_not_come():
    join()
    if rank == 0:
        _engine, weights = start_engine(sys.argv[2], delay_s=600)
        dist.all_reduce(torch.ones(4), group=weights)
    steps(1)


def ignores_sigterm():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    two_opinions()


def wait_for(name):
    while not Path(sys.argv[2], name).exists():
        time.sleep(0.05)


def stalls_twice():
    join()
    for name in ("first", "second"):
        if rank == 1:
            wait_for(name)
        steps(150)


def busy_past_its_timeout():
    join()
    group = dist.new_group(timeout=timedelta(seconds=20))
    while rank == 1:
        sum(len(str(number)) for number in range(1000))
    dist.barrier(group)


def all_quiet():
    join()
    wait_for("go")
    steps(1)


if __name__ == "__main__":
    run(globals())
