"""The agent of one `stallwatch run`. It has a thread of its own, so the command never waits for it."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from stallwatch.settings.schema import Settings
from stallwatch.wire.endpoints import CannotListen

log = logging.getLogger(__name__)

FIRST_RANK_S = 300.0  # longer than most jobs need to start
HURRIED_S = 1.0  # how long the agent may go on after a signal, and then again how long it may take to clean up
_HURRYING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_POLL_S = 0.02


class HookSocket(socket.socket):
    """A listening socket that remembers whether any hook has connected."""

    has_accepted = False

    def accept(self) -> tuple[socket.socket, Any]:
        accepted = super().accept()
        self.has_accepted = True
        return accepted


@contextlib.contextmanager
def hook_socket() -> Iterator[HookSocket]:
    """Listens in a private folder, under the first temporary folder that works. Raises CannotListen."""
    problems = []
    folders = ("/tmp", os.environ.get("TMPDIR"), os.environ.get("XDG_RUNTIME_DIR"), "/dev/shm", "/var/tmp")
    for parent in dict.fromkeys(os.path.abspath(each) for each in folders if each):
        with contextlib.ExitStack() as stack:
            try:
                folder = tempfile.TemporaryDirectory(prefix="stallwatch-run-", dir=parent, ignore_cleanup_errors=True)
                path = os.path.join(stack.enter_context(folder), "agent.sock")
                listener = stack.enter_context(HookSocket(socket.AF_UNIX))
                listener.bind(path)
                listener.listen(1024)
            except OSError as error:
                problems.append(f"{parent}: {error.strerror or error}")
                continue
            yield listener
            return
    raise CannotListen(f"no folder takes the agent's socket ({'; '.join(problems)}). Set TMPDIR to one that does")


class AgentThread:
    """Runs an agent until the command has ended. If the agent fails, it says so, and the command goes on."""

    def __init__(self, settings: Settings, listener: HookSocket) -> None:
        self._settings, self._listener = settings, listener
        self._thread = threading.Thread(target=self._run, name="agent", daemon=True)
        self._command_ended: Future[None] = Future()
        self._task: asyncio.Task[Any] | None = None
        self._agent: Any = None

    def exit_status(self, status: int) -> int:
        """The command's own status, unless the agent has acted on its job."""
        return int(self._agent.commands.exit_status(status)) if self._agent else status

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError as error:
            self._give_up(error)

    def finish(self) -> None:
        """Waits until the last verdict is saved and announced. A signal such as SIGTERM cuts that short."""
        with contextlib.suppress(Exception):  # a failed agent has cancelled it
            self._command_ended.set_result(None)
        hurrying = [number for number in _HURRYING_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        while self._thread.is_alive() and not signal.sigtimedwait(hurrying, 0):
            self._thread.join(_POLL_S)
        hurried_at = time.monotonic()
        while self._thread.is_alive() and (waited_s := time.monotonic() - hurried_at) < 2 * HURRIED_S:
            if waited_s > HURRIED_S and self._task:
                with contextlib.suppress(RuntimeError):  # its loop has just closed
                    self._task.get_loop().call_soon_threadsafe(self._task.cancel)
            self._thread.join(HURRIED_S / 5)

    def _run(self) -> None:
        try:
            asyncio.run(self._watch())
        except asyncio.CancelledError:
            pass
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._listener.close()  # or each rank would wait for an answer as it exits
        log.error("the job goes on unwatched: %s", str(error) or type(error).__name__)

    async def _watch(self) -> None:
        self._task = asyncio.current_task()
        # The import is slow, so it is done only after the command has started.
        from stallwatch.service.agent import open_agent

        path = Path(self._listener.getsockname())
        # Several runs may share a state folder, so none of them takes over another's unfinished incidents.
        async with open_agent(
            self._settings, path, recover=False, must_listen=False, beside_job=True, listener=self._listener
        ) as agent:
            self._agent = agent
            ended = asyncio.wrap_future(self._command_ended)
            # A job that hangs never ends, so its owner is told while it runs too.
            await asyncio.wait([ended], timeout=FIRST_RANK_S)
            if not (ended.done() or self._listener.has_accepted):
                log.warning("nothing is watched yet, because no rank has connected. %s", _likely_fix())
            await ended
        if not self._listener.has_accepted:
            log.warning("nothing was watched, because no rank connected. %s", _likely_fix())


def _likely_fix() -> str:
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        return "Unset TORCH_DEVICE_BACKEND_AUTOLOAD, which keeps torch from loading the hook."
    return (
        "Ranks must use torch.distributed (torch 2.5 or newer) and inherit PYTHONPATH and STALLWATCH*. "
        "Put `stallwatch run --` directly before torchrun: inside any script, container, srun or ssh."
    )
