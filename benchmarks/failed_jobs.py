"""Runs the faulty scenarios without stallwatch until they time out, and keeps what each leaves: its log and its dumps.

`log_verdicts.py` scores the result. A scenario that already has a log is not run again.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.scenarios.backends import GLOO, ON_RIG
from tests.scenarios.harness import JOBS
from tests.scenarios.table import scenarios_on

TIMEOUT_S = 20
PATIENCE_S = 32  # of silence. Some faults outlast every timeout, and such a job is cancelled, as its owner would do.
WRAPPER = Path(__file__).parent / "jobs/with_timeout.py"
# These two ask a running agent when to misbehave.
WITHOUT_AGENT = """
import faults
faults.until_the_agent_knows_the_group = faults.until_a_rank_is_stopped = lambda: None
faults.run(vars(faults))
"""


def run(backend, scenario, folder):
    folder = folder / backend.name / scenario.name
    if (folder / "job.log").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, (folder / "running").open("wb") as log:
        script = JOBS / scenario.script
        if scenario.name in ("runaway_regex", "stopped"):
            script = Path(scratch, "train.py")
            script.write_text(WITHOUT_AGENT)
        arguments = TIMEOUT_S, script, scenario.function or scenario.name, scratch
        environment = backend.environment(
            STALLWATCH=0,
            PYTHONPATH=JOBS,
            TORCH_FR_DUMP_TEMP_FILE=folder.resolve() / "trace_",
            TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=1000,
            TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC=TIMEOUT_S + 5,
            **scenario.variables,
        )
        command = backend.command(WRAPPER, *arguments, ranks=scenario.ranks)
        wait_or_cancel(psutil.Popen(command, stdout=log, stderr=log, env=environment), folder / "running")
    (folder / "running").rename(folder / "job.log")
    print(backend, scenario, flush=True)


def wait_or_cancel(launcher, log):
    """Silence counts only while the ranks are idle or have run for a while, since a busy machine starts them slowly."""
    family, busy_at, used_s = {}, time.time(), 0.0
    while launcher.poll() is None:
        with contextlib.suppress(psutil.Error):
            children = launcher.children(recursive=True)
            family.update({each.pid: each for each in children})
            now_used_s = sum(sum(each.cpu_times()[:2]) for each in (launcher, *children))
            if used_s + 1 < now_used_s < 30:
                busy_at, used_s = time.time(), now_used_s
        if time.time() - max(busy_at, log.stat().st_mtime) > PATIENCE_S:
            launcher.terminate()
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                launcher.wait(45)
            break
        time.sleep(1)
    for each in (launcher, *family.values()):
        with contextlib.suppress(psutil.Error):
            each.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("scenarios", nargs="*", help="all faulty ones by default")
    parser.add_argument("--backends", nargs="+", default=[backend.name for backend in ON_RIG])
    parser.add_argument("--at-once", type=int, default=4, help="how many jobs run together. They mostly wait.")
    options = parser.parse_args()
    wanted = [
        (backend, scenario)
        for backend in (*ON_RIG, GLOO)
        if backend.name in options.backends
        for scenario in scenarios_on(backend.name)
        if scenario.cause and scenario.name in (options.scenarios or [scenario.name])
    ]
    with ThreadPoolExecutor(options.at_once) as pool:
        list(pool.map(lambda job: run(*job, options.folder), wanted))


if __name__ == "__main__":
    main()
