"""`stallwatch run` starts a job on this node and watches it. It needs no agent to be running."""

import logging
from typing import TYPE_CHECKING, Annotated

import typer

from stallwatch.cli.logs import log_beside_job
from stallwatch.cli.options import fail, watches_jobs

if TYPE_CHECKING:
    from stallwatch.settings.schema import Settings

log = logging.getLogger(__name__)


@watches_jobs()
def run(
    settings: "Settings",
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="The command that starts your job.")],
) -> None:
    """Run a job on this node, and report the cause if it hangs.

    Example: stallwatch run -- torchrun --nproc-per-node 8 train.py

    The job's output, signals and exit status pass through unchanged. The status is 86 if stallwatch aborted the job.
    Under recover it is 86 (try again), 87 (do not) or 88 (try again without a node).
    """
    from stallwatch.service.run import CannotWatch, run_command
    from stallwatch.service.run.command import CannotStart, become, end_with, inherited_environment

    log_beside_job(settings.log_level)
    try:
        try:
            end_with(run_command(settings, command))
        except CannotWatch as why:
            log.error("the job is not watched: %s", why)
            become(command, inherited_environment())
    except CannotStart as error:
        fail(str(error), error.status)
