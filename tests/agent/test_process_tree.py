import os
import subprocess
import sys

from stallwatch.agent.ranks import process_tree
from stallwatch.agent.ranks.process_tree import LOADER_WORKER_NAME, ProcessTree

RENAMES = f"input(); open('/proc/self/comm', 'w').write({LOADER_WORKER_NAME!r}); print(flush=True); input()"


def test_later_scans_see_changes_without_reading_every_process(monkeypatch):
    tree, read, original = ProcessTree(), [], process_tree.name_and_parent
    tree.scan()
    monkeypatch.setattr(process_tree, "name_and_parent", lambda pid: read.append(pid) or original(pid))
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other,
        subprocess.Popen([sys.executable, "-c", RENAMES], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker,
    ):
        tree.scan()
        assert other.pid in read and os.getpid() not in read
        assert {other.pid, worker.pid} <= set(tree.descendants(os.getpid(), prefer_loaders=True))
        os.write(worker.stdin.fileno(), b"\n")
        worker.stdout.readline()
        assert tree.descendants(os.getpid(), prefer_loaders=True) == [worker.pid]
        worker.communicate(b"\n")
    tree.scan()
    assert {other.pid, worker.pid}.isdisjoint(tree.descendants(os.getpid(), prefer_loaders=False))
