"""Drives a real `stallwatch coordinator` over gRPC with TLS and a token, from simulated nodes of 8 ranks each.

    python benchmarks/cluster.py [--ranks 1024 --ranks 16384] [--steady 110] [--faults 3] [--no-baseline]

The nodes replay what a real agent has sent (see simulated/messages.py). They all share this one process, so their own
work, which a real cluster does side by side, is in the latencies. The baseline is the same nodes without folding.
Each node needs a file descriptor here and one in the coordinator.
"""

import argparse
import asyncio
import gc
import json
import os
import random
import resource
import ssl
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import psutil
from aiohttp import web

from benchmarks.simulated.messages import PER_NODE
from benchmarks.simulated.nodes import Job, Node
from tests.scenarios.harness import Watcher, environment, free_port, get
from tests.support.certificates import certificate, token

CAUSES = ("mismatch", "stalled")
STALL_AFTER_S = 5.0
PATIENCE_S = 400.0
JOINING_AT_ONCE = 64
SPARE_DESCRIPTORS = 200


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

    async def join(self, port: int, chain: Path, secret: Path) -> None:
        context, bearer = ssl.create_default_context(cafile=chain), secret.read_text().strip()
        context.set_alpn_protocols(["h2"])
        indexes = iter(range(self.job.size // PER_NODE))

        async def join_in_turn() -> None:
            for index in indexes:
                node = Node(self.job, index)
                await node.link.open(port, context, bearer)
                node.greet()
                await asyncio.wait_for(node.is_accepted.wait(), PATIENCE_S)

        await asyncio.gather(*(join_in_turn() for _ in range(JOINING_AT_ONCE)))

    async def fault(self, cause: str) -> dict[str, float]:
        """Nodes hold back their dumps until the webhook has been called, so it cannot have waited for them."""
        job = self.job
        cpu_s, own_cpu_s = self.cpu_s(), time.process_time()
        job.strike(cause)
        post = {"event": ""}
        while post["event"] != "opened":
            arrived_at, post = await asyncio.wait_for(self.posts.get(), PATIENCE_S)
        figures = {
            "announced_s": arrived_at - job.stopped_at,
            "coordinator_cpu_s": self.cpu_s() - cpu_s,
            "nodes_cpu_s": time.process_time() - own_cpu_s,
        }
        job.release_dumps()
        if (post["cause"], [x["rank"] for x in post["culprits"]]) != (cause, [job.culprit]):
            raise SystemExit(f"wrong verdict for {cause} on rank {job.culprit}: {post['summary']}")
        document = self.coordinator.state / "incidents" / post["id"] / "incident.json"
        while not document.exists():
            await asyncio.sleep(0.1)
        figures["saved_s"] = time.monotonic() - job.stopped_at
        figures["gathered_dumps"] = json.loads(document.read_text())["dumps"]
        job.recover()
        await self.until_job("progressing")
        await asyncio.sleep(8 + 4 * random.random())
        return figures


async def measure(job: Job, arguments: argparse.Namespace, folder: Path) -> None:
    posts: asyncio.Queue = asyncio.Queue()

    async def receive(request: web.Request) -> web.Response:
        posts.put_nowait((time.monotonic(), await request.json()))
        return web.Response()

    application = web.Application()
    application.router.add_post("/", receive)
    receiver = web.AppRunner(application)
    await receiver.setup()
    await web.TCPSite(receiver, "127.0.0.1", 0).start()
    (chain, key), secret, port = certificate(folder, "tls", "127.0.0.1"), token(folder), free_port()
    settings = environment(
        STALLWATCH_TLS_CERT=chain,
        STALLWATCH_TLS_KEY=key,
        STALLWATCH_AGENT_TOKEN_FILE=secret,
        STALLWATCH_WEBHOOK_URL=f"http://127.0.0.1:{receiver.addresses[0][1]}/",
    )
    flags = ["--listen", f"127.0.0.1:{port}", "--stall-after", STALL_AFTER_S]
    with Watcher("coordinator", flags, folder, "coordinator", settings) as coordinator:
        coordinator.until(lambda: get(coordinator.http, "/healthz"))
        bench = Bench(coordinator, posts, job)
        how = "folded" if job.folds else "baseline, not folded"
        print(f"{job.size:,} ranks on {job.size // PER_NODE:,} nodes, {how}; load average {os.getloadavg()[0]:.1f}")
        print(f"  no agents: {await bench.cores(3):.3f} cores, {bench.megabytes('VmRSS'):.0f} MB", flush=True)
        started, cpu_s = time.monotonic(), bench.cpu_s()
        await bench.join(port, chain, secret)
        await bench.until_job("progressing")
        print(f"  all joined: {time.monotonic() - started:.1f} s, {bench.cpu_s() - cpu_s:.1f} s of CPU", flush=True)
        await asyncio.sleep(10)
        gc.freeze()
        job.counts.clear()
        cores, megabytes = await bench.cores(arguments.steady), bench.megabytes("VmRSS")
        each_node = ", ".join(f"{count / len(job.nodes):.2f} {kind}" for kind, count in job.counts.items())
        print(f"  steady: {cores:.3f} cores, {megabytes:.0f} MB; for each node {each_node}", flush=True)
        for cause in arguments.cause or CAUSES:
            runs = [await bench.fault(cause) for _ in range(arguments.faults)]
            print(f"  {cause}, right in {len(runs)} of {len(runs)} (median, worst):")
            for name in runs[0] if runs else ():
                values = [run[name] for run in runs]
                print(f"    {name}: {statistics.median(values):,.2f}, {max(values):,.2f}", flush=True)
        warnings = dict(Counter(warning["kind"] for warning in coordinator.warnings()))
        print(f"  broken connections: {sum(node.link.is_broken for node in job.nodes)}; warnings: {warnings}")
        print(f"  peak: {bench.megabytes('VmHWM'):.0f} MB; load average {os.getloadavg()[0]:.1f}", flush=True)
        for node in job.nodes:
            node.link.close()
    await receiver.cleanup()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, action="append", help="a job's size (default: 1024 and 16384)")
    parser.add_argument("--steady", type=float, default=110.0, help="seconds over which CPU use is averaged")
    parser.add_argument("--faults", type=int, default=3, help="faults of each kind")
    parser.add_argument("--cause", action="append", choices=CAUSES, help="a kind of fault (default: both)")
    parser.add_argument("--no-baseline", action="store_true", help="leave out the run without folding")
    arguments = parser.parse_args()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    gc.set_threshold(200_000)
    print(f"{psutil.cpu_count()} cores; stall_after is {STALL_AFTER_S:g} s")
    for ranks in arguments.ranks or (1024, 16384):
        if ranks // PER_NODE + SPARE_DESCRIPTORS > hard:
            raise SystemExit(f"{ranks:,} ranks need more file descriptors than the {hard:,} that `ulimit -Hn` allows")
        for folds in (True,) if arguments.no_baseline else (True, False):
            with tempfile.TemporaryDirectory() as folder:
                asyncio.run(measure(Job(ranks, folds), arguments, Path(folder)))


if __name__ == "__main__":
    main()
