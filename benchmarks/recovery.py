"""The share of time spent training under the same faults: plain torchrun, resiliency-ext's launcher, and `recover`."""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.scenarios.harness import JOBS, STANDALONE, Started, environment, start_run, torchrun
from tests.scenarios.recovery import OWN_STORE, resumed_at

TOOLS = ("plain", "resiliency-ext", "stallwatch")
PASSING_FAULTS = ("stall@230", "kill@460", "stall@690")
BUG = "mismatch@30!"
STEPS, STEP_S, SAVE_EVERY = 900, 0.1, 50
THRESHOLD_S, TIMEOUT_S = 10, 60
RESTARTS = 3
ROUNDS = 3


class Run(NamedTuple):
    wall_s: float
    training_s: float  # of the steps that were kept: one that was done again counts once
    attempts: int
    status: int
    weights: str


def start(tool: str, folder: Path, faults: tuple[str, ...]) -> Started:
    arguments, options = (folder, STEPS, *faults), (*STANDALONE, "--max-restarts", str(RESTARTS))
    env = environment(**OWN_STORE, STEP_S=STEP_S, SAVE_EVERY=SAVE_EVERY, TIMEOUT_S=TIMEOUT_S)
    command = torchrun("resumable.py", *arguments, options=options)
    if tool == "stallwatch":
        return start_run(folder, command, "--on-incident", "recover", "--stall-after", THRESHOLD_S, env=env)
    if tool == "resiliency-ext":
        own = ["--ft-rank-heartbeat-timeout", THRESHOLD_S, "--ft-workload-check-interval", 1, "--nproc-per-node", 2]
        own += ["--ignore-missing-fault-tol-cfg", "--ft-enable-nic-monitor", "false"]
        command = [Path(sys.executable).with_name("ft_launcher"), *options, *own, JOBS / "resumable.py", *arguments]
    return Started(command, folder, tool, env)


def measure(tool: str, root: Path, faults: tuple[str, ...]) -> Run:
    folder, started = Path(tempfile.mkdtemp(dir=root)), time.monotonic()
    with start(tool, folder, faults) as job:
        status = job.wait(3600)
    wall_s = time.monotonic() - started
    assert all((folder / fault).exists() for fault in faults), f"a fault did not strike:\n{job.stderr[-3000:]}"
    kept = dict(line.split() for line in (folder / "steps").read_text().splitlines())
    weights = (folder / "weights").read_text() if status == 0 else ""
    return Run(wall_s, sum(map(float, kept.values())), len(resumed_at(folder)), status, weights)


def compare(root: Path, rounds: int) -> None:
    calm = measure("plain", root, ())
    print(f"no fault, plain: {calm.training_s / calm.wall_s:.0%} of {calm.wall_s:.0f} s is training", flush=True)
    runs: dict[str, list[Run]] = {tool: [] for tool in TOOLS}
    for number in range(rounds):
        for tool in TOOLS[number % 3 :] + TOOLS[: number % 3]:  # in turn, so that drift cancels
            runs[tool].append(run := measure(tool, root, PASSING_FAULTS))
            assert run.weights == calm.weights, f"{tool} did not reach the weights of the undisturbed run: {run}"
            print(f"  {tool}: {run.training_s:.0f} of {run.wall_s:.0f} s, {run.attempts} attempts", flush=True)
    shares = {tool: sorted(run.training_s / run.wall_s for run in runs[tool]) for tool in TOOLS}
    for tool, own in shares.items():
        share, ratio = statistics.median(own), statistics.median(own) / statistics.median(shares["plain"])
        print(f"passing faults, {tool}: {share:.0%} ({own[0]:.0%} to {own[-1]:.0%}), {ratio:.2f} times plain")
    for tool in TOOLS:
        run = measure(tool, root, (BUG,))
        print(f"a bug, {tool}: gave up after {run.wall_s:.0f} s and {run.attempts} attempts, status {run.status}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        compare(Path(name), int(sys.argv[1]) if sys.argv[1:] else ROUNDS)
