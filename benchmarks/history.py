"""Times queries over many stored incidents, beside reading each of their records once.

    python -m benchmarks.history FOLDER [--incidents 50000]

The incidents are made in FOLDER, unless an earlier run has left them there.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import time
from pathlib import Path

from tests.scenarios import harness
from tests.support.history import DAY, store

COMMANDS = ("summary", "summary --since 7d --by bug", "incidents --job job-7", "incidents --node gpu-7 --json")
PATHS = ("/", "/api/summary?by=node", "/api/incidents?job=job-7", "/incidents?search=gpu-7", "/nodes", "/jobs/job-7")


def seconds(call, repeats=3, cpu_s=lambda: sum(os.times()[:4])):
    """The medians of the wall time and of the CPU time."""
    times = []
    for _ in range(repeats):
        started_at, used_s = time.perf_counter(), cpu_s()
        assert call()
        times.append((time.perf_counter() - started_at, cpu_s() - used_s))
    return tuple(map(statistics.median, zip(*times, strict=True)))


def measure(folder, count):
    state, chance = folder / "state", random.Random(0)
    for _ in range(0 if state.exists() else count):
        job, node, bug = (chance.randrange(size) for size in (500, 1000, 300))
        names = {"job": f"job-{job}", "team": f"team-{job % 20}", "fingerprint": f"{bug:012x}"}
        fault = {"summary": f"Rank 1 has not called all_reduce #{chance.randrange(10**6)}.", "ended_at": 70 + bug / 7}
        store(state, chance.randrange(600, 29 * DAY), f"gpu-{node}", **names, **fault)
    shutil.rmtree(state / "index", ignore_errors=True)

    def command(words):
        return subprocess.check_output([*harness.STALLWATCH, *words.split(), "--state-dir", state])

    records = list(state.glob("incidents/*/incident.json"))
    yield "baseline: json.loads of each record", seconds(lambda: all(json.loads(x.read_bytes()) for x in records), 1)
    yield "the first query, which builds the index", seconds(lambda: command("summary"), 1)
    for words in COMMANDS:
        yield f"stallwatch {words}", seconds(lambda words=words: command(words))
    env = harness.environment()
    with harness.Watcher("coordinator", ["--listen", "127.0.0.1:0"], folder, "coordinator", env, state) as server:
        server.until(lambda: harness.get(server.http, "/api/summary"))
        server.until(lambda: server.process.cpu_percent(interval=2) < 2)  # it measures the folder once, for pruning
        for path in PATHS:
            took = seconds(
                lambda x=path: harness.get(server.http, x), cpu_s=lambda: sum(server.process.cpu_times()[:2])
            )
            yield f"GET {path}", took


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--incidents", type=int, default=50_000)
    arguments = parser.parse_args()
    for what, (wall_s, cpu_s) in measure(arguments.folder, arguments.incidents):
        print(f"{wall_s:6.2f} s wall {cpu_s:6.2f} s CPU  {what}", flush=True)
