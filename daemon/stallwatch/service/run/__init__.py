"""The processes behind `stallwatch run`: the user's command, and an agent beside it.

command.py   starts the command as if we were not there
signals.py   passes signals on to it
agent.py     runs the agent
"""

import contextlib
from typing import IO

from stallwatch import bundle
from stallwatch.runtime.headroom import Need
from stallwatch.service.run import command as process
from stallwatch.service.run.agent import AgentThread, hook_socket
from stallwatch.service.run.signals import SignalRelay
from stallwatch.settings.schema import Settings
from stallwatch.wire.endpoints import ENABLE_VARIABLE, SOCKET_VARIABLE, CannotListen

# Threads and memory come out of the job's own limits. Address space does not, so this asks only for enough to survive.
_NEED = Need(threads=10, address_space=30_000_000, memory=70_000_000)


class CannotWatch(Exception):
    """Watching is impossible here, or could harm the job. The command has not been started."""


def run_command(settings: Settings, command: list[str], output: IO[bytes] | None = None) -> int:
    """Runs and watches the command, and returns its status, negative for a signal. If the agent fails, it runs on.

    Raises CannotStart or CannotWatch.
    """
    process.fill_standard_descriptors()
    if shortage := _NEED.shortage():
        raise CannotWatch(shortage)
    with contextlib.ExitStack() as stack:
        try:
            listener = stack.enter_context(hook_socket())
            with process.starting(command, _job_environment(listener.getsockname()), output) as pid:
                relay = SignalRelay(pid, command, stack)
        except (CannotListen, OSError) as error:
            raise CannotWatch(str(error)) from None
        process.release_inherited_descriptors(keep_stdout=output is not None)
        agent = AgentThread(settings, listener)
        agent.start()
        status = relay.run()
        agent.finish()
    return agent.exit_status(status)


def _job_environment(socket_path: str) -> dict[str, str]:
    environment = process.inherited_environment()
    # The agent has read these and applies them to the job. In the job's environment they would override a flag.
    for name in ("STALLWATCH_STALL_AFTER", "STALLWATCH_HARD_LIMIT", "STALLWATCH_ON_INCIDENT"):
        environment.pop(name, None)
    return {**environment, **bundle.variables(environment), ENABLE_VARIABLE: "1", SOCKET_VARIABLE: socket_path}
