"""stallwatch demo"""

import importlib.resources
import importlib.util
import os
import sys
from typing import Annotated

import typer

from stallwatch.cli.logs import log_beside_job
from stallwatch.cli.options import StateDir, fail, settings_from


def demo(
    ranks: Annotated[int, typer.Option(min=3, max=16, help="How many ranks to start, on the CPU.")] = 3,
    state_dir: StateDir = None,
) -> None:
    """Run a real DDP job with a planted fault, and catch it."""
    from stallwatch.service.run import ABORTED_STATUS, run_command

    if importlib.util.find_spec("torch") is None:
        fail("the demo needs torch: pip install torch")
    settings = settings_from(None, state_dir=state_dir, on_incident="abort")
    log_beside_job(settings.log_level)
    # Written out, because a line inside an installed package is never taken for the user's own.
    script, log = settings.state_dir / "demo/train.py", settings.state_dir / "demo/torchrun.log"
    try:
        script.parent.mkdir(parents=True, exist_ok=True)
        script.write_bytes(importlib.resources.files("stallwatch.demo").joinpath("train.py.txt").read_bytes())
    except OSError as error:
        fail(f"cannot write {script}: {error.strerror}")
    print(f"Running {script} on {ranks} ranks. Left alone, it would hang for 30 minutes.", flush=True)
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", STALLWATCH_JOB="demo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    with log.open("wb") as output:
        status = run_command(settings, [*torchrun, "--nproc-per-node", str(ranks), str(script.absolute())], output)
    if status != ABORTED_STATUS:
        fail(
            f"the job ended with status {status} before its fault was caught; see {log}, and try `stallwatch doctor`", 1
        )
