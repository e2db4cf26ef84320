"""Writing to a log that belongs to the job."""

import contextlib
import os

import pytest

from stallwatch.runtime.job_log import write_message


@pytest.fixture
def pipe():
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as reader, open(writing, "wb", buffering=0) as writer:
        yield reader, writer


def test_a_message_starts_a_fresh_line_after_a_progress_bar(pipe):
    reader, writer = pipe
    writer.write(b"\r 40%")
    assert write_message(writer.fileno(), "stallwatch: caf\udce9")
    assert reader.read(100) == b"\r 40%\nstallwatch: caf\\udce9\n"


def test_a_pipe_without_a_reader_is_not_written_to(pipe, monkeypatch):
    reader, writer = pipe
    reader.close()
    monkeypatch.setattr(os, "write", lambda *_: pytest.fail("this would raise SIGPIPE"))
    assert not write_message(writer.fileno(), "text")


def test_a_full_pipe_does_not_block(pipe):
    descriptor = pipe[1].fileno()
    os.set_blocking(descriptor, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(descriptor, bytes(4096))
    os.set_blocking(descriptor, True)
    assert not write_message(descriptor, "text")
