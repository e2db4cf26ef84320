"""Writes a message into a job's log, which belongs to the job and may be in any state."""

import os
import select

WAIT_MS = 200  # for a full pipe to drain


def write_message(descriptor: int, text: str) -> bool:
    """Writes the text on a fresh line, as a progress bar may hold the current one. Returns whether it was written.

    It never waits long for a full pipe, and does not write to one that has no reader, which would raise SIGPIPE.
    """
    data = f"\n{text}\n".encode(errors="backslashreplace")
    writable = select.poll()
    writable.register(descriptor, select.POLLOUT)
    try:
        while data:
            if writable.poll(WAIT_MS) != [(descriptor, select.POLLOUT)]:
                return False
            data = data[os.write(descriptor, data[: select.PIPE_BUF]) :]
    except OSError:
        return False
    return True
