"""`stallwatch demo` runs a small job that hangs on purpose, to show what a verdict looks like."""

import importlib.resources
import os
import subprocess
from typing import Annotated

import typer

from stallwatch.cli.logs import log_beside_job
from stallwatch.cli.options import StateDir, fail, settings_from

_FIND_TORCH = "import importlib.util; raise SystemExit(not importlib.util.find_spec('torch'))"  # quicker than import


def demo(
    ranks: Annotated[int, typer.Option(min=3, max=16, help="How many ranks (training processes) to start.")] = 3,
    state_dir: StateDir = None,
) -> None:
    """Run a small training job that hangs on purpose, and see the verdict. It needs no GPU."""
    from stallwatch.bundle import job_python
    from stallwatch.model.recovery import ABORTED_STATUS
    from stallwatch.service.run import CannotWatch, run_command

    python = job_python()
    if subprocess.run([python, "-c", _FIND_TORCH], capture_output=True).returncode:
        fail(f"the demo needs torch, which {python} lacks; activate an environment that has it, or `pip install torch`")
    settings = settings_from(None, state_dir=state_dir, on_incident="abort")
    log_beside_job(settings.log_level)
    # The script is copied out of the package, because a verdict does not count an installed file as the user's code.
    script, log = settings.state_dir / "demo/train.py", settings.state_dir / "demo/torchrun.log"
    try:
        script.parent.mkdir(parents=True, exist_ok=True)
        script.write_bytes(importlib.resources.files("stallwatch.demo").joinpath("train.py.txt").read_bytes())
    except OSError as error:
        fail(f"cannot write {script}: {error.strerror}")
    print(f"Running {script} on {ranks} ranks. It has a bug that makes it hang after a few seconds.")
    print("PyTorch would wait 30 minutes and then time out. stallwatch will name the bug and end the job.", flush=True)
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", STALLWATCH_JOB="demo")
    torchrun = [python, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    try:
        with log.open("wb") as output:
            status = run_command(settings, [*torchrun, "--nproc-per-node", str(ranks), str(script.absolute())], output)
    except CannotWatch as why:
        fail(f"the demo cannot run here: {why}", 1)
    if status != ABORTED_STATUS:
        advice = f"Its output is in {log}. `stallwatch doctor` checks this installation."
        fail(f"the demo job ended with status {status} before stallwatch found its hang\n{advice}", 1)
    print("The demo is over. To watch your own job: stallwatch run -- torchrun --nproc-per-node 8 train.py")
