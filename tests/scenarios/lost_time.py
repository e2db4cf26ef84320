"""Plants a hang of known length, and compares `stallwatch summary` with it. The NCCL tests use the same check."""

import getpass
import json
import subprocess

import pytest

from tests.cluster.receiver import Receiver
from tests.scenarios import harness
from tests.scenarios.recovery import OWN_STORE

RANKS, PASSING_HANG_S = 2, 15
OWNER = {"team": "vision", "slurm_account": "lab", "slurm_job": "17", "user": getpass.getuser()}


def check_lost_time(folder, backend, restarts):
    """Returns the state folder."""
    length = folder / "length"
    job = backend.command("timed_hang.py", length, *([] if restarts else [PASSING_HANG_S]), ranks=RANKS)
    variables = {"STALLWATCH_TEAM": " vision ", "SLURM_JOB_ACCOUNT": "lab", "SLURM_JOB_ID": 17, "SLURM_JOB_NAME": "sft"}
    with Receiver() as webhook:
        env = backend.environment(**OWN_STORE, **variables, PET_MAX_RESTARTS=1, STALLWATCH_WEBHOOK_URL=webhook.url)
        flags = ("--on-incident", "recover" if restarts else "report", "--stall-after", 6)
        run = harness.run(folder, job, *flags, env=env)
    assert run.process.returncode == 0, run.stderr
    command = [*harness.STALLWATCH, "summary", "--json", "--state-dir", run.state]
    (row,) = json.loads(subprocess.check_output(command, env=harness.environment()))
    planted_s = float(length.read_text())
    print(f"{backend}: planted {planted_s:.2f} s, counted {row['lost_s']} s")
    assert row["lost_gpu_s"] == pytest.approx(RANKS * planted_s, rel=0.1), run.incidents()
    assert (row["job"], row["incomplete"], row["teams"]) == ("sft", 0, ["vision"])
    if restarts:
        assert row["to_moving_gpu_s"] > RANKS * 4
        assert row["timeout_estimate_gpu_s"] > RANKS * 600
    else:
        assert row["timeout_estimate_gpu_s"] == row["lost_gpu_s"]
    posted = webhook.taken[0]
    assert ({key: posted[key] for key in OWNER}, posted["action"], bool(posted["advice"])) == (OWNER, "retry", True)
    return run.state
