"""`stallwatch run` starts a job on this node and watches it. It needs no agent to be running."""

import signal
from typing import TYPE_CHECKING, Annotated

import typer

from stallwatch.cli.logs import log_beside_job
from stallwatch.cli.options import fail, watches_jobs

if TYPE_CHECKING:
    from stallwatch.settings.schema import Settings


@watches_jobs()
def run(
    settings: "Settings",
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="The command that starts your job.")],
) -> None:
    """Run a job on this node, and report the cause if it hangs.

    Example: stallwatch run -- torchrun --nproc-per-node 8 train.py

    The job's output, signals and exit status pass through unchanged. The status is 86 if stallwatch aborted the job.
    """
    from stallwatch.service.run import CannotStart, run_command

    log_beside_job(settings.log_level)
    try:
        status = run_command(settings, command)
    except CannotStart as error:
        fail(str(error), error.status)
    if status < 0:
        # The command was ended by a signal. Ending by the same signal lets a shell stop its script on Ctrl-C.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    raise typer.Exit(status)
