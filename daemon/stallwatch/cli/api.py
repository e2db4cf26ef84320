"""Sends a command's request to a running agent or coordinator. If nobody answers it, the command fails."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from stallwatch.cli.options import fail, settings_from

JobName = Annotated[str, typer.Argument(help="The job's name or id, as `stallwatch status` shows it.")]


@contextlib.contextmanager
def asking() -> Iterator[None]:
    """Ends the command with a message if a request in the block fails."""
    from stallwatch.service.client import Rejected, Unreachable

    try:
        yield
    except (Rejected, Unreachable) as error:
        fail(str(error), 1)


@contextlib.contextmanager
def reading_answer() -> Iterator[None]:
    """Ends the command with a message if the JSON that the block reads does not have the API's shape."""
    from stallwatch.service.client import NOT_STALLWATCH

    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        fail(NOT_STALLWATCH, 1)


def call_all(method: str, path: str, *, http: str | None, config: Path | None) -> list[Any]:
    """The decoded JSON from each process that answered. There is at least one answer."""
    from stallwatch.service.client import ask_all

    with asking():
        return ask_all(settings_from(config, http=http), method, path)


def call_job(job: str, action: str, *, http: str | None, config: Path | None) -> list[Any]:
    """The same for a POST about one live job."""
    from stallwatch.service.client import post_to_job

    with asking():
        return post_to_job(settings_from(config, http=http), job, action)


def call(method: str, path: str, *, http: str | None, config: Path | None) -> Any:
    """The first answer."""
    return call_all(method, path, http=http, config=config)[0]
