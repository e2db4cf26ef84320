import io
import os
import struct
import tracemalloc

import numpy
import pytest
import typer
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from stallwatch.checks import index
from stallwatch.checks.index import UnreadableIndex, scan_index
from stallwatch.cli.check_index import check_index

OFFSETS = numpy.arange(1000, dtype=numpy.int64) * 5_000_000  # past 2**31 at 430, and past 2**32 at 859
PAIRS = numpy.stack([numpy.arange(1000), OFFSETS], axis=1)
RANDOM = numpy.random.default_rng(0)


@pytest.fixture
def scan(tmp_path):
    def scan(content):
        path = tmp_path / "index.npy"
        path.write_bytes(content if isinstance(content, bytes) else saved(content))
        return scan_index(path, min_headroom=0.25)

    return scan


def saved(array):
    file = io.BytesIO()
    numpy.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize("chunk_bytes", [4, 1000, 1 << 20])
@pytest.mark.parametrize(
    ("array", "found"),
    [
        (OFFSETS.astype("int32"), "429 of 1,000 values are negative; the first is -2,144,967,296 at position 430"),
        (OFFSETS.astype(">i4"), "at position 430"),
        (OFFSETS.astype("int32").astype("int64"), "at position 430"),
        (OFFSETS.astype("uint32"), "start again from 32,704 at position 859"),
        (PAIRS.astype("uint32"), "row 859 of column 1"),
        (numpy.asfortranarray(PAIRS.astype("int32")), "row 430 of column 1"),
        (OFFSETS[:400].astype("int32"), "Too little headroom: the largest value, 1,995,000,000, leaves 7.1% of int32"),
    ],
)
def test_faults_are_found_whatever_the_chunks(scan, monkeypatch, chunk_bytes, array, found):
    monkeypatch.setattr(index, "CHUNK_BYTES", chunk_bytes)
    (problem,) = scan(array).problems
    assert found in problem


@pytest.mark.parametrize(
    "array",
    [
        OFFSETS,
        PAIRS,
        OFFSETS[:100].astype("int32"),
        numpy.tile(OFFSETS[:600], 3).astype("uint32"),  # starts again for each epoch
        RANDOM.permutation(OFFSETS[:600]).astype("uint32"),
        RANDOM.integers(0, 32_000, (50, 64), dtype="uint16"),
        numpy.zeros((0, 2), "int32"),
        numpy.array(7),
    ],
)
def test_healthy_arrays(scan, array):
    assert scan(array).problems == ()


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"", "not a .npy file"),
        (b"0,1,2\n" * 9, "not a .npy file"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "header is longer"),
        (saved(OFFSETS)[:-1], "it is truncated"),
        (saved(numpy.ones(3)), "float64, not integers"),
        (saved(numpy.array([{}])), "object, not integers"),
    ],
    ids=range(6),
)
def test_bad_files_are_refused_with_the_cause(scan, content, why):
    with pytest.raises(UnreadableIndex, match=why):
        scan(content)


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, why in (("pipe", "not a regular file"), (".", "not a regular file"), ("absent", "No such file")):
        with pytest.raises(UnreadableIndex, match=why):
            scan_index(tmp_path / name, 0.25)


def test_memory_does_not_grow_with_the_file(tmp_path):
    path = tmp_path / "large.npy"
    array = numpy.lib.format.open_memmap(path, "w+", "int32", (64 << 20,))  # 256 MiB, sparse on disk
    array[-1] = -5
    array.flush()
    tracemalloc.start()
    try:
        (problem,) = scan_index(path, 0.25).problems
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert "-5 at position 67,108,863" in problem


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 127), st.binary(min_size=1, max_size=3))
def test_a_damaged_header_gives_a_report_or_a_refusal(scan, position, damage):
    content = saved(PAIRS[:20])
    try:
        said = scan(content[:position] + damage + content[position + len(damage) :]).summary
    except UnreadableIndex as error:
        said = str(error)
    assert said


@pytest.mark.parametrize(
    ("content", "options", "code", "said"),
    [
        (saved(OFFSETS), [], 0, "int64[1000], values from 0 to 4,995,000,000"),
        (saved(OFFSETS.astype("int32")), [], 1, "wrap-around"),
        (saved(OFFSETS[:300].astype("int32")), ["--min-headroom", "0.5"], 1, "headroom"),
        (b"text", [], 2, "not a .npy file"),
    ],
    ids=range(4),
)
def test_the_commands_exit_code(tmp_path, content, options, code, said):
    app = typer.Typer()
    app.command()(check_index)
    (tmp_path / "index.npy").write_bytes(content)
    result = CliRunner().invoke(app, [str(tmp_path / "index.npy"), *options])
    assert result.exit_code == code
    assert said in result.output


def megatron(offsets):
    lengths, starts = numpy.full(len(offsets), 2_500_000, "<i4"), numpy.arange(len(offsets) + 1, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(starts))
    return header + lengths.tobytes() + offsets.astype("<i8").tobytes() + starts.tobytes()


def test_a_megatron_index_is_read(scan):
    assert scan(megatron(OFFSETS)).problems == ()
    for dtype, words in ((numpy.int32, "negative"), (numpy.uint32, "at position 859")):
        (problem,) = scan(megatron(OFFSETS.astype(dtype))).problems
        assert (problem.startswith("In the byte offsets"), words in problem) == (True, True)
    for size in (12, 5000):
        with pytest.raises(UnreadableIndex, match="truncated"):
            scan(megatron(OFFSETS)[:size])


def test_an_int64_array_is_not_told_to_become_one(scan):
    (problem,) = scan(OFFSETS.astype(numpy.int32).astype(numpy.int64)).problems
    assert ("before they were stored" in problem, "in int64" in problem) == (True, False)
