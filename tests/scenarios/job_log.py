"""Runs a faulty job to its end, and checks what its owner finds in its log."""

import contextlib
import re
import subprocess

import pytest

from tests.scenarios.harness import STALLWATCH, Started, line_of, socket_path, start_agent

# The scenario, its culprit, and whether the log must give the line.
FAULTS = [("metric_on_rank_zero", 0, True), ("asleep_beside_a_logger", 2, True), ("killed", 2, False)]
WAYS = ["run", "agent"]
CASES = [pytest.param(*fault, way, id=f"{fault[0]}-{way}") for fault in FAULTS for way in WAYS]


@contextlib.contextmanager
def watched(folder, way, command, env):
    """The job, with its standard error through a pipe, as under Slurm or Kubernetes."""
    through_pipe = ["bash", "-c", 'set -o pipefail; { "$@" 2>&1 >&3 | cat >&2; } 3>&1', "-"]
    with contextlib.ExitStack() as stack:
        if way == "run":
            command = [*STALLWATCH, "run", "--state-dir", folder / "state", "--", *command]
        else:
            path = stack.enter_context(socket_path())
            stack.enter_context(start_agent(folder, path))
            env = {**env, "STALLWATCH": "True", "STALLWATCH_SOCKET": str(path)}
        yield stack.enter_context(Started([*through_pipe, *command], folder, "job", env))


def check_log(folder, backend, name, culprit, has_line, way):
    env = backend.environment(STALLWATCH_ON_INCIDENT="Abort", STALLWATCH_STALL_AFTER=f"{backend.stall_after}s")
    with watched(folder, way, backend.command("faults.py", name, folder, ranks=3), env) as job:
        assert job.wait() != 0
    log = job.stderr
    assert "stallwatch" not in job.stdout
    assert "WorkerServer" not in log
    assert len(re.findall(r"^stallwatch: job faults (cannot continue|is not moving)", log, re.MULTILINE)) == 1, log
    tail = subprocess.run(["tail", "-30"], input=log, capture_output=True, text=True, check=True).stdout
    assert {int(rank) for rank in re.findall(r"(?:Culprit: |stallwatch: )rank (\d+)", tail)} == {culprit}, tail
    if has_line:
        assert f"faults.py:{line_of('faults.py', f'# {name}')}" in tail, tail
        assert log.count("\nstallwatch: watching job faults, 3 ranks. ") == 1, log
        assert log.count("\nstallwatch: ending job faults") == 1, log
    root_cause = log.rpartition("Root Cause")[2]
    assert re.search(r"rank +: (\d+)", root_cause)[1] == str(culprit), log
