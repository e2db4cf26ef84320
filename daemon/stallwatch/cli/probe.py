"""`stallwatch probe` asks a running job to run one of its probes now."""

from typing import Annotated
from urllib.parse import quote, urlencode

import typer

from stallwatch.cli.options import Config, Http, duration_option


def probe(
    name: Annotated[str, typer.Argument(help="The name that the training code gave the probe.")],
    job: Annotated[
        str, typer.Option(help="The job's name or id. Needed if several jobs have a probe with this name.")
    ] = "",
    wait: Annotated[
        float, duration_option("How long to wait for the ranks' next training step, up to 80s.", at_most=80)
    ] = 20,
    http: Http = None,
    config: Config = None,
) -> None:
    """Run a probe at the next training step of each rank on this node.

    A probe is a test of the model's output that the training code defines with stallwatch.Probe.

    Exit status: 0 if it passed on every rank, otherwise 1.
    """
    from stallwatch.cli.api import call_all
    from stallwatch.model.text import printable

    query = urlencode({"name": name, "job": job, "wait": wait}, quote_via=quote)
    answers = call_all("POST", f"/checks/probe?{query}", http=http, config=config)
    for answer in answers:
        typer.echo(printable(f"job {answer['job']} ({answer['job_id']})"))
        for rank in answer["ranks"]:
            typer.echo(printable(f"  rank {rank['rank']}: {rank['message']}"))
    if not all(answer["passed"] for answer in answers):
        raise typer.Exit(1)
