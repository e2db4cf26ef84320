"""Runs resumable.py under `--on-incident recover`. The NCCL tests use the same checks."""

from tests.scenarios import harness
from tests.scenarios.backends import GLOO

# On gloo, a restarted rank could otherwise read an address of the attempt before from torchrun's store.
OWN_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
STEPS = 20


def recover(folder, *faults, restarts=3, backend=GLOO, **variables):
    folder.mkdir(exist_ok=True)
    job = backend.command("resumable.py", folder, STEPS, *faults)
    env = backend.environment(**OWN_STORE, PET_MAX_RESTARTS=restarts, STALLWATCH_RECOVERY_COOL_DOWN=0, **variables)
    return harness.run(folder, job, "--on-incident", "recover", "--stall-after", backend.stall_after, env=env)


def resumed_at(folder):
    """The step at which each attempt began."""
    return [int(line.split()[0]) for line in (folder / "attempts").read_text().splitlines()]


def actions_of(incident):
    return [(each["action"], each["outcome"]) for each in incident.get("actions", ())]


def check_a_passing_stall(folder, **variables):
    calm, run = recover(folder / "calm", **variables), recover(folder / "stall", "stall@7", **variables)
    assert (calm.process.returncode, run.process.returncode) == (0, 0), run.stderr
    assert resumed_at(folder / "stall") == [0, 5]
    assert (folder / "stall/weights").read_text() == (folder / "calm/weights").read_text()
    (incident,) = run.incidents()
    assert (incident["action"], actions_of(incident)) == ("retry", [("retry", "done")])
    assert incident["loop_counters"] == {"step": 7}
    assert incident["detected_at"] <= incident["ended_at"] <= incident["restarted_at"]
    assert "so that it can be tried again" in run.stderr


def check_a_mismatch(folder, **variables):
    run = recover(folder, "mismatch@7!", **variables)
    assert (run.process.returncode, resumed_at(folder)) == (87, [0]), run.stderr
    (incident,) = run.incidents()
    assert (incident["cause"], actions_of(incident)) == ("mismatch", [("stop", "done")])
