"""Starts the user's command with all that it would have inherited without us, and ends as it has ended."""

import contextlib
import errno
import os
import resource
import shutil
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, NoReturn

ALL_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_STDOUT, _STDERR = 1, 2


class CannotStart(Exception):
    """The user's command could not be started. `status` is the exit status that a shell would give."""

    def __init__(self, command: list[str], number: int) -> None:
        super().__init__(f"cannot run {command[0]}: {os.strerror(number)}")
        self.number, self.status = number, 127 if number == errno.ENOENT else 126


def inherited_environment() -> dict[str, str]:
    """Our environment, without the LC_CTYPE that Python sets for itself in the C locale."""
    environment = dict(os.environ)
    with contextlib.suppress(OSError):
        given = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        environment.pop("LC_CTYPE", None)
        environment.update(each.partition("=")[::2] for each in given if each.startswith("LC_CTYPE="))
    return environment


def become(command: list[str], environment: Mapping[str, str]) -> NoReturn:
    """Replaces this process with the command. Raises CannotStart."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these as it starts
        signal.signal(number, signal.SIG_DFL)
    try:
        if not command[0]:
            raise CannotStart(command, errno.ENOENT)
        if script := shutil.which(command[0]):
            try:
                os.execve(script, command, environment)
            except OSError as error:
                if error.errno == errno.ENOEXEC:  # it has no #! line, and `env` and shells give such a file to sh
                    os.execve("/bin/sh", ["/bin/sh", script, *command[1:]], environment)
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise CannotStart(command, error.errno or errno.ENOEXEC) from None


@contextlib.contextmanager
def starting(command: list[str], environment: Mapping[str, str], output: IO[bytes] | None) -> Iterator[int]:
    """Gives the pid of a child that becomes the command when the block ends, unless it raises. Raises CannotStart.

    From then on every signal is blocked in this process.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ALL_SIGNALS)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # while it is ignored, the kernel discards exit statuses

    def restore_signals() -> None:
        signal.signal(signal.SIGCHLD, on_child)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    with contextlib.ExitStack() as on_failure:
        on_failure.callback(restore_signals)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            if not (pid := os.fork()):
                try:
                    ours.close()
                    if theirs.recv(1):
                        for descriptor in (_STDOUT, _STDERR):
                            if output:
                                os.dup2(output.fileno(), descriptor)
                        restore_signals()
                        become(command, environment)
                except CannotStart as error:
                    theirs.send(bytes([error.number]))
                finally:
                    os._exit(126)
            on_failure.callback(os.waitpid, pid, 0)
            theirs.close()
            yield pid
            with contextlib.suppress(ConnectionError):  # it has been killed already
                ours.send(b"!")
                if failure := ours.recv(1):
                    raise CannotStart(command, failure[0])
        on_failure.pop_all()


def is_stopped(child: int) -> bool:
    try:
        return os.waitid(os.P_PID, child, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:  # it has ended
        return False


def fill_standard_descriptors() -> None:
    """If one is closed, a socket of ours would get its number, and our messages. The command still finds it closed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        pass
    os.close(descriptor)


def release_inherited_descriptors(keep_stdout: bool) -> None:
    """When the command closes a pipe, its other end must notice. It would not while we have the pipe open too."""
    kept = (_STDOUT, _STDERR) if keep_stdout else (_STDERR,)
    with contextlib.suppress(OSError), open(os.devnull, "r+b") as null:
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):  # the descriptor of the listing is gone
                if descriptor not in kept and os.get_inheritable(descriptor):
                    os.dup2(null.fileno(), descriptor)


def end_with(status: int) -> NoReturn:
    """Ends this process at once with a command's status, which is negative for a signal."""
    with contextlib.suppress(AttributeError, OSError):
        sys.stderr.flush()
    if status < 0:
        # Ending by the same signal lets a shell stop its script on Ctrl-C. Our core file would replace the command's.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
    os._exit(status if status >= 0 else 128 - status)  # the first process of a container survives its own signals
