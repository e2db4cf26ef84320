import os
import re
import resource
import signal
import socket
import subprocess
import sys
from subprocess import PIPE

import pytest

from stallwatch.coordinator.notify.delivery_log import DeliveryLog
from stallwatch.incidents.files import PENDING, Store
from tests.coordinator.test_webhook import incident
from tests.scenarios.harness import (
    STALLWATCH,
    environment,
    free_port,
    hooked,
    socket_path,
    start_agent,
    start_run,
    wait_until,
)


def stallwatch(tmp_path, *arguments, env=None, **options):
    return subprocess.run(
        [*STALLWATCH, *arguments], cwd=tmp_path, env=env or environment(), capture_output=True, text=True, **options
    )


def test_input_output_and_status_pass_through(tmp_path):
    done = stallwatch(tmp_path, "run", "--", "sh", "-c", "cat; echo $STALLWATCH >&2; exit 7", input="in")
    assert (done.stdout, done.returncode) == ("in", 7)
    assert re.fullmatch(r"1\n+stallwatch: nothing was watched, because no rank connected\. .*torchrun.*\n", done.stderr)
    assert not list(tmp_path.iterdir())


def test_a_command_that_goes_on_without_a_rank_is_told_before_it_ends(tmp_path):
    impatient = "import stallwatch.service.run.agent as a, stallwatch.cli; a.FIRST_RANK_S = 0; stallwatch.cli.main()"
    with start_run(tmp_path, ["sleep", "1000"], program=[sys.executable, "-c", impatient]) as run:
        run.until(lambda: "stallwatch: nothing is watched yet" in run.stderr)
        assert run.process.poll() is None
        run.process.terminate()
        assert run.wait() == -signal.SIGTERM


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


def test_a_script_without_a_first_line_is_given_to_sh(tmp_path):
    (tmp_path / "job").write_text('echo "$1"; exit 3\n')
    assert stallwatch(tmp_path, "run", "./job").returncode == 126
    (tmp_path / "job").chmod(0o755)
    done = stallwatch(tmp_path, "run", "./job", "two words")
    assert (done.returncode, done.stdout) == (3, "two words\n")


def test_the_command_inherits_what_it_would_without_us(tmp_path):
    def prepare():
        for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2, signal.SIGRTMIN])
        os.close(0)

    show = [
        "awk",
        '/^Sig(Blk|Ign)/ { print } END { print ENVIRON["LC_CTYPE"]; system("ls /proc/$PPID/fd"); exit 7 }',
        "/proc/self/status",
    ]
    env = {name: value for name, value in environment(LANG="C").items() if not name.startswith("LC_")}
    with open(os.devnull) as extra:
        options = {"env": env, "preexec_fn": prepare, "pass_fds": [extra.fileno()]}
        bare = subprocess.run(show, capture_output=True, text=True, **options)
        watched = stallwatch(tmp_path, "run", *show, **options)
    assert (watched.returncode, watched.stdout) == (7, bare.stdout)


def test_a_pipe_that_the_command_closes_is_closed(tmp_path):
    command = [*STALLWATCH, "run", "sh", "-c", "echo all; exec >&-; read line; exit 4"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stdin=PIPE, stdout=PIPE) as run:
        assert run.stdout.read() == b"all\n"
    assert run.returncode == 4


def test_the_socket_listens_before_the_command_starts(tmp_path):
    connect = "import os, socket; socket.socket(socket.AF_UNIX).connect(os.environ['STALLWATCH_SOCKET'])"
    done = stallwatch(tmp_path, "run", sys.executable, "-S", "-c", connect)
    assert (done.returncode, done.stderr) == (0, "")


def test_under_a_tight_limit_the_command_takes_our_place(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (250_000_000, 250_000_000))

    done = stallwatch(tmp_path, "run", "sh", "-c", "echo $PPID $STALLWATCH; exit 7", preexec_fn=limit)
    assert (done.returncode, done.stdout) == (7, f"{os.getpid()}\n")
    assert re.fullmatch(r"stallwatch: the job is not watched: .*ulimit -v.*", done.stderr.strip())


@pytest.mark.slow
@pytest.mark.parametrize("number", [None, signal.SIGTERM])
def test_a_webhook_that_hangs_does_not_keep_us(tmp_path, number):
    """An earlier run left the post undelivered."""
    with socket.create_server(("127.0.0.1", 0)) as receiver:
        incident(Store(tmp_path / "run-state"), PENDING)
        DeliveryLog(Store(tmp_path / "run-state"), next(tmp_path.glob("run-state/*/*")).name).mark_pending()
        env = environment(STALLWATCH_WEBHOOK_URL=f"http://127.0.0.1:{receiver.getsockname()[1]}/")
        # With a signal, the wait is made so long that only the signal can end it.
        patient = (
            "import stallwatch.service.coordinator as c, stallwatch.cli; c.LAST_POST_S = 1e5; stallwatch.cli.main()"
        )
        program = [sys.executable, "-c", patient] if number else STALLWATCH
        with start_run(tmp_path, ["sh", "-c", "exit 3"], env=env, program=program) as run, receiver.accept()[0]:
            if number:
                wait_until(lambda: len(run.process.children()) == 2)  # only the witnesses are left
                run.process.send_signal(number)
            assert run.wait() == 3
    assert "did not accept" not in run.stderr  # it did not wait for the request to time out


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
