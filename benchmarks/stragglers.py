"""How soon a straggler is named, and how rarely an equal rank is. Exit 1 if a target is missed.

python benchmarks/stragglers.py real         real DDP and pipeline jobs on gloo; about 10 minutes
python benchmarks/stragglers.py simulated    many simulated jobs, and the cost at 16,384 ranks; about 3 minutes
python benchmarks/stragglers.py profiled     simulated jobs under the detectors that use profiles; about 2 minutes
"""

import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from stallwatch.coordinator.detectors.stragglers import StragglerFinder
from tests.scenarios import harness
from tests.support.simulated_steps import SteppingJob, extra, on
from tests.support.simulated_waits import LOOK_S, SimulatedJob, slow

SLOWER, TARGET_S, QUIET_RUNS, SLOW_RUNS = 0.3, 30.0, 3, 2
BY_HEARTBEATS_S, QUIET_S = 60.0, 75.0
RANKS, STEP_S = 4, 0.1
GIVE_UP_S = 300
LARGE_JOB = 16_384


def watch_real_job(layout: str, slower: float, for_s: float) -> tuple[float, list[dict[str, object]]]:
    """The seconds from the first step to the first straggler warning, or to the end, and the warnings."""
    job = harness.torchrun("straggler.py", layout, STEP_S, slower, ranks=RANKS)
    with tempfile.TemporaryDirectory() as folder, harness.start_run(folder, job) as run:
        began = float(run.until(lambda: re.search(r"training since (\d+\.\d+)", run.stdout))[1])
        while time.time() - began < for_s and not run.warnings("straggler"):
            if run.process.poll() is not None:
                raise SystemExit(f"the job ended:\n{run.stderr}")
            time.sleep(0.2)
        seconds = time.time() - began
        if run.metrics().count("\nstallwatch_rank_still_seconds{") != RANKS:
            raise SystemExit(f"not every rank was watched, so the run proves nothing:\n{run.stderr}")
        return seconds, run.warnings("straggler")


def real() -> bool:
    met = True
    for layout in ["ddp", "pipeline"] * SLOW_RUNS:
        seconds, warnings = watch_real_job(layout, SLOWER, GIVE_UP_S)
        met &= seconds <= TARGET_S and [warning["rank"] for warning in warnings] == [RANKS - 1]
        print(f"{layout}, last rank {SLOWER:.0%} slower, {seconds:.0f} s: {[x['message'] for x in warnings]}")
    for layout, slower in [("ddp", 0.0)] * QUIET_RUNS + [("pipeline", 1.0)]:
        seconds, warnings = watch_real_job(layout, slower, QUIET_S)
        met &= not warnings
        print(f"{layout}, last rank {slower:.0%} slower, {seconds:.0f} s: {warnings or 'no warning'}", flush=True)
    return met


def seconds_to_name(job: SimulatedJob, healthy_s: float) -> float:
    job.run(healthy_s)
    while 1 not in job.run(LOOK_S, slow(1, by_s=SLOWER * job.step_s)) and job.now < healthy_s + GIVE_UP_S:
        pass
    return job.now - healthy_s


def simulated() -> bool:
    cases = [(2, 0.1, 0.05, 0), (8, 0.1, 0.05, 0), (8, 0.1, 0.25, 0), (8, 5.0, 0.05, 0), (8, 0.1, 0.05, 3600)]
    for ranks, step_s, transfer, healthy_s in cases:
        jobs = (SimulatedJob(ranks, seed, step_s, transfer=transfer, rare=True) for seed in range(20))
        times = [seconds_to_name(job, healthy_s) for job in jobs]
        print(
            f"{ranks} ranks, steps of {step_s} s, {transfer:.0%} more in transfer, slow after {healthy_s} s: median "
            f"{statistics.median(times):.0f} s, giving up at {GIVE_UP_S} s; "
            f"{sum(t <= BY_HEARTBEATS_S for t in times)} of {len(times)} in a minute"
        )
    for ranks, step_s, noise, transfer in [(4, 0.3, 0.05, 0.05), (4, 0.385, 0.005, 0.3), (2, 2.0, 0.5, 0.05)]:
        alarms = sum(
            bool(SimulatedJob(ranks, seed, step_s, noise, transfer, rare=True).run(300)) for seed in range(300)
        )
        print(
            f"{ranks} equal ranks, steps of {step_s} s ± {noise:.1%}, {transfer:.0%} more in transfer: {alarms} of 300"
        )
    job, finder, spent = SimulatedJob(LARGE_JOB, step_s=0.9, noise=0.02, rare=True), StragglerFinder(), []
    while not job.warnings and job.now < GIVE_UP_S:
        job.run(LOOK_S, slow(1, by_s=SLOWER * job.step_s))
        statuses, began = job.statuses(), time.process_time()
        finder.observe(job.now, statuses)
        spent.append(time.process_time() - began)
    outcome = f"{'named' if job.warnings else 'not named'} after {job.now:.0f} s"
    print(f"{LARGE_JOB:,} ranks: {outcome}; {statistics.fmean(spent) * 1e3:.0f} ms of CPU a look")
    return list(finder.current) == [1]


def profiled() -> bool:
    met = True
    for ranks, step_s, healthy_s in [(2, 0.1, 0), (8, 0.5, 0), (8, 0.5, 300), (8, 5.0, 0)]:
        times = []
        for seed in range(20):
            job = SteppingJob(ranks, seed, step_s, noise=0.05).run(healthy_s)
            began = job.now
            job.run(120, extra(SLOWER * step_s, when=on(1)))
            times.append(job.stragglers[0][0] - began if job.named == [1] else GIVE_UP_S)
        met &= step_s > 1 or statistics.median(times) <= TARGET_S
        print(
            f"{ranks} ranks, steps of {step_s} s, slow after {healthy_s} s: median {statistics.median(times):.0f} s; "
            f"{sum(t <= TARGET_S for t in times)} of {len(times)} in {TARGET_S:.0f} s"
        )
    for ranks, step_s, noise in [(4, 0.3, 0.05), (2, 0.5, 0.3), (2, 2.0, 0.5)]:
        jobs = [SteppingJob(ranks, seed, step_s, noise).run(900) for seed in range(100)]
        slow_jobs, stragglers = sum(bool(job.slow) for job in jobs), sum(bool(job.named) for job in jobs)
        print(f"{ranks} equal ranks, steps of {step_s} s ± {noise:.0%}: {slow_jobs} slow, {stragglers} stragglers")
    return met


if __name__ == "__main__":
    parts = {"real": real, "simulated": simulated, "profiled": profiled}
    if not set(sys.argv[1:]) <= set(parts):
        raise SystemExit(__doc__)
    results = [parts[name]() for name in sys.argv[1:] or parts]
    raise SystemExit(0 if all(results) else 1)
