"""Runs one rank of a plan, and sets off its fault if that is this rank's."""

import ctypes
import os
import signal
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from folder import JobFolder
from operations import Wait, issue
from plan import Background, Operation, Plan
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

RIG_HEALTH_SYMBOL = "_ZN3rig6healthE"  # rig::health, which is 0 while the GPU is well


class Rank:
    def __init__(self, plan: Plan, folder: JobFolder) -> None:
        self.plan, self.folder = plan, folder
        self.rank = int(os.environ["RANK"])
        self.fault = plan.fault if plan.fault and plan.fault.rank == self.rank else None
        self.device = torch.device("cuda", self.rank) if plan.device == "cuda" else torch.device("cpu")
        self.counters = folder.map_counters()
        self.groups: list[Any] = []
        self.model: DistributedDataParallel | None = None
        self.thread = ThreadPoolExecutor(1)
        self.in_background: Future | None = None

    def run(self) -> None:
        if self.fault and self.fault.kind == "gpu_freezes":
            threading.Thread(target=self.mark_freeze, daemon=True).start()
        self.make_groups()
        self.make_model()
        state = torch.zeros(8, device=self.device)
        for step in range(self.plan.steps):
            self.take_time(step)
            state.mul_(0.5)
            self.communicate(step)
            if self.plan.background:
                self.start_background(self.plan.background, step)
            if self.plan.sync_every and (step + 1) % self.plan.sync_every == 0:
                state[0].item()
        self.finish()

    def make_groups(self) -> None:
        if self.plan.device == "cuda":
            torch.cuda.set_device(self.device)
        mesh = None
        for group in self.plan.groups:
            if group.made_by == "init":
                dist.init_process_group(group.backend, device_id=self.device if self.plan.is_eager else None)
                made = dist.group.WORLD
            elif group.made_by.startswith("mesh"):
                if mesh is None:
                    mesh = init_device_mesh(self.plan.device, (2, 2), mesh_dim_names=("mesh_columns", "mesh_rows"))
                made = mesh.get_group(group.made_by)
            else:
                device = self.device if group.made_by == "new_group_with_device" else None
                made = dist.new_group(list(group.ranks), backend=group.backend, device_id=device)
            self.groups.append(made if self.rank in group.ranks else None)

    def make_model(self) -> None:
        for operation in self.plan.operations:
            if operation.kind == "ddp" and (group := self.groups[operation.group]) is not None:
                layers = nn.Sequential(nn.Linear(32, 128), nn.Linear(128, 64), nn.Linear(64, 1)).to(self.device)
                self.model = DistributedDataParallel(layers, process_group=group, bucket_cap_mb=0.01)

    def take_time(self, step: int) -> None:
        time.sleep(self.plan.host_step_s)
        for pause in self.plan.pauses:
            if (pause.rank, pause.step) == (self.rank, step):
                end = time.monotonic() + pause.seconds
                while pause.is_busy and time.monotonic() < end:
                    sorted(range(2000), key=str)
                time.sleep(max(0, end - time.monotonic()))

    def communicate(self, step: int) -> None:
        waits: list[Wait] = []
        for position, planned in enumerate(self.plan.operations):
            if planned.is_due(step) and self.groups[planned.group] is not None:
                self.counters[self.rank] += 1
                for operation in self.with_fault(planned, step, position):
                    if operation.kind == "ddp":
                        self.train()
                    else:
                        waits += issue(operation, self.groups[operation.group])
        for wait in waits:
            wait()

    def train(self) -> None:
        assert self.model is not None
        self.model.zero_grad()
        self.model(torch.ones(4, 32, device=self.device)).sum().backward()

    def start_background(self, background: Background, step: int) -> None:
        if not background.every and step == 0:
            self.in_background = self.thread.submit(self.run_rounds, background, range(background.rounds))
        elif background.every and (step + 1) % background.every == 0:
            if self.in_background:
                self.in_background.result()
            number = step // background.every
            self.in_background = self.thread.submit(self.run_rounds, background, range(number, number + 1))

    def run_rounds(self, background: Background, numbers: range) -> None:
        for number in numbers:
            time.sleep(background.delays[self.rank])
            for position, planned in enumerate(background.operations):
                for operation in self.with_fault(planned, number, position, in_thread=True):
                    issue(operation, self.groups[operation.group])

    def finish(self) -> None:
        if self.in_background:
            self.in_background.result()
        if self.plan.device == "cuda":
            torch.cuda.synchronize()
        dist.barrier()
        self.model = None
        self.groups.clear()
        dist.destroy_process_group()
        self.folder.mark(f"finished-{self.rank}")

    def with_fault(
        self, planned: Operation, step: int, position: int, in_thread: bool = False
    ) -> tuple[Operation, ...]:
        """What to issue in place of the planned operation. Many faults never return from here."""
        fault = self.fault
        if fault is None or fault.kind == "gpu_freezes":
            return (planned,)
        if (fault.step, fault.position, fault.kind == "thread_sleeps") != (step, position, in_thread):
            return (planned,)
        self.folder.mark("fired")
        if fault.instead is None:
            drop_out(fault.kind)
        assert fault.instead is not None, f"the rank came back from {fault.kind}"
        return fault.instead

    def mark_freeze(self) -> None:
        health = ctypes.c_int.in_dll(ctypes.CDLL(None), RIG_HEALTH_SYMBOL)
        while not health.value:
            time.sleep(0.05)
        self.folder.mark("fired")


def drop_out(kind: str) -> None:
    if kind in ("sleeps", "thread_sleeps"):
        time.sleep(24 * 3600)
    elif kind == "locks":
        lock = threading.Lock()
        lock.acquire()
        lock.acquire()
    elif kind == "raises":
        raise ValueError("a sample of this batch cannot be decoded")
    elif kind == "exits":
        sys.exit(0)
    else:
        os.kill(os.getpid(), {"killed": signal.SIGKILL, "stopped": signal.SIGSTOP}[kind])
