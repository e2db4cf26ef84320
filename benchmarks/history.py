"""Times queries over many stored incidents, beside reading each of their records once.

python -m benchmarks.history [--incidents 50000]
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tests.scenarios import harness
from tests.support.history import DAY, store

COMMANDS = ("summary", "summary --since 7d --by bug", "incidents --job job-7", "incidents --node gpu-7 --json")
PATHS = ("/", "/api/summary?by=node", "/api/incidents?job=job-7", "/incidents?search=gpu-7", "/nodes", "/jobs/job-7")
REPEATS = 5


def seconds(call, repeats=REPEATS):
    times = []
    for _ in range(repeats):
        started_at = time.perf_counter()
        assert call()
        times.append(time.perf_counter() - started_at)
    return statistics.median(times)


def measure(folder, count):
    state, chance = folder / "state", random.Random(0)
    for _ in range(count):
        job, node, bug = (chance.randrange(size) for size in (500, 1000, 300))
        names = {"job": f"job-{job}", "team": f"team-{job % 20}", "fingerprint": f"{bug:012x}"}
        store(state, chance.randrange(600, 29 * DAY), f"gpu-{node}", **names)

    def command(words):
        return subprocess.check_output([*harness.STALLWATCH, *words.split(), "--state-dir", state])

    records = list(state.glob("incidents/*/incident.json"))
    yield (
        "baseline: json.loads of every record",
        seconds(lambda: [bool(json.loads(x.read_bytes())) for x in records], 1),
    )
    yield "the first query, which builds the index", seconds(lambda: command("summary"), 1)
    for words in COMMANDS:
        yield f"stallwatch {words}", seconds(lambda words=words: command(words))
    env = harness.environment()
    with harness.Watcher("coordinator", ["--listen", "127.0.0.1:0"], folder, "coordinator", env, state) as server:
        server.until(lambda: harness.get(server.http, "/api/summary"))
        for path in PATHS:
            yield f"GET {path}", seconds(lambda path=path: harness.get(server.http, path))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--incidents", type=int, default=50_000)
    with tempfile.TemporaryDirectory() as temporary:
        for what, took_s in measure(Path(temporary), parser.parse_args().incidents):
            print(f"{took_s:6.2f} s  {what}", flush=True)
