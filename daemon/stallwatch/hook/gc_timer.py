"""Adds up the time that Python spends in garbage collection.

The callback must run no Python code. A signal that arrives during a collection is handled at the next bytecode, and
Python drops whatever a gc callback raises: the job would lose its Ctrl-C, or the `sys.exit` of its SIGTERM handler.
So the callback is put together from built-in functions alone.
"""

import gc
import operator
import time
from collections import deque
from functools import partial
from itertools import accumulate


class GcTimer:
    """The seconds in collections on any thread, all of which stop the training thread."""

    def __init__(self) -> None:
        self.total = deque([0.0], maxlen=1)  # holds `seconds`

    @property
    def seconds(self) -> float:
        return self.total[0]

    def start(self) -> None:
        began_at = deque([time.monotonic()], maxlen=1)
        now = iter(time.monotonic, None)
        lengths = map(operator.sub, now, iter(partial(operator.getitem, began_at, 0), None))
        # Each of these does its work when it is asked for its next item.
        phases = {"start": map(began_at.append, now), "stop": map(self.total.append, accumulate(lengths))}
        on_phase = type("OnPhase", (), {name: property(partial(next, work)) for name, work in phases.items()})()
        gc.callbacks.append(partial(getattr, on_phase))  # it is called with the phase's name
