"""Jobs that never hang: faulty ones, and healthy ones that look like them. Arguments: a name, and a number of steps.

Sleeps stand in for a device, so that ranks do not compete for the CPU.
"""

import io
import sys
import time

import torch
import torch.distributed as dist
from common import device, init, rank, world
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel

STEP_S = 0.1
STEPS = int(sys.argv[2])


def layers():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)).to(device)
    torch.manual_seed(rank + 1)
    return model


def backward(model):
    loss = model(torch.randn(4, 8).to(device)).pow(2).mean()
    loss.backward()
    return loss.detach()


def train(model, after=lambda step: None, optimizer=None, steps=STEPS):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step in range(steps):
        optimizer.zero_grad()
        time.sleep(STEP_S)
        loss = backward(model)
        optimizer.step()
        loss.item()
        after(step)


def flipped_bit():
    def flip(step):
        if (step, rank) == (40, 1):
            print("flipped at", time.time(), flush=True)
            model.module[0].weight.data.view(torch.int32)[3, 5] ^= 1 << 6

    model = DistributedDataParallel(layers())
    train(model, flip)


def other_rate():
    model = DistributedDataParallel(layers())
    train(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.02 if rank == 2 else 0.01))


def skipped_step():
    model = DistributedDataParallel(layers())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(STEPS):
        optimizer.zero_grad()
        time.sleep(STEP_S)
        backward(model).item()
        if (step, rank) != (20, 1):
            optimizer.step()


def never_averaged():
    train(layers(), lambda step: dist.all_reduce(torch.ones(1, device=device)))


def other_order():
    def mean_loss():
        dist.all_reduce(torch.ones(1, device=device))

    def mean_accuracy():
        dist.all_reduce(torch.zeros(1, device=device))

    metrics = [mean_accuracy, mean_loss] if rank == 2 else [mean_loss, mean_accuracy]
    train(DistributedDataParallel(layers()), lambda step: [metric() for metric in metrics])


def turns_slower():
    def log_everything(step):
        if step >= 250:
            time.sleep(STEP_S / 2)

    train(DistributedDataParallel(layers()), log_everything)


def slow_in_turn():
    def upload(step):
        if step % world == rank:
            time.sleep(2 * STEP_S)

    train(DistributedDataParallel(layers()), upload)


def slow_loader():
    batches = iter(torch.utils.data.DataLoader(range(STEPS), collate_fn=lambda batch: time.sleep(STEP_S / 2)))
    train(DistributedDataParallel(layers()), lambda step: next(batches))


def slow_checkpoints():
    class SlowDisk(io.BytesIO):
        def flush(self):
            time.sleep(4)

    model = DistributedDataParallel(layers())
    train(model, lambda step: rank == 0 and step % 40 == 39 and torch.save(model.state_dict(), SlowDisk()))


def steady():
    train(DistributedDataParallel(layers()))


def accumulation():
    def accumulate(step):
        with model.no_sync():
            for _ in range(rank + 1):
                backward(model)
        if step % world == rank:
            dist.all_reduce(torch.ones(1, device=device))
        else:
            dist.all_reduce(torch.zeros(1, device=device))

    model = DistributedDataParallel(layers())
    train(model, accumulate)


def local_sgd():
    model, averager = DistributedDataParallel(layers()), PeriodicModelAverager(period=16)
    with model.no_sync():
        train(model, lambda step: averager.average_parameters(model.parameters()))


def join():
    model = DistributedDataParallel(layers())
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(STEPS // 50):
        with model.join():
            train(model, optimizer=optimizer, steps=50 - 3 * rank)


def experts():
    model = layers()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["1.weight", "1.bias"])
    train(DistributedDataParallel(model))


def sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    train(fully_shard(layers(), mesh=init_device_mesh(device.type, (world,))))


def sharded_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(layers())
    train(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


def pipeline():
    def pass_on(step):
        data = torch.ones(8, device=device)
        ring = [dist.P2POp(dist.isend, data, (rank + 1) % world), dist.P2POp(dist.irecv, data + 1, (rank - 1) % world)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()

    train(layers(), pass_on)


init()
print("training since", time.time(), flush=True)
globals()[sys.argv[1]]()
dist.barrier()
dist.destroy_process_group()
