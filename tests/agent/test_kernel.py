"""What the agent reads from the kernel about real processes: what each waits for, and whether data is flowing."""

import contextlib
import os
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from stallwatch.agent.kernel import sockets
from stallwatch.agent.kernel.blockers import read_waits
from stallwatch.agent.kernel.remains import MemoryEvents
from stallwatch.agent.kernel.traffic import Children, data_has_moved, take_sample
from stallwatch.model.blockers import Activity, BlockerKind
from tests.scenarios.harness import wait_until

PRELUDE = """
import fcntl, os, socket, subprocess, sys, threading, time
def connect():
    server = socket.create_server(("127.0.0.1", 0))
    return socket.create_connection(server.getsockname()), server.accept()[0]
def on_a_thread(function):
    threading.Thread(target=function, daemon=True).start()
def on_cue(function):
    '''Calls it once for each byte that the test sends, and says when it has.'''
    while os.read(0, 1):
        function()
        os.write(1, b".")
"""
HOLDER = "import fcntl, sys; f = open('cache.lock'); fcntl.flock(f, 2); print(flush=True); sys.stdin.read()"
HOLD_LOCK = f"""
f = open("cache.lock", "w")
holder = subprocess.Popen([sys.executable, "-S", "-c", {HOLDER!r}], stdin=-1, stdout=-1)
holder.stdout.readline()
"""


@contextlib.contextmanager
def running(code, folder):
    with (folder / "errors").open("w") as errors:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors, "bufsize": 0}
        process = psutil.Popen([sys.executable, "-S", "-c", PRELUDE + code], cwd=folder, **pipes)
    with process:
        try:
            try:
                os.close(os.open(f"/proc/{process.pid}/mem", os.O_RDONLY))
            except PermissionError:
                pytest.skip("may not trace a child process")
            yield process
        finally:
            for member in [*process.children(recursive=True), process]:
                member.kill()


@pytest.mark.parametrize(
    ("code", "kind", "facts"),
    [
        ("ours, theirs = connect(); ours.recv(1)", "socket", {"name": "127.0.0.1:"}),
        ("ours, theirs = connect(); ours.settimeout(600); ours.recv(1)", "socket", {"name": "127.0.0.1:"}),
        ("input()", "stdin", {}),
        ("reader, writer = os.pipe(); os.read(reader, 1)", "pipe", {"name": "pipe:"}),
        ("print('x' * 1_000_000)", "pipe", {"name": "its standard output"}),
        ("os.mkfifo('shard'); open('shard')", "file", {"name": "/shard", "mount": "/"}),
        ("subprocess.run(['sleep', '600'])", "child", {"name": "sleep (pid"}),
        ("subprocess.run(['cat'], stdout=-1)", "child", {"name": "cat (pid", "child_waits_for": "input"}),
        ("time.sleep(600)", "sleep", {}),
        (HOLD_LOCK + "fcntl.flock(f, fcntl.LOCK_EX)", "file_lock", {"name": "/cache.lock", "holder": "(pid"}),
        (HOLD_LOCK + "time.sleep(600)", "file_lock", {"name": "/cache.lock", "holder": "(pid"}),
    ],
    ids=lambda value: value[-40:] if isinstance(value, str) else "",
)
def test_the_kernel_names_what_a_thread_waits_for(tmp_path, code, kind, facts):
    def is_named():
        seen[:] = read_waits(process.pid, process.pid, None, [child.pid for child in process.children()])[:1]
        blocker = seen[0]
        return blocker and blocker.kind == kind and all(text in getattr(blocker, name) for name, text in facts.items())

    seen = []
    with running(code, tmp_path) as process:
        wait_until(is_named, lambda: f"{kind}; saw {seen}", 60)


def test_a_held_lock_is_listed_and_a_plain_file_is_not(tmp_path):
    code = "a, b = open('a', 'w'), open('b', 'w'); fcntl.flock(a, fcntl.LOCK_EX); print(flush=True); time.sleep(600)"
    with running(code, tmp_path) as process:
        process.stdout.readline()
        blocker, held = read_waits(process.pid, process.pid, None, ())
    assert held == (str(tmp_path / "a"),)
    assert blocker is None or blocker.kind is not BlockerKind.FILE_LOCK


SOCKETS = "ours, theirs = connect()\n"
IN_A_CHILD = "os.fork() and os.wait()\n"


@pytest.mark.parametrize(
    ("code", "is_flow"),
    [
        pytest.param(SOCKETS + "on_cue(lambda: (theirs.sendall(bytes(5000)), ours.recv(5000)))", True, id="a download"),
        pytest.param(
            SOCKETS + "def retry():\n"
            "    ours.send(bytes(600)), theirs.recv(600), theirs.send(b'503'), ours.recv(3)\n"
            "    ours.setsockopt(socket.SOL_TCP, socket.TCP_QUICKACK, 1)  # bytes count as sent once acknowledged\n"
            "on_cue(retry)",
            False,
            id="a retry",
        ),
        pytest.param("f = open('model.pt', 'wb', 0); on_cue(lambda: f.write(b'weights'))", True, id="a checkpoint"),
        pytest.param("on_cue(lambda: os.write(2, b'trying again'))", False, id="standard error"),
        pytest.param("f = open('run.log', 'wb', 0); on_cue(lambda: f.write(b'again'))", False, id="a log file"),
        pytest.param("f = open('notes', 'ab', 0); on_cue(lambda: f.write(b'again'))", False, id="appended lines"),
        pytest.param(
            SOCKETS + "silent, peer = connect()\n"
            "on_a_thread(lambda: on_cue(lambda: (theirs.sendall(bytes(50000)), ours.recv(50000, 256))))\n"
            "silent.recv(1)",
            False,
            id="another thread's upload, beside a silent connection",
        ),
        pytest.param(
            IN_A_CHILD + SOCKETS + "on_cue(lambda: (theirs.sendall(bytes(50000)), ours.recv(50000, 256)))",
            True,
            id="a child's upload",
        ),
    ],
)
def test_a_flow_of_data_is_told_from_logging_and_retries(tmp_path, code, is_flow):
    assert shows_a_flow(code, tmp_path) == is_flow


@pytest.mark.parametrize(
    ("reading", "is_flow"),
    [("shard.read(256)", True), ("(shard.seek(4096, 1), shard.read(256))", False), ("open('shard').read(9)", False)],
)
def test_a_worker_whose_batch_is_overdue_works_only_if_it_reads_a_file_in_order(tmp_path, reading, is_flow):
    (tmp_path / "shard").write_bytes(bytes(20_000))
    code = IN_A_CHILD + f"shard = open('shard', 'rb', 0); on_cue(lambda: {reading})"
    assert shows_a_flow(code, tmp_path, is_overdue=True) == is_flow


def shows_a_flow(code, tmp_path, is_overdue=False):
    def sample():
        process.stdin.write(b".")
        assert process.stdout.read(1) == b"."
        wait_until(lambda: all(thread_is_asleep(x.id) for x in process.threads()))
        children = Children([child.pid for child in process.children()], are_awaited=is_overdue)
        return take_sample(
            process.pid, process.pid, Activity(fetch_is_overdue=is_overdue), children, sockets.of_this_namespace
        )

    def thread_is_asleep(number):
        return psutil.Process(number).status() == psutil.STATUS_SLEEPING

    with running(code, tmp_path) as process:
        sample()
        before, now = sample(), sample()
    return data_has_moved(replace(before, at=0.0), replace(now, at=1.0))


def test_a_socket_is_read_through_a_copy_of_its_descriptor_as_through_netlink(tmp_path):
    with running(SOCKETS + "ours.send(bytes(7)); print(flush=True); time.sleep(600)", tmp_path) as process:
        process.stdout.readline()
        inodes = {os.stat(f"/proc/{process.pid}/fd/{x.fd}").st_ino: x.fd for x in process.net_connections()}
        borrowed, listed = sockets.borrowed(process.pid, inodes), sockets.of_this_namespace()
    if not borrowed:
        pytest.skip("this kernel or sandbox does not lend descriptors")
    assert {inode: (x.peer, x.received) for inode, x in borrowed.items()} == {
        inode: (listed[inode].peer, listed[inode].received) for inode in inodes
    }
    assert sorted(each.received for each in borrowed.values()) == [0, 7]


@pytest.mark.parametrize(
    ("cgroups", "file"),
    [("0::/job\n", "job/memory.events"), ("4:memory:/job\n0::/\n", "memory/job/memory.oom_control")],
)
def test_only_kills_since_the_rank_started_are_counted_and_they_outlive_the_cgroup(tmp_path, cgroups, file):
    (path := tmp_path / file).parent.mkdir(parents=True)
    path.write_text("oom_kill_disable 0\noom_kill 2\n")
    events = MemoryEvents(cgroups, str(tmp_path))
    assert events.kills() == 0
    path.write_text("oom_kill_disable 0\noom_kill 3\n")
    assert events.kills() == 1
    path.unlink()
    assert (events.kills(), MemoryEvents(cgroups, str(tmp_path)).kills()) == (1, None)
