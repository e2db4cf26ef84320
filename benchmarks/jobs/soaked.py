"""A light, healthy job that runs until FOLDER/stop exists: soaked.py FOLDER SHAPE SEED PORT SOCKET...

Between bouts of training, one rank makes the others wait, mostly for longer than the default stall_after. PORT serves a
slow download. The ranks take turns among the agents' sockets. Each start and each wait is named on standard output.
"""

import os
import sys

os.environ["STALLWATCH_SOCKET"] = sys.argv[5:][int(os.environ["RANK"]) % len(sys.argv[5:])]  # torch starts the hook

import itertools
import random
import socket
import subprocess
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

import stallwatch

folder, shape, rng, port = Path(sys.argv[1]), sys.argv[2], random.Random(sys.argv[3]), int(sys.argv[4])
rank, world, backend = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), os.environ.get("BACKEND", "gloo")
device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
STEP_S, BOUT_STEPS, LONG_S = 0.7, (40, 160), (65.0, 100.0)
UPLOAD = """
import os, sys, time
with open(f"upload-{os.getpid()}", "wb", 0) as file:
    for _ in range(int(sys.argv[1])):
        file.write(bytes(8192))
        time.sleep(not os.path.exists("stop"))
"""
slow_sample = folder / f"slow-sample-{os.getpid()}"


def for_a_while(seconds, pause_s=0.5):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not (folder / "stop").exists():
        yield
        time.sleep(pause_s)


def checkpoint(seconds):
    with (folder / f"checkpoint-{os.getpid()}").open("wb", buffering=0) as slow_storage:
        for _ in for_a_while(seconds):
            torch.save(model.state_dict(), slow_storage)


def download(seconds):
    with socket.create_connection(("127.0.0.1", port)) as server:
        for _ in for_a_while(seconds, pause_s=0):
            server.recv(1 << 16)


def upload_by_a_child(seconds):
    subprocess.run([sys.executable, "-S", "-c", UPLOAD, str(round(seconds))], cwd=folder, check=True)


def declared_pause(seconds):
    """Longer than `recover` would let an idle rank live."""
    with stallwatch.pause("waiting for the next shard"):
        for _ in for_a_while(seconds + 120, pause_s=5):
            pass


def short_sleep(seconds):
    time.sleep(seconds / 2)


def slow_batch(seconds):
    slow_sample.write_text(str(seconds))


def evaluation(seconds):
    """With about a third of a CPU, which is enough to count as computing."""
    for _ in for_a_while(seconds, pause_s=0.06):
        until = time.monotonic() + 0.03
        while time.monotonic() < until:
            torch.ones(64, 64).matmul(torch.ones(64, 64)).argmax(1).tolist()


def all_asleep(seconds):
    for _ in for_a_while(seconds, pause_s=5):
        pass


class Samples(Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        if slow_sample.exists():
            seconds = float(slow_sample.read_text() or 0)
            with Path(torch.__file__).open("rb", buffering=0) as slow_storage:
                for _ in for_a_while(seconds):
                    slow_storage.read(256)
            slow_sample.unlink()
        return torch.ones(64)


def train(batch):
    optimizer.zero_grad()
    model(batch.to(device)).sum().backward()
    optimizer.step()


def ddp():
    while True:
        yield train(torch.ones(4, 64))


def loader():
    while True:
        for batch in DataLoader(Samples(), 4, num_workers=1):
            yield train(batch)


def pipeline():
    activations = torch.ones(1 << 14, device=device)  # too large for a send to finish before it is received
    while True:
        for direction in (1, -1):
            if 0 <= rank - direction < world:
                dist.recv(activations, rank - direction)
            if 0 <= rank + direction < world:
                dist.send(activations, rank + direction)
        yield train(torch.ones(4, 64))


def subgroups():
    pairs = [(members, dist.new_group(members)) for members in itertools.combinations(range(world), 2)]
    while True:
        works = [
            dist.all_reduce(torch.ones(64, device=device), group=x, async_op=True) for own, x in pairs if rank in own
        ]
        for work in works:
            work.wait()
        yield train(torch.ones(4, 64))


def all_agree_to_stop():
    stop = torch.tensor([float((folder / "stop").exists())]).to(device)
    dist.all_reduce(stop)
    return stop.item() > 0


def waits():
    """Only the DDP jobs compute, and only once, to spare a small machine."""
    usual = [checkpoint, download, upload_by_a_child, declared_pause, short_sleep, all_asleep]
    yield from {"ddp": [evaluation], "loader": [slow_batch]}.get(shape, [])
    while True:
        chosen = usual + [slow_batch] * 2 * (shape == "loader")
        yield from rng.sample(chosen, len(chosen))


if backend == "nccl":
    torch.cuda.set_device(device)
dist.init_process_group(backend)
if rank == 0:
    print("start", flush=True)
model = torch.nn.Linear(64, 64).to(device)
model = model if shape == "pipeline" else DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
next_wait, steps_left = waits(), rng.randint(*BOUT_STEPS)
for _ in globals()[shape]():
    time.sleep(STEP_S)
    if not (steps_left := steps_left - 1):
        wait, late, seconds = next(next_wait), rng.randrange(world), rng.uniform(*LONG_S)
        steps_left = rng.randint(*BOUT_STEPS)
        if rank == late:
            print(wait.__name__, flush=True)
        if rank == late or wait is all_asleep:
            wait(seconds)
    if all_agree_to_stop():
        break
dist.destroy_process_group()
