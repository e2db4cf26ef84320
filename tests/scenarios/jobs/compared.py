"""A seeded job that leaves all it has done and seen in its working folder and on standard output.

Its arguments are the case, a file whose creation lets it finish, and how many seconds a slow checkpoint takes.
"""

import asyncio
import hashlib
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

case, go, slow_s = sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])
rank = int(os.environ["RANK"])
signals = Path(f"signals-{rank}")


def note(number, _=None):
    with signals.open("a") as file:
        print(int(number), file=file)


def train():
    weights = torch.randn(8, requires_grad=True)
    workers = {"num_workers": 2, "multiprocessing_context": "fork"} if case == "loader_workers" else {}
    for batch in DataLoader(torch.randn(64, 8) + rank, batch_size=4, shuffle=True, **workers):
        (gradient,) = torch.autograd.grad(random.random() * (batch @ weights).pow(2).mean(), weights)
        dist.all_reduce(gradient)
        weights.data -= 0.01 * gradient
    return weights.detach().numpy().tobytes()


def wait_for_go():
    signals.touch()  # tells the test that the handlers are in place
    while not go.exists():
        time.sleep(0.02)


async def handle_signals_in_asyncio(wait):
    for number in (signal.SIGUSR1, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, note, number)
    await asyncio.to_thread(wait)


def handle_signals():
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM):
        signal.signal(number, note)


random.seed(0)
torch.manual_seed(0)
dist.init_process_group("gloo")
weights = train()
if rank == 0:
    print("weights", hashlib.sha256(weights).hexdigest(), flush=True)
    if case != "slow_checkpoint":
        Path("checkpoint").write_bytes(weights)

if case == "asyncio_handlers":
    asyncio.run(handle_signals_in_asyncio(wait_for_go))
    dist.destroy_process_group()
    sys.exit(7)
elif case == "closed_descriptors":
    dist.destroy_process_group()
    handle_signals()
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    files = [os.open(f"data-{number}", os.O_RDWR | os.O_CREAT) for number in range(32)]
    wait_for_go()
    time.sleep(2)  # the hook tries to reconnect each second
    for file in files:
        os.write(file, b"the job's own")
elif case == "slow_checkpoint":
    asyncio.run(handle_signals_in_asyncio(lambda: None))  # this resets Python's wakeup descriptor
    handle_signals()
    signals.touch()
    while not signals.read_text():
        time.sleep(0.02)
    if rank == 0:
        time.sleep(slow_s)  # an upload, for which the other rank waits
        Path("checkpoint").write_bytes(weights)
    dist.barrier()
    dist.destroy_process_group()
else:
    handle_signals()
    wait_for_go()
    dist.barrier()
    dist.destroy_process_group()
