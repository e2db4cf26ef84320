import re
import subprocess
import sys

import pytest

from tests.scenarios.harness import STALLWATCH, Watcher, environment, free_port, get, socket_path

TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}"
# Runs the real command. At its exit, a logger of stallwatch's and one of a library's each log at every level.
LOG_AT_EXIT = """
import atexit, logging, os
from stallwatch.cli import main

@atexit.register
def log_everything():
    for level in ("DEBUG", "INFO", "WARNING", "ERROR"):
        logging.getLogger("stallwatch.part").log(getattr(logging, level), "sample own-%s", level.lower())
        logging.getLogger("library").log(getattr(logging, level), "sample other-%s", level.lower())

os._exit = lambda status, leave=os._exit: (log_everything(), leave(status))  # `run` leaves this way
main()
"""
PROGRAM = [sys.executable, "-c", LOG_AT_EXIT]
ERRORS = {"own-error", "other-error"}
WARNINGS = {"own-warning", "other-warning", *ERRORS}


def logged(stderr, start):
    """The samples in the log, each of which must be on a line that starts in the given way."""
    lines = [line for line in stderr.splitlines() if "sample " in line]
    assert all(re.fullmatch(rf"{start}sample \S+", line) for line in lines), stderr
    return {line.split()[-1] for line in lines}


@pytest.mark.parametrize(
    ("flags", "variables", "start", "expected"),
    [
        ((), {}, "stallwatch: ", WARNINGS),
        ((), {"STALLWATCH_LOG_LEVEL": "error"}, "stallwatch: ", ERRORS),
        (
            ("--log-level", "DEBUG"),
            {"STALLWATCH_LOG_LEVEL": "error"},
            rf"stallwatch: {TIME} [A-Z]+ ",
            {"own-debug", "own-info", *WARNINGS},
        ),
    ],
)
def test_run(tmp_path, flags, variables, start, expected):
    command = [*PROGRAM, "run", *flags, "--", "true"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(**variables), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
    assert logged(done.stderr, start) == expected


@pytest.mark.parametrize("daemon", ["agent", "coordinator"])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [((), {"own-info", *WARNINGS}), (("--log-level", "debug"), {"own-debug", "own-info", *WARNINGS})],
)
def test_the_daemons(tmp_path, daemon, flags, expected):
    with socket_path() as path:
        address = ("--socket", path) if daemon == "agent" else ("--listen", f"127.0.0.1:{free_port()}")
        with Watcher(daemon, [*address, *flags], tmp_path, daemon, program=PROGRAM) as started:
            started.until(lambda: "listening for" in started.stderr and get(started.http, "/healthz"))
            started.process.terminate()
            assert started.wait() == 0
    assert logged(started.stderr, rf"{TIME} [A-Z]+ ") == expected


def test_a_wrong_level_is_refused_before_the_command_starts(tmp_path):
    command = [*STALLWATCH, "run", "--log-level", "debgu", "--", "echo", "ran"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "--log-level" in done.stderr
    assert "did you mean debug?" in done.stderr
