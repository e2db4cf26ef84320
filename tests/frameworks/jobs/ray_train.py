"""Ray Train on a local cluster. The fault: only rank 0 gathers a metric."""

import os
import sys
import time

import ray
import ray.train.torch
import torch
import torch.distributed as dist
from ray.train import RunConfig, ScalingConfig

is_faulty, folder = sys.argv[1] == "fault", sys.argv[2]


def train():
    context = ray.train.get_context()
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(3):
        for _ in range(10):
            optimizer.zero_grad()
            loss = model(torch.randn(4, 8)).pow(2).mean()
            loss.backward()
            optimizer.step()
            time.sleep(0.05)
        if context.get_world_rank() == 0 or not is_faulty:
            dist.all_gather([torch.empty(1) for _ in range(3)], loss.detach().view(1))  # culprit
        dist.barrier()
        ray.train.report({"epoch": epoch})


os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "HOME": folder}
ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100 << 20, _node_ip_address="127.0.0.1")
scaling, run = ScalingConfig(num_workers=3), RunConfig(storage_path=folder)
ray.train.torch.TorchTrainer(train, scaling_config=scaling, run_config=run).fit()
