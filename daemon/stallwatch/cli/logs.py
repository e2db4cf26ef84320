"""Sets up logging from the `log_level` setting. Other libraries log only their warnings and errors, at any level."""

import logging

from stallwatch.runtime.job_log import write_message

_TIMED = "%(asctime)s %(levelname)s %(message)s"


class _JobLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        write_message(2, self.format(record))


def log_as_daemon(level: str | None) -> None:
    """For an agent or a coordinator, which has a log of its own."""
    _configure(level or "info", _TIMED, logging.StreamHandler())


def log_beside_job(level: str | None) -> None:
    """For a command that shares standard error with a job. Each message starts a fresh line with `stallwatch:`."""
    _configure(level or "warning", "stallwatch: " + (_TIMED if level == "debug" else "%(message)s"), _JobLogHandler())


def _configure(level: str, line_format: str, handler: logging.Handler) -> None:
    own = logging.getLogger("stallwatch")
    own.setLevel(level.upper())
    logging.basicConfig(level=max(own.level, logging.WARNING), format=line_format, handlers=[handler])
