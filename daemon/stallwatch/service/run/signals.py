"""Passes signals on from `stallwatch run` to its command, so that each arrives as often as it would without us.

The command stays in our process group. So it gets a signal by itself if that was sent to the group, as the keyboard
does, or to every process, as Slurm and systemd do. A second copy would interrupt the checkpoint that the first has
begun. Only a signal that was sent to us alone must be passed on.

The kernel does not tell how a signal was addressed. Two idle child processes, the witnesses, do. One is in our process
group and one is not, and each reports the signals that it gets:

    who else got it         it was sent to      so we
    the outside witness     every process       do nothing
    the inside witness      our group           do nothing, unless the command has made a group of its own
    neither                 us alone            pass it on
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from stallwatch.service.run.command import ALL_SIGNALS, is_stopped

HOLD_S = 0.3  # how long a signal is held, for a sender that goes from process to process to reach the witnesses
_MERGE_S = 0.02  # `timeout` signals its child and then its group. A process sees two such signals as one.
_IDLE_S = 1.0
_ANSWER_S = 5.0
_STOPS = frozenset({signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})
_PING = int(signal.SIGRTMAX)  # of all pending signals, it is delivered last


class _Signal(NamedTuple):
    number: int
    sender: int  # 0 for the kernel
    at: float


class _Witness:
    """One process that runs `witness.py`."""

    def __init__(self, outside: bool, label: list[str]) -> None:
        self._seen: list[_Signal] = []
        self._unread, self._pings = b"", 0
        # Its command line does not name stallwatch, so that `pkill -f stallwatch` counts as sent to us alone.
        arguments = [os.path.realpath(sys.executable), "-I", "-S", "-", "signal-witness", str(os.getpid()), *label]
        with Path(__file__).with_name("witness.py").open("rb") as program:
            self._process = subprocess.Popen(
                arguments, stdin=program, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=outside
            )

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def also_got(self, ours: _Signal, since: float) -> bool:
        """Whether it got this signal too. Each of its signals answers for only one of ours."""
        self._catch_up()
        self._seen = [each for each in self._seen if each.at >= since]
        same = [each for each in self._seen if (each.number, each.sender) == (ours.number, ours.sender)]
        # We may have been stopped or slow, and so have got several as one. Real-time signals are never merged.
        merged = [each for each in same if each.at <= ours.at + _MERGE_S and ours.number < signal.SIGRTMIN]
        for each in merged or same[:1]:
            self._seen.remove(each)
        return bool(same)

    def _catch_up(self) -> None:
        """Reads its reports up to this moment, however busy the node is."""
        assert self._process.stdout is not None
        if self._process.poll() is not None:
            return
        self._process.send_signal(_PING)
        self._pings += 1
        reports = select.poll()
        reports.register(self._process.stdout)
        while self._pings and reports.poll(0 if is_stopped(self._process.pid) else 1000 * _ANSWER_S):
            if not (data := os.read(self._process.stdout.fileno(), 1 << 16)):
                return
            *lines, self._unread = (self._unread + data).split(b"\n")
            for number, sender, at in map(bytes.split, lines):
                if (int(number), int(sender)) == (_PING, os.getpid()):
                    self._pings -= 1
                else:
                    self._seen.append(_Signal(int(number), int(sender), float(at)))


def _open_signalfd() -> int:
    """A descriptor that is readable while a signal is pending.

    Waiting in `signal.sigtimedwait` will not do: it makes up a signal if the process is stopped for the whole timeout.
    """
    descriptor: int = ctypes.CDLL(None, use_errno=True).signalfd(-1, b"\xff" * 128, os.O_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class SignalRelay:
    """Stands in for the command until it ends. All signals must be blocked, in every thread."""

    def __init__(self, pid: int, command: list[str], stack: contextlib.ExitStack) -> None:
        self._pid = pid
        self._held: deque[tuple[_Signal, float]] = deque()  # each with the earliest time at which it can have been sent
        self._stop_asked_by = 0
        self._pending = select.poll()
        self._pending.register(descriptor := _open_signalfd())
        stack.callback(os.close, descriptor)
        self._inside = stack.enter_context(contextlib.closing(_Witness(outside=False, label=[])))
        # `pkill -f train.py` matches the command and us. With the command in its arguments, this one matches too.
        self._outside = stack.enter_context(contextlib.closing(_Witness(outside=True, label=command)))

    def run(self) -> int:
        """Returns the command's status, negative for a signal."""
        idle_at = 0.0
        while not (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
            if self._stop_asked_by and is_stopped(self._pid):
                self._stop_too()
            now = time.monotonic()
            wait_s = self._held[0][0].at + HOLD_S - now if self._held else _IDLE_S
            self._pending.poll(1000 * max(wait_s, 0))
            if received := signal.sigtimedwait(ALL_SIGNALS, 0):
                self._hold(received, idle_at)
            else:
                idle_at = now
            if self._held and self._held[0][0].at + HOLD_S <= time.monotonic():
                self._pass_on(*self._held.popleft())
        return os.waitstatus_to_exitcode(ended[1])

    def _hold(self, received: signal.struct_siginfo, idle_at: float) -> None:
        is_from_kernel = received.si_code > 0
        new = _Signal(received.si_signo, received.si_pid, time.monotonic())
        if new.sender == os.getpid() or (is_from_kernel and new.number in (signal.SIGCHLD, signal.SIGXCPU)):
            return  # it is about this process
        if new.number == signal.SIGCONT or new.number in _STOPS:
            # As in the kernel, each cancels the other kind. The witnesses may have lost that one already.
            self._stop_asked_by, cancelled = (new.number, {signal.SIGCONT}) if new.number in _STOPS else (0, _STOPS)
            self._held = deque(each for each in self._held if each[0].number not in cancelled)
        if new.sender == self._pid:
            return  # the command meant its group or its parent, and not itself
        if new.number < signal.SIGRTMIN and any(
            (old.number, old.sender) == (new.number, new.sender) and new.at - old.at < _MERGE_S for old, _ in self._held
        ):
            return
        self._held.append((new, idle_at))

    def _pass_on(self, held: _Signal, earliest: float) -> None:
        to_all, to_group = (witness.also_got(held, earliest - HOLD_S) for witness in (self._outside, self._inside))
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if not (to_all or to_group):
                os.kill(self._pid, held.number)
            elif not to_all and os.getpgrp() == os.getpid() and os.getpgid(self._pid) == self._pid:
                os.killpg(self._pid, held.number)  # without us, it would lead the group that was signalled

    def _stop_too(self) -> None:
        """A shell takes the terminal back only when its own child stops. Returns once we are continued.

        We follow only a stop that we were asked for. Whoever stops the command alone will continue only the command.
        """
        number, self._stop_asked_by = self._stop_asked_by, 0
        if signal.SIGCONT not in signal.sigpending():
            signal.raise_signal(number)  # it stays pending, and a SIGCONT from now on cancels it
            if is_stopped(self._pid):
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
                signal.pthread_sigmask(signal.SIG_BLOCK, [number])
