"""Reads files in /proc and /sys, which can vanish at any moment and can hold any bytes."""

from pathlib import Path


def read_text(path: Path | str) -> str:
    """The file's text. It is empty if the file cannot be read."""
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
