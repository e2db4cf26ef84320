"""The hook's way to the job's log: the standard error of its own process."""

import os
import sys

from stallwatch.runtime.job_log import write_message

_STDERR = 2


def say(text: str) -> bool:
    """Returns whether the text was written."""
    try:
        # If standard error was closed, its number may now be one of the job's files. Those are not inheritable.
        return sys.__stderr__ is not None and os.get_inheritable(_STDERR) and write_message(_STDERR, text)
    except OSError:
        return False
