import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.scenarios.harness import (
    STALLWATCH,
    Started,
    environment,
    free_port,
    hooked,
    socket_path,
    start_agent,
    wait_until,
)


def stallwatch(tmp_path, *arguments, env=None, **options):
    return subprocess.run(
        [*STALLWATCH, *arguments], cwd=tmp_path, env=env or environment(), capture_output=True, text=True, **options
    )


def test_input_output_and_status_pass_through(tmp_path):
    done = stallwatch(tmp_path, "run", "--", "sh", "-c", "cat; echo $STALLWATCH >&2; exit 7", input="in")
    assert (done.stdout, done.stderr, done.returncode) == ("in", "1\n", 7)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_death_by_a_signal_passes_through(tmp_path, number):
    assert stallwatch(tmp_path, "run", "sh", "-c", f"kill -{number.value} $$").returncode == -number


def test_a_missing_command_is_named(tmp_path):
    done = stallwatch(tmp_path, "run", "--", "no-such-launcher")
    assert (done.returncode, done.stderr) == (
        127,
        "stallwatch: cannot run no-such-launcher: No such file or directory\n",
    )


def test_a_bad_setting_stops_before_the_command_starts(tmp_path):
    done = stallwatch(tmp_path, "run", "--on-incident", "abrot", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (2, "")
    assert "did you mean abort?" in done.stderr


def test_the_command_outlives_an_agent_that_cannot_start(tmp_path):
    done = stallwatch(tmp_path, "run", "--http", "http://127.0.0.1:1", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert "the job goes on unwatched: cannot listen" in done.stderr


def test_an_http_address_that_is_taken_costs_only_the_pages(tmp_path):
    with socket_path() as path, start_agent(tmp_path, path) as taken:
        done = stallwatch(tmp_path, "run", "--http", taken.http, "--", "echo", "ran")
    assert "cannot listen" in done.stderr
    assert "unwatched" not in done.stderr


COUNT_INTERRUPTS = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
print("ready", flush=True)
while signal.sigwaitinfo([signal.SIGINT, signal.SIGUSR1]).si_signo == signal.SIGINT:
    print("interrupted", flush=True)
"""


def test_ctrl_c_at_a_terminal_reaches_the_command_once(tmp_path):
    keyboard, terminal = pty.openpty()
    command = ["setsid", "--ctty", *STALLWATCH, "run", "--", sys.executable, "-c", COUNT_INTERRUPTS]
    with Started(command, tmp_path, "run", stdin=terminal, start_new_session=False, cwd=tmp_path) as run:
        wait_until(lambda: run.stdout)
        os.write(keyboard, b"\x03")
        wait_until(lambda: "interrupted" in run.stdout)
        run.process.send_signal(signal.SIGUSR1)  # forwarded after any second SIGINT would have been
        assert run.wait() == 0
    os.close(keyboard)
    os.close(terminal)
    assert run.stdout == "ready\ninterrupted\n"


def test_status_says_what_it_cannot_reach(tmp_path):
    done = stallwatch(tmp_path, "status", "--http", f"127.0.0.1:{free_port()}")
    assert done.returncode == 1
    assert "cannot reach 127.0.0.1" in done.stderr


def test_doctor_finds_what_works_and_gives_a_fix_for_what_does_not(tmp_path):
    with socket_path() as path:
        broken = stallwatch(
            tmp_path,
            "doctor",
            env=hooked(path, TORCH_DEVICE_BACKEND_AUTOLOAD=0, TORCH_FR_BUFFER_SIZE=0, STALLWATCH_JBO=1),
        )
        with start_agent(tmp_path, path):
            working = stallwatch(tmp_path, "doctor", env=hooked(path))
    assert broken.returncode == 1
    for subject in ("variables", "hook", "recorder", "agent"):
        assert f"FAIL  {subject}" in broken.stdout
        assert f"ok    {subject}" in working.stdout
    assert "fix: unset TORCH_DEVICE_BACKEND_AUTOLOAD" in broken.stdout


def test_the_demo_catches_its_fault(tmp_path):
    done = stallwatch(tmp_path, "demo")
    assert done.returncode == 0, done.stderr
    assert "if rank == 0 and step % 20 == 0:" in done.stderr
