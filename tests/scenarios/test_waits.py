"""Real jobs that wait for something other than a collective, or whose fault lies before the line where they hang.

The agent reads the kernel for these, so they cannot be replayed from recordings.
"""

from dataclasses import replace

import pytest

from tests.scenarios.backends import GLOO, ON_RIG
from tests.scenarios.harness import environment, run, start_run, torchrun
from tests.scenarios.live import check, run_scenario
from tests.scenarios.table import deadlock, healthy, mismatch, stalled

REPORTED = (
    stalled("event_writer_died", 2, "exception", (0,), "No space left on device"),
    stalled("reader_process_killed", 2, "child", (1,), "was killed by SIGKILL"),
    stalled("login_prompt", 2, "io", (0,), "standard input"),
    mismatch("empty_validation_shard", 3, "branch", (2,), "if len(labels) > 0:"),
    mismatch("batch_without_anchors", 3, "branch", (1,), "except NoAnchors:"),
    stalled("decoder_lock_inherited", 2, "dataloader", (1,), "with decoder:"),
    stalled("child_never_ends_its_line", 2, "child", (0,), "waiting for a child process: python"),
    mismatch("validation_through_ddp", 3, "branch", (0,), "if rank == 0 and epoch == 1:"),
    healthy("upload_by_a_worker", 2),
    healthy("others_poll_for_a_download", 2),
)
OWN = (
    stalled("silent_server", 2, "io", (1,), "its connection to 127.0.0.1:"),
    stalled("retries_and_logs", 2, "unknown", (1,), "Rank 1 is sleeping"),
    stalled("retries_in_a_pool", 2, "unknown", (1,), "time.sleep(0.25)"),
    deadlock("collective_under_a_lock", 2, "unknown", (0,), "cache.lock", proven_on_gloo=False),
    stalled("key_never_set", 2, "store", (1,), "the key `rollouts/4`"),
    stalled("clean_up_blocks_everywhere", 2, "exception", (0, 1), "came from an earlier KeyError"),
    mismatch("logged_and_skipped", 3, "exception", (1,), "rank 1 caught ValueError"),
    stalled("one_part_hangs", 4, "unknown", (3,), "The rest of the job is still making progress", dumps=1),
    healthy("waits_that_grow", 2),
    healthy("long_numerical_call", 2),
    healthy("allowed_wait", 2, variables={"STALLWATCH_ALLOW_WAITS_IN": "save, wait_for_*"}),
)
SCENARIOS = [
    *(replace(each, script="reported.py", needs_ptrace=True) for each in REPORTED),
    *(replace(each, script="waits.py", needs_ptrace=True) for each in OWN),
]
IN_CI = ("event_writer_died", "silent_server", "collective_under_a_lock", "clean_up_blocks_everywhere")


@pytest.mark.parametrize(
    ("backend", "scenario"),
    [
        pytest.param(
            backend, x.on(backend.name), marks=[] if backend is GLOO and x.name in IN_CI else [pytest.mark.exhaustive]
        )
        for backend in (GLOO, *ON_RIG)
        for x in SCENARIOS
        if backend.name in x.backends
    ],
    ids=str,
)
def test_scenario(tmp_path, backend, scenario):
    check(run_scenario(tmp_path, scenario, backend), scenario)


def test_an_endless_loop_is_called_busy_and_ended_at_the_jobs_hard_limit(tmp_path):
    env = environment(LONG_S=0, STALLWATCH_HARD_LIMIT="8s")
    flags = ("--stall-after", "2", "--on-incident", "abort")
    watcher = run(tmp_path, torchrun("waits.py", "endless_loop", tmp_path), *flags, env=env)
    [warning], [incident] = watcher.warnings("busy"), watcher.incidents()
    assert (warning["rank"], "computing at common.py:" in warning["message"]) == (1, True)
    assert ([x["rank"] for x in incident["culprits"]], watcher.process.returncode) == ([1], 86)
    assert "hard limit" in incident["notes"][0]


@pytest.mark.exhaustive
def test_a_rank_in_a_debugger_is_reported_and_left_alone(tmp_path):
    command, flags = torchrun("waits.py", "forgotten_breakpoint", tmp_path), ("--hard-limit", "3")
    with start_run(tmp_path, command, *flags, "--on-incident", "abort", env=environment(LONG_S=0)) as watcher:
        watcher.until(lambda: "Evidence:" in watcher.stderr)
        (tmp_path / "keyboard").write_text("continue\n")
        assert watcher.wait() == 0, watcher.stderr
    assert [(x["reason"], x["status"]) for x in watcher.incidents()] == [("debugger", "resolved")]


@pytest.mark.exhaustive
def test_a_rank_that_has_waited_for_another_ranks_build_gets_time_to_follow(tmp_path):
    watcher = run(tmp_path, torchrun("builds_before_init.py", tmp_path, 15), "--stall-after", "2")
    assert (watcher.process.returncode, watcher.incidents()) == (0, []), watcher.stderr
