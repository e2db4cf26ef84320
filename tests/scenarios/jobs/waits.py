"""Ranks that wait for something other than a collective, and the healthy jobs that look most like them."""

import logging
import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import torch.distributed as dist
from common import compute, join, ones, rank, run, steps, wait_for_device
from filelock import FileLock

LONG_S = float(os.environ["LONG_S"])  # more than the stall threshold
FOLDER = Path(sys.argv[2])


def connect():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return socket.create_connection(server.getsockname()), server.accept()[0]


def silent_server():
    join()
    if rank == 1:
        ours, _theirs = connect()
        ours.recv(1)  # silent_server
    steps(1)


def retries_and_logs():
    logging.basicConfig(filename=FOLDER / f"rank{rank}.txt")
    join()
    while rank == 1:
        logging.warning("the shard is not there, trying again")
        time.sleep(0.3)  # retries_and_logs
    steps(1)


def retries_in_a_pool():
    def fetch():
        while rank == 1:
            logging.warning("the shard is not there, trying again")
            time.sleep(0.25)

    join()
    ThreadPoolExecutor().submit(fetch).result()  # retries_in_a_pool
    steps(1)


def collective_under_a_lock():
    join()
    while rank and not (FOLDER / "locked").exists():
        time.sleep(0.05)
    with FileLock(FOLDER / "cache.lock"):
        (FOLDER / "locked").touch()
        dist.barrier()  # collective_under_a_lock


def key_never_set():
    join()
    store, step = dist.distributed_c10d._get_default_store(), 4
    if rank == 1:
        store.get(f"rollouts/{step}")  # key_never_set
    steps(1)


def clean_up_blocks_everywhere():
    join()
    try:
        try:
            {}["label"]  # clean_up_blocks_everywhere
        except KeyError as error:
            raise RuntimeError("cannot load the batch") from error
    finally:
        threading.Event().wait()


def logged_and_skipped():
    join()
    for step in range(4):
        try:
            int("four" if (rank, step) == (1, 2) else "4")
            dist.all_reduce(ones(4))
        except Exception:
            logging.exception("skipping the step")
        dist.barrier()  # logged_and_skipped


def one_part_hangs():
    join()
    groups = dist.new_group([0, 1]), dist.new_group([2, 3])
    for step in range(1_000_000):
        if (rank, step) == (3, 5):
            time.sleep(600)  # one_part_hangs
        dist.all_reduce(ones(4), group=groups[rank // 2])
        wait_for_device()
        time.sleep(0.1)


def endless_loop():
    join()
    while rank == 1:
        compute(1)
    steps(1)


def forgotten_breakpoint():
    join()
    if rank == 1:
        os.mkfifo(FOLDER / "keyboard")
        os.dup2(os.open(FOLDER / "keyboard", os.O_RDWR), 0)
        breakpoint()
    steps(1)


def waits_that_grow():
    join()
    for share in (0.6, 0.6, 1.0):
        time.sleep(share * LONG_S * (rank == 0))
        steps(2)


def long_numerical_call():
    join()
    if rank == 0:
        started = time.monotonic()
        matrix = numpy.random.default_rng(0).random((600, 600))
        matrix @ matrix
        count = int(LONG_S / (time.monotonic() - started)) + 1
        numpy.linalg.slogdet(numpy.broadcast_to(matrix, (4 * count, 600, 600)))


def wait_for_evaluation():
    time.sleep(LONG_S * (rank == 0))


def allowed_wait():
    join()
    wait_for_evaluation()


if __name__ == "__main__":
    run(globals())
    steps(1)
    dist.destroy_process_group()
