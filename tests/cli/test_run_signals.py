"""Each signal reaches the command of `stallwatch run` as often as it would reach the bare command."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
from signal import SIGALRM, SIGCONT, SIGINT, SIGRTMAX, SIGRTMIN, SIGSTOP, SIGTERM, SIGTSTP, SIGUSR1, SIGXCPU

import psutil
import pytest

from stallwatch.service.run.signals import HOLD_S
from tests.scenarios.harness import STALLWATCH, Started, wait_until

pytestmark = pytest.mark.slow

MARK = SIGRTMAX - 1
# It prints each signal but SIGTSTP, which stops it.
REPORTER = """
import os, signal, sys
awaited = signal.valid_signals() - {signal.SIGTSTP}
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
if sys.argv[1:] == ["own group"]:
    os.setpgid(0, 0)
print(os.getpid(), flush=True)
while True:
    print(signal.sigwaitinfo(awaited).si_signo, flush=True)
"""


def send_to_each(processes, number, matches=lambda process: True):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # the agent's helpers come and go
            if matches(process):
                process.send_signal(number)


class Job:
    """The reporter under `run`, in a process group of their own."""

    def __init__(self, started):
        self._started, self._read = started, 1
        self.run, self.command = started.process, psutil.Process(int(wait_until(lambda: started.stdout)))

    def to_process(self, number):
        os.kill(self.run.pid, number)

    def to_group(self, number):
        os.killpg(self.run.pid, number)

    def to_all(self, number):
        send_to_each([self.run, *self.run.children(recursive=True)], number)

    def to_all_backwards(self, number):
        send_to_each([*reversed(self.run.children(recursive=True)), self.run], number)

    def by_command_line(self, number):
        """As `pkill -f` does."""
        send_to_each([self.run, *self.run.children(recursive=True)], number, lambda x: REPORTER in x.cmdline())

    def received(self):
        """The signals since the last call. The mark is passed on after any signal that was sent before it."""
        self.to_process(MARK)
        wait_until(lambda: str(MARK) in self._started.stdout.split()[self._read :])
        new = self._started.stdout.split()[self._read :]
        self._read += len(new)
        return sorted(int(number) for number in new if number != str(MARK))

    def wait_until_stopped(self, run, command):
        wanted = [run, command]
        wait_until(lambda: [x.status() == psutil.STATUS_STOPPED for x in (self.run, self.command)] == wanted)


@contextlib.contextmanager
def start(folder, *arguments, before=(), **options):
    command = [*before, *STALLWATCH, "run", "--", sys.executable, "-c", REPORTER, *arguments]
    # Not a new session: the kernel does not stop a group that has no parent in its session.
    options = options or {"preexec_fn": os.setpgrp}
    with Started(command, folder, "run", cwd=folder, start_new_session=False, **options) as started:
        yield Job(started)


@pytest.mark.parametrize("arguments", [(), ("own group",)])
def test_however_a_signal_is_sent_it_arrives_once(tmp_path, arguments):
    others = signal.valid_signals() - {signal.SIGKILL, SIGSTOP, SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, MARK, SIGRTMAX}
    with start(tmp_path, *arguments) as job:
        for send in (job.to_group, job.to_process, job.to_all, job.to_all_backwards, job.by_command_line):
            numbers = sorted([*others, SIGRTMIN]) if send == job.to_process else [SIGUSR1, SIGALRM, SIGTERM, SIGXCPU]
            for number in numbers:
                send(number)
            assert job.received() == numbers, send.__name__


def test_a_signal_to_the_group_does_not_hide_one_to_the_process(tmp_path):
    with start(tmp_path) as job:
        job.to_group(SIGRTMIN)
        job.to_process(SIGRTMIN)
        assert job.received() == [SIGRTMIN] * 2


def test_stop_and_continue(tmp_path):
    with start(tmp_path) as job:
        for send, number in ((job.to_process, SIGTSTP), (job.to_group, SIGTSTP), (job.to_all, SIGSTOP)):
            send(number)
            job.wait_until_stopped(run=True, command=True)
            send(SIGTERM)  # as a shell's `kill %1` does
            with pytest.raises(psutil.TimeoutExpired):
                job.run.wait(2 * HOLD_S + 1)  # longer than any wait of `run`
            send(SIGCONT)
            assert job.received() == [SIGTERM, SIGCONT], send.__name__
        job.command.suspend()
        job.wait_until_stopped(run=False, command=True)
        job.command.resume()
        assert job.received() == [SIGCONT]


def test_the_keyboard_and_a_hang_up(tmp_path):
    keyboard, terminal = pty.openpty()
    with start(tmp_path, before=["setsid", "--ctty"], stdin=terminal) as job:
        os.write(keyboard, b"\x03")
        wait_until(lambda: str(int(SIGINT)) in (tmp_path / "run.out").read_text().split())
        assert job.received() == [SIGINT]
        os.close(keyboard)  # the kernel tells only the leader of the session
        assert job.received() == [signal.SIGHUP, SIGCONT]
    os.close(terminal)


def test_the_command_outlives_a_killed_run_and_the_witnesses_do_not(tmp_path):
    with start(tmp_path) as job:
        witnesses = set(job.run.children()) - {job.command}
        try:
            job.run.kill()
            wait_until(lambda: not any(is_alive(each) for each in witnesses))
            assert len(witnesses) == 2 and is_alive(job.command)
        finally:
            folder = os.path.dirname(job.command.environ()["STALLWATCH_SOCKET"])
            job.command.kill()
            subprocess.run(["rm", "-r", folder], check=True)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
