"""The Typer application with every command."""

from stallwatch.cli.commands import build_app

app = build_app()
