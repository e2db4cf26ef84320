import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallwatch.agent.gpu import kernel_log
from stallwatch.agent.gpu.kernel_log import KernelLog
from stallwatch.model.driver_lines import DriverLine, LineKind, parse
from tests.support.shared import real_dumps

ADDRESS = (0, 0x3B, 0)
PREFIXES = ["", "4,912,5140900,-;", "[ 5140.900000] ", "Dec 25 05:12:32 node-b kernel: [Fri Dec 25 05:12:32 2026] "]
seeded = settings(derandomize=True, deadline=None, database=None)


def xid_line(code):
    return f"NVRM: Xid (PCI:0000:3b:00): {code}, pid=1, name=python\n"


@pytest.mark.real_dumps
def test_every_published_format_is_understood():
    for line in (real_dumps("xid_formats") / "lines.txt").read_text().splitlines():
        code = re.search(r"\): (\d+)", line)
        assert parse(line).code == (int(code[1]) if code else 79 if "fallen" in line else 0), line
        assert (parse(line).kind is LineKind.SWITCH_XID) == ("SXid" in line)
        assert parse(line).fatal == (" Fatal" in line)


@pytest.mark.parametrize("prefix", [*PREFIXES, "\ufeff"])
@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("NVRM: Xid (0000:3B:00): 31, Ch 1\r", DriverLine(LineKind.XID, ADDRESS, 31)),
        ("NVRM: Xid (PCI:0000:3b:00 GPU-I:01 GPU-CI:00): 94, Contained", DriverLine(LineKind.XID, ADDRESS, 94)),
        ("NVRM: Xid (PCI:0000:3b:00): 149, NETIR Fatal XC0 i0", DriverLine(LineKind.XID, ADDRESS, 149, fatal=True)),
        ("NVRM: Xid (PCI:0000:3b:00): 145, RLW Nonfatal XC0 i0", DriverLine(LineKind.XID, ADDRESS, 145)),
        ("NVRM: GPU at 0000:3b:00.0 has fallen off the bus.", DriverLine(LineKind.OFF_THE_BUS, ADDRESS, 79)),
        ("NVRM: loading NVIDIA UNIX x86_64 Kernel Module", None),
        ('audit: name="NVRM: Xid (PCI:0000:3b:00): 79, "', None),
    ],
)
def test_lines(prefix, message, expected):
    assert parse(prefix + message) == expected


@seeded
@given(st.sampled_from(PREFIXES), st.integers(0, 0xFFFF), st.integers(0, 255), st.integers(0, 9999), st.text())
def test_any_xid_line_gives_back_its_address_and_code(prefix, domain, bus, code, rest):
    line = parse(f"{prefix}NVRM: Xid (PCI:{domain:04x}:{bus:02x}:00): {code}, {rest}")
    assert (line.address, line.code) == ((domain, bus, 0), code)


@seeded
@given(st.integers(0, 60), st.text())
def test_a_damaged_line_is_an_xid_or_nothing(cut, rest):
    line = parse(xid_line(79)[:cut] + rest)
    assert line is None or 0 <= line.code <= 9999


@pytest.fixture
def followed(tmp_path):
    path = tmp_path / "kern.log"
    path.write_text(xid_line(48))
    log = KernelLog(str(path))

    def codes_after(data=b""):
        with path.open("ab") as file:
            file.write(data)
        return [line.code for line in log.poll()]

    yield path, codes_after
    log.close()


def test_old_lines_are_skipped_and_half_written_ones_awaited(followed):
    _, codes_after = followed
    line = xid_line(119).encode()
    assert codes_after(line[:30]) == []
    assert codes_after(line[30:] + b"\xff\xfe NVRM: \n") == [119]


@pytest.mark.parametrize("rotate", [Path.unlink, lambda path: path.write_text("")])
def test_a_rotated_log_is_followed(followed, rotate):
    path, codes_after = followed
    rotate(path)
    assert codes_after() + codes_after(xid_line(95).encode()) == [95]


def test_a_flood_is_read_a_bounded_part_at_a_time(followed):
    _, codes_after = followed
    endless_line = b"x" * (kernel_log.MAX_READS * kernel_log.MAX_LINE_BYTES)
    assert codes_after(endless_line + b"\n" + xid_line(95).encode()) == []
    assert codes_after() == [95]
