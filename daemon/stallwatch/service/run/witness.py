"""A tiny program that reports each signal it gets, as a line: the signal, the sender's pid and the time.

`signals.py` explains why. It starts this file with every signal blocked, and without the rest of the package.
"""

import os
import signal
import sys
import time


def main(parent: int) -> None:
    signal.setitimer(signal.ITIMER_REAL, 1, 1)  # to notice that the parent is gone
    while os.getppid() == parent:
        received = signal.sigwaitinfo(signal.valid_signals())
        if received.si_signo != signal.SIGALRM or received.si_code <= 0:  # a code above 0 is the kernel's
            os.write(1, f"{received.si_signo} {received.si_pid} {time.monotonic()}\n".encode())


if __name__ == "__main__":
    main(int(sys.argv[2]))
