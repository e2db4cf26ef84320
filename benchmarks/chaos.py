"""Kills, freezes and cuts off agents and the coordinator at random, while healthy and faulty jobs run under `recover`.

    python -m benchmarks.chaos [--outages 200] [--seed 0] [--backend gloo] [--keep FOLDER]

Exit 1 if a job was harmed, or if an incident, a notification or an action was lost or doubled in a way that the
manual does not allow. What it does allow is counted, in capitals. The seed fixes the outages and the jobs, but not how
they fall together.
"""

import argparse
import contextlib
import dataclasses
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.outages import jobs
from benchmarks.outages.audit import Audit
from benchmarks.outages.cluster import COORDINATOR, KINDS, NODES, Cluster
from benchmarks.outages.jobs import Job, Plan
from tests.scenarios.backends import GLOO, Backend
from tests.scenarios.harness import get, wait_until
from tests.support.launching import BACKENDS

Planner = Callable[[random.Random], Plan]

PLANNERS = (jobs.steady, jobs.uneven, jobs.ended_by_a_fault, jobs.restarted_after_faults)  # one job of each at a time
MEAN_GAP_S = 7.0
SHORT_S, LONG_S, LONG_SHARE = (0.1, 5.0), (16.0, 28.0), 0.15  # a long outage outlasts the keepalive, or nearly
JOB_PATIENCE_S, SETTLING_S = 400.0, 45.0
POLL_S = 0.02


class Chaos:
    """Keeps the jobs coming, and starts the outages."""

    def __init__(self, cluster: Cluster, backend: Backend, seed: int, planners: Sequence[Planner]) -> None:
        self.jobs: list[Job] = []
        self._cluster, self._backend, self._rng = cluster, backend, random.Random(seed)
        self._planners = {planner: random.Random(f"{seed} {planner.__name__}") for planner in planners}
        self._running: dict[Planner, Job] = {}

    def run(self, outages: int) -> None:
        cluster, rng = self._cluster, self._rng
        for number in range(1, outages + 1):
            # Half of the outages come early if an incident is being handled, because that takes only moments.
            is_aimed, due_at, news = rng.random() < 0.5, time.time() + rng.expovariate(1 / MEAN_GAP_S), self._news()
            targets = rng.sample((COORDINATOR, COORDINATOR, *NODES), len(NODES) + 2)
            kind = rng.choices(KINDS, (4, 3, 1.5, 1.5))[0]
            seconds = rng.uniform(*(LONG_S if rng.random() < LONG_SHARE else SHORT_S))
            while not (free := [x for x in targets if x not in cluster.ongoing]) or (
                time.time() < due_at and not (is_aimed and self._news() != news)
            ):
                self._poll(may_submit=True)
            cluster.begin(free[0], kind, seconds)
            print(f"{time.strftime('%T')} {number}: {kind} {free[0]} for {seconds:.1f} s", file=sys.stderr, flush=True)
        while self._running or cluster.ongoing:
            self._poll(may_submit=False)

    def _news(self) -> tuple[int, ...]:
        """Changes when an incident gets its folder, a post arrives, or the operator's command runs."""
        cluster = self._cluster
        folder = cluster.coordinator.state / "incidents"
        return (
            folder.exists() and folder.stat().st_mtime_ns,
            len(cluster.receiver.taken),
            cluster.commands.stat().st_size,
        )

    def _poll(self, may_submit: bool) -> None:
        time.sleep(POLL_S)
        self._cluster.end_what_is_due()
        for planner, rng in self._planners.items():
            if job := self._running.get(planner):
                if None not in job.statuses:
                    self._running.pop(planner).ended_at = time.time()
                elif time.time() - job.started_at > JOB_PATIENCE_S:
                    job.give_up()
            elif may_submit:
                name = f"{planner.__name__}-{len(self.jobs)}"
                job = self._running[planner] = Job(name, planner(rng), self._cluster.folder / name)
                job.start(self._cluster, self._backend, self._cluster.sockets)
                self.jobs.append(job)


def unwatched_weights(folder: Path, backend: Backend, steps: int) -> str:
    job = Job("unwatched", Plan(NODES[:1], steps, (0.0,)), folder / f"unwatched-{steps}")
    with contextlib.ExitStack() as stack:
        job.start(stack, backend, None)
        assert job.launchers[0].wait() == 0, job.log
    return job.read("weights")


def run(
    folder: Path, outages: int, seed: int, backend: Backend = GLOO, planners: Sequence[Planner] = PLANNERS
) -> Audit:
    with Cluster(folder) as cluster:
        wait_until(lambda: all(get(each.http, "/healthz") for each in cluster.services.values()))
        chaos = Chaos(cluster, backend, seed, planners)
        chaos.run(outages)
        (folder / "outages.json").write_text(json.dumps([dataclasses.asdict(each) for each in cluster.outages]))
        weights = {steps: unwatched_weights(folder, backend, steps) for steps in {x.plan.steps for x in chaos.jobs}}
        # What the last outage has held up may still come. So may a repeat, once a restarted coordinator has caught up.
        quiet_at = max(each.end for each in cluster.outages) + SETTLING_S
        while time.time() < quiet_at:
            time.sleep(1)
        audit = Audit(cluster, chaos.jobs, weights)
        audit.counts.update(Counter(f"{x.kind} {'agent' if x.target in NODES else x.target}" for x in cluster.outages))
        return audit


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--outages", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=BACKENDS, default="gloo")
    parser.add_argument("--keep", type=Path, help="a new folder, in which all logs and incidents stay")
    options, started = parser.parse_args(), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are ended too
    with tempfile.TemporaryDirectory() as scratch:
        if options.keep:
            options.keep.mkdir(parents=True)
        audit = run((options.keep or Path(scratch)).resolve(), options.outages, options.seed, BACKENDS[options.backend])
    print(f"{options.outages} outages in {(time.monotonic() - started) / 60:.0f} min, seed {options.seed}")
    for name, count in sorted(audit.counts.items()):
        print(f"{count:6} {name}")
    print(f"{len(audit.problems):6} problems", *audit.problems, sep="\n")
    return not audit.problems


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
