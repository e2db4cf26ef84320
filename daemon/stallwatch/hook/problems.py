"""Failures inside the hook. They never reach the job's code, so they are kept here for the log and the agent."""

import contextlib
from collections.abc import Iterator

from stallwatch.hook import stderr
from stallwatch.model.heartbeat import MAX_PROBLEMS
from stallwatch.model.text import printable

_problems: dict[str, str] = {}


def report(message: str, subject: str = "") -> None:
    """Only the first problem of each subject is kept, and written to standard error."""
    subject = subject or message
    if subject not in _problems and len(_problems) < MAX_PROBLEMS:
        _problems[subject] = message = printable(message, 400)
        stderr.say(f"stallwatch: {message}")


def report_failure(doing: str, error: BaseException) -> None:
    report(f"the hook failed while {doing}: {error!r}", doing)


@contextlib.contextmanager
def reported(doing: str) -> Iterator[None]:
    """Turns an exception into a problem. `doing` completes 'the hook failed while ...'."""
    try:
        yield
    except Exception as error:
        report_failure(doing, error)


def current() -> tuple[str, ...]:
    return tuple(_problems.values())
