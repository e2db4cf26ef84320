"""Sets up logging from the `log_level` setting. Other libraries log only their warnings and errors, at any level."""

import logging

_TIMED = "%(asctime)s %(levelname)s %(message)s"


def log_as_daemon(level: str | None) -> None:
    """For an agent or a coordinator, which has a log of its own."""
    _configure(level or "info", _TIMED)


def log_beside_job(level: str | None) -> None:
    """For a command that shares standard error with a job. Each line starts with `stallwatch:`, to tell them apart."""
    _configure(level or "warning", "stallwatch: " + (_TIMED if level == "debug" else "%(message)s"))


def _configure(level: str, line_format: str) -> None:
    own = logging.getLogger("stallwatch")
    own.setLevel(level.upper())
    logging.basicConfig(level=max(own.level, logging.WARNING), format=line_format)
