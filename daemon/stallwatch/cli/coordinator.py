"""`stallwatch coordinator` runs the daemon that diagnoses the jobs of a whole cluster."""

from typing import TYPE_CHECKING, Annotated

import typer

from stallwatch.cli.options import Insecure, watches_jobs
from stallwatch.cli.serving import serve

if TYPE_CHECKING:
    from stallwatch.settings.schema import Settings

Listen = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The address that agents connect to (default: 127.0.0.1:9474).")
]


@watches_jobs(listen=Listen, insecure=Insecure)
def coordinator(settings: "Settings") -> None:
    """Diagnose jobs that run on several nodes, from what each node's agent reports.

    It also saves the cluster's incidents and serves its web pages. One coordinator is enough for a cluster.
    """
    from stallwatch.service.coordinator import serve_coordinator

    serve(serve_coordinator(settings), settings.log_level)
