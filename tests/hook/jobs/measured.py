"""Runs the hook's measurements in one process, and prints what they and the job saw."""

import gc
import json
import signal
import sys
import threading
import time

import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from stallwatch.hook import loaders, problems
from stallwatch.hook.cadence import Timing
from stallwatch.hook.measurements import Measurements
from stallwatch.model.vocabulary import ReplicaChecks


def train(compiled):
    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        optimizer.zero_grad()
        model(batch).pow(2).mean().backward()
        optimizer.step()

    operations = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            operations.append(str(function))
            return function(*arguments, **keywords or {})

    for number in range(10):
        if compiled:
            torch.compile(step, backend="eager")(torch.randn(2, 4))
        else:
            with Noting():
                step(torch.randn(2, 4) * number)
    compiler = [counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()), counters["frames"]["total"]]
    return {"weights": model.weight.tolist(), "compiler": compiler, "operations": operations}


def is_interrupted_by_a_signal_in_a_collection():
    heap = [[] for _ in range(1_000_000)]
    signal.signal(signal.SIGALRM, lambda *_: sys.exit())
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        for _ in range(5):
            gc.collect()
    except SystemExit:
        return bool(heap)
    return False


def fetch_slowly():
    list(torch.utils.data.DataLoader(range(2), collate_fn=lambda batch: time.sleep(0.05)))


bare = [train(compiled) for compiled in (False, True)]
measurements = Measurements(torch, ReplicaChecks.ON)
measurements.start()
loaders.watch(torch)
seen = {"bare": bare, "measured": [train(compiled) for compiled in (False, True)]}
seen["interrupted"] = is_interrupted_by_a_signal_in_a_collection()
fetch_slowly()
(prefetcher := threading.Thread(target=fetch_slowly)).start()
prefetcher.join()
totals = measurements.totals(threading.get_ident(), [], Timing())
seen |= {"steps": totals.steps, "gc_s": totals.gc_s, "loader_s": totals.loader_s, "batches": loaders.fetched.batches}
print(json.dumps({**seen, "checks": len(measurements.take_checks()), "problems": problems.current()}))
