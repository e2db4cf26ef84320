"""Notices that a job gets over the loss of a rank by itself. Such a job is not ended by `recover`."""

import os
import sys
import threading

_IN_PROCESS_RESTART = "nvidia_resiliency_ext.inprocess"


def is_in_use() -> bool:
    if "torchft" in sys.modules or "TORCHFT_LIGHTHOUSE" in os.environ:
        return True
    # Megatron imports this package wherever it is installed, so only its monitor thread shows that it is used.
    return _IN_PROCESS_RESTART in sys.modules and any(
        type(thread).__module__.startswith(_IN_PROCESS_RESTART) for thread in threading.enumerate()
    )
