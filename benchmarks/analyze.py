"""`stallwatch analyze` beside torchfrtrace, on real dumps of 2,000 entries that are spread over many ranks.

A job of two ranks leaves a full buffer that ends in a mismatch. Each further rank gets those bytes with what differs
between real ranks changed: every time, and the thread's id. Both commands run with cached bytecode, as after pip.
"""

import argparse
import contextlib
import json
import os
import pickle
import pickletools
import random
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from stallwatch.recorder.export import export
from tests.scenarios.backends import GLOO, LEGACY_NCCL, NCCL2
from tests.scenarios.harness import STALLWATCH

BACKENDS = {each.name: each for each in (GLOO, LEGACY_NCCL, NCCL2)}
ODD_RANK = 7
JOB = """
import os, sys, time, torch, torch.distributed as dist
from torch._C import _distributed_c10d as c10d
backend, folder = sys.argv[1:]
device = "cpu" if backend == "gloo" else "cuda"
def reduce(size, **options):
    dist.all_reduce(torch.ones(size, device=device), **options)
def step():
    for size in (8, 16, 32, 64):
        reduce(size)
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("gloo" if backend == "gloo" else "nccl")
for _ in range(520):
    step()
torch.ones(1, device=device).item()
dist.broadcast(torch.ones(8, device=device), 0, async_op=True) if dist.get_rank() else reduce(8, async_op=True)
time.sleep(1)
dump = c10d._dump_nccl_trace if backend == "nccl" else c10d._dump_fr_trace
with open(f"{folder}/trace_{dist.get_rank()}", "wb") as file:
    file.write(dump(True, True, False, **({"backend": backend} if backend == "nccl2" else {})))
while len(os.listdir(folder)) < 2:
    time.sleep(0.1)
time.sleep(1)
os._exit(0)
"""


def real_dumps(backend, folder: Path) -> list[bytes]:
    dumps = folder / f"{backend}-real"
    if not (dumps / "trace_1").exists():
        dumps.mkdir(exist_ok=True)
        (folder / "job.py").write_text(JOB)
        command = backend.command(folder / "job.py", backend.name, dumps)
        subprocess.run(command, env=backend.environment(), check=True, capture_output=True)
    return [(dumps / f"trace_{rank}").read_bytes() for rank in range(2)]


def exported(data: bytes, backend) -> bytes:
    """As stallwatch saves it. torchfrtrace reads neither gloo's nor nccl2's own dumps."""
    return export([pickle.loads(data)], [("0", backend.name, "default_pg", [(0, 2, 1)])], {})


def spread(dumps: list[bytes], folder: Path, ranks: int, unlike: bool) -> None:
    def text(value: str) -> bytes:
        return struct.pack("<cI", pickle.BINUNICODE, len(value)) + value.encode()

    folder.mkdir()
    chance = random.Random(0)
    for index, data in enumerate(dumps):
        data = data.replace(text("[0, 1]"), text(str(list(range(ranks)))))
        times = [(at + 2, ns) for opcode, ns, at in pickletools.genops(data) if opcode.name == "LONG1"]
        thread = pickle.loads(data)["entries"][0]["thread_id"]
        for rank in (rank for rank in range(ranks) if (rank == ODD_RANK) == index):
            own = bytearray(data.replace(text(thread), text(str(int(thread) + 4096 * chance.randrange(1 << 24)))))
            if unlike:
                own = own.replace(text("step"), text(f"{rank % 10_000:04}"))
            clock_error_ns = chance.randrange(5_000_000)
            for at, ns in times:
                struct.pack_into("<q", own, at, ns + clock_error_ns + chance.getrandbits(14))
            (folder / f"trace_{rank}").write_bytes(own)


def timed(command: list, env: dict) -> tuple[float, float, float, str | None]:
    """Seconds, CPU seconds and peak resident megabytes with its children, and its output unless it fails."""
    with tempfile.TemporaryFile("w+") as output:
        before, started, peak = os.times(), time.perf_counter(), 0
        process = psutil.Popen(command, stdout=output, stderr=subprocess.DEVNULL, env=env)
        with contextlib.closing(os.fdopen(os.pidfd_open(process.pid))) as ended:
            while not select.select([ended], [], [], 0.2)[0]:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
        seconds, status, after = time.perf_counter() - started, process.wait(), os.times()
        cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
        output.seek(0)
        return seconds, cpu_s, peak / 1e6, None if status else output.read()


def compare(label: str, dumps: Path, env: dict, options: argparse.Namespace) -> None:
    ours = [timed([*STALLWATCH, "analyze", dumps, "--json"], env) for _ in range(options.runs)]
    assert all([x["rank"] for x in json.loads(run[3])["culprits"]] == [ODD_RANK] for run in ours)
    seconds, cpu_s, megabytes = (statistics.median(run[index] for run in ours) for index in range(3))
    line = f"{label}: analyze {seconds:.2f} s, {cpu_s:.2f} s of CPU, {megabytes:.0f} MB"
    if not options.alone:
        theirs = timed([sys.executable, "-m", "torch.distributed.flight_recorder.fr_trace", dumps], env)
        line += f"; torchfrtrace {theirs[0]:.1f} s, {theirs[1]:.1f} s of CPU, {theirs[2]:.0f} MB: "
        line += "it fails" if theirs[3] is None else f"{theirs[0] / seconds:.1f} times as long"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--runs", type=int, default=3, help="of analyze, whose median counts")
    parser.add_argument("--unlike", action="store_true", help="give each rank other frames, so that none are alike")
    parser.add_argument("--alone", action="store_true", help="leave torchfrtrace out")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the dumps here, and use those it has")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        folder.mkdir(exist_ok=True)
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
        for backend in map(BACKENDS.get, options.backends):
            real = real_dumps(backend, folder)
            # Fills the caches of bytecode and of files.
            timed([*STALLWATCH, "analyze", folder / f"{backend}-real"], env)
            if not (dumps := folder / f"{backend}-{options.ranks}{'-unlike' * options.unlike}").exists():
                readable = real if backend is LEGACY_NCCL else [exported(data, backend) for data in real]
                spread(readable, dumps, options.ranks, options.unlike)
            compare(f"{backend}, {options.ranks} ranks", dumps, env, options)


if __name__ == "__main__":
    main()
