"""Drives a real `stallwatch coordinator` over gRPC with TLS and a token, from simulated nodes of 8 ranks each.

    python benchmarks/cluster.py [--ranks 1024 --ranks 16384] [--steady 60] [--faults 3]

All nodes share this one process, so their own work, which a real cluster does side by side, is in the latencies.
"""

import argparse
import asyncio
import gc
import json
import logging
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import psutil
from aiohttp import web

from stallwatch.wire.credentials import Credentials
from tests.scenarios.harness import Watcher, environment, free_port, get
from tests.support.certificates import certificate, token
from tests.support.simulated_nodes import Job, Node, joined

PER_NODE = 8
DUMP_BYTES = 1 << 20
STALL_AFTER_S = 5.0
PATIENCE_S = 300.0


class Bench:
    def __init__(self, coordinator: Watcher, posts: asyncio.Queue, job: Job) -> None:
        self.coordinator, self.posts, self.job = coordinator, posts, job

    def cpu_s(self) -> float:
        times = self.coordinator.process.cpu_times()
        return times.user + times.system

    def megabytes(self, field: str) -> float:
        status = Path(f"/proc/{self.coordinator.process.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) / 1000

    async def until_job(self, state: str) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            answer = await asyncio.to_thread(get, self.coordinator.http, "/api/jobs?ranks=0")
            jobs = json.loads(answer)["jobs"] if answer else []
            if any((x["state"], x["watched_ranks"]) == (state, self.job.size) for x in jobs):
                return
            await asyncio.sleep(0.5)
        raise SystemExit(f"the job did not become {state}:\n{self.coordinator.stderr[-2000:]}")

    async def cores(self, seconds: float) -> float:
        cpu_s, started = self.cpu_s(), time.monotonic()
        await asyncio.sleep(seconds)
        return (self.cpu_s() - cpu_s) / (time.monotonic() - started)

    async def fault(self, cause: str) -> dict[str, float]:
        """Nodes hold back their dumps until the webhook has been called, so it cannot have waited for them."""
        job, culprit = self.job, random.randrange(self.job.size)
        for node in job.members:
            node.sends_dumps.clear()
        cpu_s, own_cpu_s = self.cpu_s(), time.process_time()
        job.strike(cause, culprit)
        post = {"event": ""}
        while post["event"] != "opened":
            arrived_at, post = await asyncio.wait_for(self.posts.get(), PATIENCE_S)
        figures = {
            "announced_s": arrived_at - job.stopped_at,
            "coordinator_cpu_s": self.cpu_s() - cpu_s,
            "nodes_cpu_s": time.process_time() - own_cpu_s,
        }
        for node in job.members:
            node.sends_dumps.set()
        if (post["cause"], [x["rank"] for x in post["culprits"]]) != (cause, [culprit]):
            raise SystemExit(f"wrong verdict for {cause} on rank {culprit}: {post['summary']}")
        document = self.coordinator.state / "incidents" / post["id"] / "incident.json"
        while not document.exists():
            await asyncio.sleep(0.1)
        figures["saved_s"] = time.monotonic() - job.stopped_at
        figures["gathered_dumps"] = json.loads(document.read_text())["dumps"]
        figures["dumps_on_nodes"] = sum(len(node.kept.get(post["id"], ())) for node in job.members)
        job.recover()
        await self.until_job("progressing")
        await asyncio.sleep(5 + 4 * random.random())
        return figures


async def measure(ranks: int, steady_s: float, faults: int, folder: Path) -> None:
    posts: asyncio.Queue = asyncio.Queue()

    async def receive(request: web.Request) -> web.Response:
        posts.put_nowait((time.monotonic(), await request.json()))
        return web.Response()

    application = web.Application()
    application.router.add_post("/", receive)
    receiver = web.AppRunner(application)
    await receiver.setup()
    await web.TCPSite(receiver, "127.0.0.1", 0).start()
    (chain, key), secret, address = certificate(folder, "tls", "127.0.0.1"), token(folder), f"127.0.0.1:{free_port()}"
    settings = environment(
        STALLWATCH_TLS_CERT=chain,
        STALLWATCH_TLS_KEY=key,
        STALLWATCH_AGENT_TOKEN_FILE=secret,
        STALLWATCH_WEBHOOK_URL=f"http://127.0.0.1:{receiver.addresses[0][1]}/",
    )
    flags = ["--listen", address, "--stall-after", STALL_AFTER_S]
    with Watcher("coordinator", flags, folder, "coordinator", settings) as coordinator:
        coordinator.until(lambda: get(coordinator.http, "/healthz"))
        job = Job(nodes=ranks // PER_NODE, per_node=PER_NODE, dump_bytes=DUMP_BYTES)
        bench = Bench(coordinator, posts, job)
        print(f"{ranks:,} ranks on {job.nodes:,} nodes; load average {os.getloadavg()[0]:.1f}")
        print(f"  no agents: {await bench.cores(3):.3f} cores, {bench.megabytes('VmRSS'):.0f} MB", flush=True)
        credentials = Credentials(use_tls=True, authority=chain, token_file=secret)
        started, cpu_s = time.monotonic(), bench.cpu_s()
        async with joined(*(Node(job, index, address, credentials) for index in range(job.nodes))):
            await bench.until_job("progressing")
            print(f"  all joined: {time.monotonic() - started:.1f} s, {bench.cpu_s() - cpu_s:.1f} s of CPU", flush=True)
            await asyncio.sleep(5)
            gc.freeze()
            reports, began = sum(node.reports for node in job.members), time.monotonic()
            cores = await bench.cores(steady_s)
            rate = (sum(node.reports for node in job.members) - reports) / (time.monotonic() - began)
            print(f"  steady: {cores:.3f} cores, {bench.megabytes('VmRSS'):.0f} MB, {rate:.0f} reports/s", flush=True)
            for cause in ("mismatch", "stalled"):
                runs = [await bench.fault(cause) for _ in range(faults)]
                print(f"  {cause}, right in {faults} of {faults} (median, worst):")
                for name in runs[0]:
                    values = [run[name] for run in runs]
                    print(f"    {name}: {statistics.median(values):,.1f}, {max(values):,.1f}", flush=True)
            print(f"  peak: {bench.megabytes('VmHWM'):.0f} MB; load average {os.getloadavg()[0]:.1f}")
    await receiver.cleanup()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, action="append", help="a job's size (default: 1024 and 16384)")
    parser.add_argument("--steady", type=float, default=60.0, help="seconds over which CPU use is averaged")
    parser.add_argument("--faults", type=int, default=3, help="faults of each kind")
    arguments = parser.parse_args()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    logging.disable(logging.WARNING)
    gc.set_threshold(200_000)
    print(f"{psutil.cpu_count()} cores; stall_after is {STALL_AFTER_S:g} s")
    for ranks in arguments.ranks or (1024, 16384):
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(measure(ranks, arguments.steady, arguments.faults, Path(folder)))


if __name__ == "__main__":
    main()
