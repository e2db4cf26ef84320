"""Sends a command's request to a running agent or coordinator. If nobody answers it, the command fails."""

from pathlib import Path
from typing import Any

from stallwatch.cli.options import fail, settings_from


def call_all(method: str, path: str, *, http: str | None, config: Path | None) -> list[Any]:
    """The decoded JSON from each process that answered. There is at least one answer."""
    from stallwatch.service.client import Rejected, Unreachable, ask_all

    try:
        return ask_all(settings_from(config, http=http), method, path)
    except (Rejected, Unreachable) as error:
        fail(str(error), 1)


def call(method: str, path: str, *, http: str | None, config: Path | None) -> Any:
    """The first answer."""
    return call_all(method, path, http=http, config=config)[0]
