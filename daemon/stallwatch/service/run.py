"""The processes behind `stallwatch run`: the user's command, and an agent beside it."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import IO

from stallwatch.model.vocabulary import ENDING_SIGNALS
from stallwatch.settings.schema import Settings
from stallwatch.wire.endpoints import ENABLE_VARIABLE, SOCKET_VARIABLE

log = logging.getLogger(__name__)

ABORTED_STATUS = 86
_SI_KERNEL = 0x80  # the si_code of a signal that the kernel sent, as it does for a terminal


class CannotStart(Exception):
    """The user's command could not be started. `status` is the exit status that a shell would give."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def run_command(settings: Settings, command: list[str], output: IO[bytes] | None = None) -> int:
    """Runs and watches the command, and returns its status, negative for a signal. If the agent fails, it runs on."""
    with tempfile.TemporaryDirectory(
        prefix="stallwatch-run-", dir="/tmp" if os.access("/tmp", os.W_OK) else None
    ) as folder:
        path = Path(folder, "agent.sock")
        environment = {**os.environ, ENABLE_VARIABLE: "1", SOCKET_VARIABLE: str(path)}
        # The agent has read these and applies them to the job. In the job's environment they would override a flag.
        for name in ("STALLWATCH_STALL_AFTER", "STALLWATCH_ON_INCIDENT"):
            environment.pop(name, None)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
        try:
            child = subprocess.Popen(
                command,
                env=environment,
                stdout=output,
                stderr=output,
                close_fds=False,
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
            )
        except OSError as error:
            raise CannotStart(
                f"cannot run {command[0]}: {error.strerror}", 127 if isinstance(error, FileNotFoundError) else 126
            ) from None
        threading.Thread(target=_forward_signals, args=(child,), daemon=True).start()
        has_aborted = False
        try:
            has_aborted = asyncio.run(_watch(settings, path, child))
        except Exception as error:
            log.error("the job goes on unwatched: %s", error)
        status = child.wait()
    return ABORTED_STATUS if has_aborted and status else status


def _forward_signals(child: subprocess.Popen[bytes]) -> None:
    while True:
        received = signal.sigwaitinfo(ENDING_SIGNALS)
        # The terminal sends Ctrl-C to the whole foreground group, and a second one would interrupt the clean-up.
        from_keyboard = received.si_code == _SI_KERNEL and received.si_signo in (signal.SIGINT, signal.SIGQUIT)
        with contextlib.suppress(ProcessLookupError):
            if not (from_keyboard and os.getpgid(child.pid) == os.getpgrp()):
                child.send_signal(received.si_signo)


async def _watch(settings: Settings, path: Path, child: subprocess.Popen[bytes]) -> bool:
    """Runs an agent until the command ends. Returns whether the agent aborted the job."""
    # The import is slow, so it is done only after the command has started.
    from stallwatch.service.agent import open_agent

    loop = asyncio.get_running_loop()
    ended = asyncio.Event()

    def wait() -> None:
        child.wait()
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(ended.set)

    threading.Thread(target=wait, daemon=True).start()
    # Several runs may share a state folder, so none of them takes over another's unfinished incidents.
    async with open_agent(settings, path, recover=False, must_listen=False, beside_job=True) as agent:
        await ended.wait()
    return agent.commands.has_aborted
