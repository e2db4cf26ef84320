"""What steps, profiles and the comparison of replicas add to a healthy job. Exit 1 if a target is missed.

Two copies of one job run side by side under one agent. In the baseline, the hook runs without those parts. All
figures are CPU time, counted from the first step. Argument: the seconds to run for (600).
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.scenarios.harness import Started, hooked, socket_path, start_agent, torchrun

RANKS, STEP_S = 2, 0.25
STEP_TARGET_S, JOB_TARGET = 20e-6, 0.001
JOB = """
import gc, json, os, sys, threading, time, zlib
from stallwatch.hook.measurements import Measurements
if sys.argv[1] == "baseline":
    Measurements.start = Measurements.totals = lambda *_: None
import torch, torch.distributed as dist
from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks

def hook_cpu_s():
    (thread,) = (each for each in threading.enumerate() if each.name == "stallwatch")
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))

def timed(*arguments):
    checks, started = len(checked), time.thread_time()
    hook(*arguments)
    took_s = time.thread_time() - started
    (checking if len(checked) > checks else ordinary).append(took_s)

from stallwatch.hook.weights import WeightChecker
check, checked, checking, ordinary = WeightChecker._check, [], [], []
WeightChecker._check = lambda *arguments: (checked.append(None), check(*arguments))
hook = hooks.popitem()[1] if hooks else lambda *_: None
hooks[-1] = timed

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2048, 2048))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
torch.manual_seed(dist.get_rank())
began, hook_s, collections = time.monotonic(), hook_cpu_s(), sum(x["collections"] for x in gc.get_stats())
for step in range(int(sys.argv[3])):
    if step == int(sys.argv[3]) // 2:
        half = {"seconds": time.monotonic() - began, "thread_s": hook_cpu_s() - hook_s}
    optimizer.zero_grad()
    time.sleep(float(sys.argv[4]))
    model(torch.randn(1, 2048)).pow(2).mean().backward()
    optimizer.step()
result = {"seconds": time.monotonic() - began, "thread_s": hook_cpu_s() - hook_s, "half": half}
started = time.thread_time()
for callback in gc.callbacks * 10_000:
    callback("start", {}), callback("stop", {})
collections = sum(x["collections"] for x in gc.get_stats()) - collections
result["gc_s"] = (time.thread_time() - started) / 10_000 * collections
result |= {"ordinary": ordinary, "checking": checking, "weights": zlib.crc32(model.module.weight.detach().numpy())}
with open(f"{sys.argv[2]}/{sys.argv[1]}-{dist.get_rank()}.json", "w") as file:
    json.dump(result, file)
dist.destroy_process_group()
"""


def run_both(folder: Path, steps: int) -> list[list[dict]]:
    (folder / "job.py").write_text(JOB)
    names = ("baseline", "measured")
    with socket_path() as path, start_agent(folder, path) as agent:

        def start(name: str) -> Started:
            command = torchrun(folder / "job.py", name, folder, steps, STEP_S, ranks=RANKS)
            return Started(command, folder, name, hooked(path, STALLWATCH_JOB=name))

        with start(names[0]) as baseline, start(names[1]) as measured:
            agent.until(lambda: any(job["steps"] for job in agent.jobs()))
            while baseline.process.poll() is None or measured.process.poll() is None:
                time.sleep(1)
        print(f"warnings: {[each['message'] for each in agent.warnings()]}")
    return [[json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in range(RANKS)] for name in names]


def main() -> bool:
    seconds = float(sys.argv[1]) if sys.argv[1:] else 600.0
    with tempfile.TemporaryDirectory() as folder:
        baseline, measured = run_both(Path(folder), round(seconds / STEP_S))

    def added(cost) -> float:
        before, after = (statistics.fmean(cost(x) / x["seconds"] for x in job) for job in (baseline, measured))
        return after - before

    before_s, after_s = (statistics.median(t for x in job for t in x["ordinary"]) for job in (baseline, measured))
    in_steps = added(lambda rank: sum(rank["ordinary"]) + sum(rank["checking"]) + rank["gc_s"])
    in_thread = added(lambda rank: rank["thread_s"])
    is_identical = len({rank["weights"] for rank in baseline + measured}) == 1
    checks = measured[0]["checking"]
    print(f"an ordinary step: {(after_s - before_s) * 1e6:.1f} µs more than the baseline's empty hook")
    print(f"a check: {statistics.median(checks) * 1e6:.0f} µs, every {measured[0]['seconds'] / len(checks):.1f} s")
    print(f"the hook's thread in the baseline: {baseline[0]['thread_s'] / baseline[0]['seconds']:.3%} of the time")
    print(f"added to the job: {in_steps + in_thread:.3%} ({in_steps:.3%} in its steps, {in_thread:.3%} in that thread)")
    late = added(lambda x: (x["thread_s"] - x["half"]["thread_s"]) / (1 - x["half"]["seconds"] / x["seconds"]))
    print(f"in that thread, in the second half alone: {late:.3%}")
    print(f"weights bit-identical: {is_identical}")
    return is_identical and after_s - before_s < STEP_TARGET_S and in_steps + in_thread < JOB_TARGET


if __name__ == "__main__":
    raise SystemExit(0 if main() else 1)
