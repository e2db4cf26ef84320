import contextlib
import os
import select
import signal
import subprocess

import pytest

from stallwatch.agent.ranks.process import Process


def test_a_process_is_pinned_on_a_python_without_pidfd_functions(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    monkeypatch.delattr(signal, "pidfd_send_signal", raising=False)
    child = subprocess.Popen(["sleep", "600"])
    with contextlib.closing(Process(child.pid, os.getuid())) as process:
        process.send_signal(signal.SIGKILL)
        select.select([process.pidfd], [], [])
        assert process.exit().signal == signal.SIGKILL
        child.wait()
        process.send_signal(signal.SIGKILL)
    with pytest.raises(ProcessLookupError):
        Process(child.pid, os.getuid())
