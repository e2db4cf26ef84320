"""`stallwatch mcp` lets a coding agent read incidents, through the Model Context Protocol (MCP)."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from stallwatch.cli.options import Config, Http, StateDir, fail, settings_from


def mcp(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FOLDER",
            help="Folders of source code or dumps that the tools may read, besides the state folder.",
        ),
    ] = None,
    state_dir: StateDir = None,
    http: Http = None,
    config: Config = None,
) -> None:
    """Let a coding agent read incidents and your source code, but change nothing.

    This is a Model Context Protocol (MCP) server on standard input and output. Your coding agent starts it.
    """
    from stallwatch.mcp.folders import Folders, Refused

    settings = settings_from(config, state_dir=state_dir, http=http)
    try:
        allowed = Folders(folders or [], settings)
    except Refused as error:
        fail(str(error))
    try:
        from stallwatch.mcp.server import build_server
    except ImportError as error:
        fail(
            f"this command needs version 2 of the MCP SDK ({error})\n"
            "To install it, go to stallwatch's source folder and run: pip install '.[mcp]'\n"
            "With pipx or uv, use `pipx install --force` or `uv tool install` instead of `pip install`."
        )
    with contextlib.suppress(KeyboardInterrupt):
        build_server(allowed, settings).run("stdio")
