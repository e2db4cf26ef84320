"""Trains each set-up twice from one seed, with and without probes, and writes what it saw as JSON."""

import hashlib
import json
import os
import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from stallwatch.agent.health.records import read_records
from stallwatch.checks import Probe, watch_numerics
from stallwatch.hook import mailbox
from stallwatch.model.checks import ProbeRun, ProbeState

os.environ["STALLWATCH"] = "1"  # after torch's import: the checks are on, and their notes stay in the mailbox
dist.init_process_group("gloo")
rank = dist.get_rank()
mesh = init_device_mesh("cpu", (dist.get_world_size(),))


def build(wrapper):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.3)) for _ in range(2)]
    model = nn.Sequential(*blocks, nn.Linear(8, 1))
    if wrapper == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    for block in blocks:
        fully_shard(block, mesh=mesh)
    blocks[0].set_modules_to_forward_prefetch([blocks[1]])
    return fully_shard(model, mesh=mesh)


def make_probes(model):
    def sample():
        return model(torch.randn(4, 8) * random.random())

    def in_train_mode():
        inner.train()
        return sample()

    runs = {"eval": sample, "train": in_train_mode, "raises": lambda: model(torch.randn(4, 5))}
    inner = getattr(model, "module", model)  # as users often pass it, though `run` calls the wrapper
    return [Probe(name, run, {}, every_steps=2 + i, model=inner) for i, (name, run) in enumerate(runs.items())]


def train(wrapper, probe_at):
    model = build(wrapper)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    probes = make_probes(model)

    def reach(place):
        for probe in probes if place == probe_at else ():
            probe.step()

    torch.manual_seed(1 + rank)
    random.seed(rank)
    for _ in range(9):
        reach("start")
        loss = model(torch.randn(6, 8) * random.random()).square().mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        reach("before the optimizer")
        optimizer.step()
        optimizer.zero_grad()
        reach("end")
        if probe_at:
            watch_numerics(loss, norm)
    state = [getattr(tensor, "_local_tensor", tensor) for tensor in model.state_dict().values()]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in state)).hexdigest()


def take_records():
    records = [record for note in mailbox.outbox for record in read_records(note.payload)]
    mailbox.outbox.clear()
    return records


def is_switched_off(run, model=None):
    Probe("timed", run, {}, every_seconds=60, model=model).step()
    return any(isinstance(record, ProbeState) and record.switched_off for record in take_records())


def pass_a_tensor():
    (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)


seen = {}
for wrapper in ("ddp", "fsdp2"):
    for probe_at in (None, "start", "before the optimizer", "end"):
        digest = train(wrapper, probe_at)
        records = [record for record in take_records() if not isinstance(record, ProbeState)]
        runs = sorted(f"{run.probe} {'failed' if run.failure else 'ran'}" for run in records if type(run) is ProbeRun)
        seen[f"{wrapper} {probe_at}"] = {"digest": digest, "runs": runs, "others": len(records) - len(runs)}

ddp, sharded, subgroup = build("ddp"), build("fsdp2"), dist.new_group([0, 1])
gathered = fully_shard(nn.Linear(8, 1), mesh=mesh, reshard_after_forward=False)
gathered.unshard()
seen["switched off"] = {
    "fsdp2, gathered": is_switched_off(lambda: gathered(torch.ones(2, 8))),
    "beside fsdp2": is_switched_off(dict, sharded),
    "ddp": is_switched_off(lambda: ddp(torch.ones(2, 8)), ddp),
    "ddp, not given": is_switched_off(lambda: ddp(torch.ones(2, 8))),
    "fsdp2, not given": is_switched_off(lambda: sharded(torch.ones(2, 8))),
    "subgroup": is_switched_off(lambda: dist.all_reduce(torch.ones(1), group=subgroup)),
    "send and recv": is_switched_off(pass_a_tensor),
}
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(seen))
dist.barrier()
dist.destroy_process_group()
