"""The agent's own ways into a job's log and error file. The agent may be root, and the paths come from the job."""

import asyncio
import os
import socket
import subprocess
import time

import pytest
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from stallwatch.agent.job_log.borrowed import BorrowedStderr, name_of_stderr
from stallwatch.agent.job_log.core import JobLogs
from stallwatch.agent.job_log.error_file import ErrorFile
from stallwatch.agent.ranks.table import RankTable
from stallwatch.agent.tasks import BackgroundTasks
from stallwatch.model.cluster import Notice
from stallwatch.runtime.supervisor import Supervisor

PID, UID = os.getpid(), os.getuid()


def test_torchrun_reads_our_error_file(tmp_path):
    path = tmp_path / "error.json"
    ErrorFile(PID, UID, str(path)).write('rank 1 said "no"', 1234.5)
    failure = ProcessFailure(local_rank=0, pid=PID, exitcode=-15, error_file=str(path))
    assert (failure.timestamp, failure.message["message"]) == (1234, 'rank 1 said "no"')
    assert os.listdir(tmp_path) == ["error.json"]


@pytest.mark.parametrize("is_link", [False, True])
def test_the_jobs_own_error_file_is_never_replaced(tmp_path, is_link):
    path, own = tmp_path / "error.json", tmp_path / "own"
    file = ErrorFile(PID, UID, str(path))
    own.write_text("the job's")
    path.symlink_to(own) if is_link else own.rename(path)
    with pytest.raises(FileExistsError):
        file.write("ours", 0)
    assert path.read_text() == "the job's"
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("path", "uid"),
    [("real/error.json", UID + 1), ("real/.bashrc", UID), ("link/error.json", UID), ("real/../error.json", UID)],
    ids=["another user's folder", "another name", "through a link", "upwards"],
)
def test_a_path_that_is_not_the_jobs_own_error_file_is_refused(tmp_path, path, uid):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    with pytest.raises(OSError):
        ErrorFile(PID, uid, f"{tmp_path}/{path}")


def write_through(stderr, uid=UID, name=None):
    """Writes to the log of a process that says one word before and one after."""
    command = ["sh", "-c", "printf before >&2; echo; read line; printf after >&2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr) as job:
        job.stdout.readline()
        borrowed = BorrowedStderr([job.pid], uid, name or name_of_stderr(job.pid))
        was_written = borrowed.write("verdict")
        borrowed.close()
        return was_written, job.communicate(b"\n")[1]


def test_a_borrowed_file_shares_the_jobs_position(tmp_path):
    with open(tmp_path / "log", "w") as log:
        assert write_through(log) == (True, None)
    assert (tmp_path / "log").read_text() == "before\nverdict\nafter"


@pytest.mark.parametrize(
    ("claim", "expected"),
    [
        ({}, (True, b"before\nverdict\nafter")),
        ({"uid": UID + 1}, (False, b"beforeafter")),
        ({"name": "pipe:[1]"}, (False, b"beforeafter")),
    ],
)
def test_only_the_log_of_the_jobs_own_process_is_borrowed(claim, expected):
    assert write_through(subprocess.PIPE, **claim) == expected


def test_a_socket_is_not_borrowed():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert write_through(theirs) == (False, None)


def test_a_notice_that_is_sent_again_is_printed_once():
    async def send(*keys):
        supervisor, printed = Supervisor(), []
        logs = JobLogs(RankTable(time.monotonic), BackgroundTasks(supervisor), supervisor)
        assert not await logs.write_once([], Notice((), "no rank is known yet", keys[0]))
        logs.write_own = printed.append
        for number, key in enumerate(keys):
            assert await logs.write_once([], Notice((), str(number), key))
        return printed

    assert asyncio.run(send("a", "b", "a", "", "")) == ["0", "1", "3", "4"]  # an older coordinator gives no key
