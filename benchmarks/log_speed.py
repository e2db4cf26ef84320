"""Measures the CPU time and the memory that `stallwatch analyze` takes for large logs, beside one search by grep."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.log_lines import timeout, timeouts, torchrun, traceback

END = timeouts([0, 1, 3], at=9000) + torchrun(1, -6, at=9060)


def training(step):
    return (
        f"{step % 4}: 2026-03-11 03:00:00,118 INFO [rank{step % 4}] step {step} | loss {1 / (step + 1):.4f} | lr 3e-4\n"
        f"node-a:800:871 [0] NCCL INFO AllReduce: opCount {step:x} buff 0x7f2c count 5242880 comm 0x55d0 [nranks=4]\n"
        f"\x1b[32m\r{step % 100:3}%|█████     | {step}/900000 [00:01<00:09, 1.37it/s]\x1b[0m\n"
    )


KINDS = {
    "training": training,
    "one-line": lambda step: f"\r{step % 100:3}%|#####     | {step}/900000 [00:01<00:09, 1.37it/s]",
    "timeouts": lambda step: timeout(step % 4, number=step + 1),
    "tracebacks": lambda step: traceback(None, f"OSError: retry {step}", line=step),
    "near-misses": lambda step: "[rank1]:" * 100 + "Got completion from peer " * 40 + "a" * 900 + "Error: \n",
}


def measure(command):
    """CPU seconds, peak megabytes and the output."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["training", "one-line"])
    parser.add_argument("--megabytes", nargs="+", type=int, default=[100, 1000])
    options = parser.parse_args()
    for kind in options.kinds:
        for megabytes in options.megabytes:
            with tempfile.NamedTemporaryFile(suffix=".log") as log:
                step = 0
                while log.tell() < megabytes * 1e6:
                    block = "".join(map(KINDS[kind], range(step, step + 1000))).encode()
                    log.write(block * (20 if kind in ("training", "one-line") else 1))
                    step += 1000
                log.write(END.encode())
                log.flush()
                size = log.tell() / 1e6
                cpu_s, peak, output = measure([sys.executable, "-m", "stallwatch", "analyze", log.name, "--json"])
                grep_s = measure(["grep", "-cE", "Watchdog caught|Traceback|exitcode", log.name])[0]
            culprits = [each["rank"] for each in json.loads(output)["culprits"]]
            print(
                f"{kind}, {size:.0f} MB: {cpu_s:.2f} s of CPU, {size / cpu_s:.0f} MB/s, {cpu_s / grep_s:.1f} times "
                f"grep's, {peak:.0f} MB of memory, culprits {culprits}",
                flush=True,
            )


if __name__ == "__main__":
    main()
