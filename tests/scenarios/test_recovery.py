"""`--on-incident recover` on real torchrun jobs."""

import contextlib
import json
import sys

import pytest

from tests.scenarios import harness
from tests.scenarios.recovery import actions_of, check_a_mismatch, check_a_passing_stall, recover, resumed_at


def test_a_passing_stall_resumes_and_ends_with_the_weights_of_an_undisturbed_run(tmp_path):
    check_a_passing_stall(tmp_path)


def test_a_mismatch_stops_after_one_attempt(tmp_path):
    check_a_mismatch(tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", ["stall@7!", "raise@7!"])
def test_a_fault_that_repeats_at_the_same_step_stops_the_job(tmp_path, fault):
    run = recover(tmp_path, fault, restarts=9)
    assert run.process.returncode == 87, run.stderr
    first, second = run.incidents()
    assert (first["action"], second["action"], second["attempt"]) == ("retry", "stop", 2)
    assert (second["previous_incident"], second["fingerprint"]) == (first["id"], first["fingerprint"])


@pytest.mark.exhaustive
def test_a_fault_that_repeats_further_on_does_not(tmp_path):
    run = recover(tmp_path, "stall@5", "stall@10", "stall@15")
    assert (run.process.returncode, resumed_at(tmp_path)) == (0, [0, 5, 10, 15]), run.stderr
    assert [each["attempt"] for each in run.incidents()] == [1, 2, 3]


@pytest.mark.exhaustive
def test_a_script_that_loops_on_the_exit_status_is_one_job_and_the_command_gets_each_incident(tmp_path):
    command = {"STALLWATCH_RECOVERY_COMMAND": f"cat >>{tmp_path}/given; echo noise"}
    runs = [recover(tmp_path, "stall@7!", restarts=0, **command) for _ in range(3)]
    assert [run.process.returncode for run in runs] == [86, 87, 86]
    given = [json.loads(line) for line in (tmp_path / "given").read_text().splitlines()]
    assert [(each["attempt"], each["action"]) for each in given] == [(1, "retry"), (2, "stop"), (1, "retry")]
    assert actions_of(runs[-1].incidents()[0]) == [("retry", "done"), ("command", "done")]
    assert "noise" not in runs[-1].stdout


@pytest.mark.exhaustive
def test_a_job_that_carries_on_without_a_rank_is_left_alone(tmp_path):
    with harness.socket_path() as path, contextlib.ExitStack() as stack:
        agent = stack.enter_context(harness.start_agent(tmp_path, path, "--on-incident", "recover"))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": harness.free_port(), "WORLD_SIZE": 3}
        command = [sys.executable, harness.JOBS / "survivor.py", tmp_path]
        ranks = [
            stack.enter_context(harness.Started(command, tmp_path, f"rank{x}", harness.hooked(path, RANK=x, **job)))
            for x in range(3)
        ]
        agent.until(lambda: agent.incidents() and "may carry on" in str(agent.jobs()))
        (tmp_path / "go-on").touch()
        assert [rank.wait() for rank in ranks] == [0, 0, 1]
        agent.until(lambda: not agent.jobs())
        assert [actions_of(each) for each in agent.incidents()] == [[]]


@pytest.mark.exhaustive
def test_the_next_run_ends_the_incident_of_a_run_that_was_killed_and_not_of_one_that_lives(tmp_path):
    def another_run():
        with harness.start_run(tmp_path, ["sleep", "600"], name="other", state=first.state) as other:
            other.until(lambda: harness.get(other.http, "/healthz"))
            other.process.terminate()
            other.wait()
        return first.incidents()[0]

    with harness.start_run(tmp_path, harness.torchrun("resumable.py", tmp_path, 9, "mismatch@2")) as first:
        first.until(first.incidents)
        assert "ended_at" not in another_run()
    assert another_run()["ended_at_estimated"]
