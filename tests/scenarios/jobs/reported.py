"""Hangs and long waits from public bug reports, rebuilt in small. Each docstring names its report."""

import multiprocessing
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import device, join, ones, rank, run, steps, wait_for_device, world
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

LONG_S = float(os.environ["LONG_S"])  # more than the stall threshold
FOLDER = Path(sys.argv[2])
FORK = multiprocessing.get_context("fork")


class EventWriter:
    def __init__(self):
        self.events = queue.Queue(2)
        threading.Thread(target=self.write_all, daemon=True).start()

    def write_all(self):
        while self.events.get() < 3:
            pass
        raise OSError(28, "No space left on device")  # event_writer_died


def event_writer_died():
    """tensorflow/tensorboard#6167: the writer's thread raises, and its queue fills up."""
    join()
    writer = EventWriter() if rank == 0 else None
    for step in range(20):
        if writer:
            writer.events.put(step)
        steps(1)


def produce(batches, dies):
    for index in range(20):
        if dies and index == 5:
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        batches.put(index)


def reader_process_killed():
    """meta-pytorch/data#1173: a reading process is killed, and the rank goes on polling its queue."""
    join()
    batches = FORK.Queue()
    FORK.Process(target=produce, args=(batches, rank == 1), daemon=True).start()
    for _ in range(20):
        while True:
            try:
                batches.get(timeout=5)  # reader_process_killed
                break
            except queue.Empty:
                continue
        steps(1)


def login_prompt():
    """ultralytics/yolov5#5160: the experiment tracker asks a question on rank 0."""
    join()
    terminal, _keyboard = os.pipe()
    os.dup2(terminal, 0)
    if rank == 0:
        input("Enter your choice: ")  # login_prompt
    steps(1)


def compute_metric(labels):
    dist.all_gather([ones(1) for _ in range(world)], ones(1) * len(labels))


def empty_validation_shard():
    """weecology/DeepForest#1407: a rank with no labels skips a metric that gathers."""
    join()
    labels = [] if rank == 2 else [1, 2]
    if len(labels) > 0:
        compute_metric(labels)
    dist.all_reduce(ones(2))  # empty_validation_shard


class NoAnchors(Exception):
    pass


def batch_without_anchors():
    """NVIDIA-NeMo/Automodel#2468: a rank catches an error of its data, and skips one backward pass."""

    def loss_of(step):
        if (rank, step) == (1, 3):
            raise NoAnchors("every sample is too short")
        return model(ones(2, 4)).sum()

    join()
    model = DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
    for step in range(8):
        try:
            loss = loss_of(step)
        except NoAnchors:
            continue
        loss.backward()
    dist.barrier()  # batch_without_anchors


def decoder_lock_inherited():
    """ultralytics/ultralytics#26085: a DataLoader worker is forked while another thread holds a lock."""
    decoder = threading.Lock()

    def decode(batch):
        with decoder:  # the worker's line
            return batch

    join()
    if rank == 1:
        decoder.acquire()
    batches = iter(DataLoader(range(8), num_workers=1, collate_fn=decode, multiprocessing_context=FORK))
    if rank == 1:
        decoder.release()
    for _ in batches:  # decoder_lock_inherited
        steps(1)


def child_never_ends_its_line():
    """mlcommons/storage#391: readline waits for a child that prints progress without a newline."""
    join()
    if rank == 0:
        script = "import sys; print('50%', end='', flush=True); sys.stdin.read()"
        child = subprocess.Popen([sys.executable, "-S", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        child.stdout.readline()  # child_never_ends_its_line
    steps(1)


def validation_through_ddp():
    """pytorch/pytorch#54059: rank 0 alone validates with the wrapped model, which broadcasts its buffers."""
    join()
    model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).to(device))
    for epoch in range(3):
        for _ in range(3):
            model(torch.randn(4, 4, device=device)).sum().backward()
        if rank == 0 and epoch == 1:
            with torch.no_grad():
                model(ones(4, 4))  # validation_through_ddp
        dist.barrier()


def slow_connection(seconds, server_sends):
    """A socket to a thread that stands in for an object store, and moves 200 kB in a second for that long."""
    server = socket.create_server(("127.0.0.1", 0))
    server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16_000)
    client = socket.create_connection(server.getsockname())
    client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16_000)

    def serve():
        with server, server.accept()[0] as connection:
            for _ in range(int(seconds * 10)):
                connection.sendall(bytes(20_000)) if server_sends else connection.recv(20_000, socket.MSG_WAITALL)
                time.sleep(0.1)

    threading.Thread(target=serve, daemon=True).start()
    return client


def upload(done):
    slow_connection(LONG_S + 5, server_sends=False).sendall(bytes(int(LONG_S * 200_000)))
    done.set()


def upload_by_a_worker():
    """mosaicml/composer#2368: rank 0 sleeps in a loop until its worker process has uploaded a checkpoint."""
    join()
    if rank == 0:
        done = FORK.Event()
        FORK.Process(target=upload, args=(done,), daemon=True).start()
        while not done.is_set():
            time.sleep(0.2)


def others_poll_for_a_download():
    """mosaicml/composer#2071: rank 0 downloads a checkpoint, and the others poll for a file instead of a barrier."""
    join()
    if rank == 0:
        connection = slow_connection(4 * LONG_S, server_sends=True)
        while connection.recv(1 << 16):
            pass
        (FOLDER / "downloaded").touch()
    while not (FOLDER / "downloaded").exists():
        time.sleep(0.1)


if __name__ == "__main__":
    run(globals())
    steps(1)
    wait_for_device()
    dist.destroy_process_group()
