"""Reading why torch's watchdog aborted a rank."""

import os

from stallwatch.agent.ranks.error_log import ErrorLog


def line(rank, words):
    return (
        f"[rank{rank}]:[E1226 21:00:00.000000000 ProcessGroupNCCL.cpp:2000] [PG ID 0 Rank {rank}] Process group "
        f"watchdog thread terminated with exception: CUDA error: {words}\n"
    )


def test_only_this_ranks_error_since_it_started_is_read(tmp_path):
    path = tmp_path / "job.log"
    path.write_text(line(1, "of an earlier attempt"))
    log = ErrorLog(str(path))
    assert log.cuda_error(1) is None
    with path.open("a") as file:
        file.write(line(11, "unknown error") + line(1, "uncorrectable ECC error encountered\x1b[2J"))
    path.unlink()
    assert log.cuda_error(1).message == "CUDA error: uncorrectable ECC error encountered"
    assert log.cuda_error(0) is None


def test_a_pipe_is_neither_read_nor_held_open():
    reader, writer = os.pipe()
    log = ErrorLog(f"/proc/self/fd/{writer}")
    os.write(writer, line(0, "unknown error").encode())
    os.close(writer)
    assert log.cuda_error(0) is None
    with open(reader) as rest:
        assert rest.read() == line(0, "unknown error")
