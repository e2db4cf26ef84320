"""`stallwatch agent` runs the daemon that watches the ranks of one node."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stallwatch.cli.options import Insecure, watches_jobs
from stallwatch.cli.serving import serve

if TYPE_CHECKING:
    from stallwatch.settings.schema import Settings

Socket = Annotated[
    Path | None,
    typer.Option(
        metavar="PATH",
        help="The unix socket that ranks connect to. If you change it, give jobs the same path in STALLWATCH_SOCKET.",
    ),
]
Node = Annotated[str | None, typer.Option(metavar="NAME", help="This node's name (default: its host name).")]
Coordinator = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="The coordinator to report to, for jobs on several nodes (default: none; the agent diagnoses by itself).",
    ),
]


@watches_jobs(socket=Socket, node=Node, coordinator=Coordinator, insecure=Insecure)
def agent(settings: "Settings") -> None:
    """Watch every job on this node that runs with STALLWATCH=1."""
    from stallwatch.service.agent import serve_agent

    serve(serve_agent(settings), settings.log_level)
