"""The error lines (Xids) that the NVIDIA driver writes to the kernel log."""

import re
from typing import NamedTuple

from stallwatch.model.vocabulary import Word
from stallwatch.model.xids import FELL_OFF_THE_BUS

MAX_LINE_BYTES = 8192  # also the largest record of /dev/kmsg

Address = tuple[int, int, int]  # PCI domain, bus and device

_ADDRESS = r"(?:PCI:)?([0-9a-fA-F]{4,8}):([0-9a-fA-F]{2}):([0-9a-fA-F]{2})(?:\.[0-7])?"
# The driver's text must come at the start of the message. Later in a line, it could be part of a process name or a file
# name that a user chose.
_PREFIX = re.compile(r"(?:[0-9]+,[0-9]+,[0-9]+,[^;]*;|[^\[\]]{0,100}? kernel: )?(?:\[[^\]]{1,40}\] )?")
_XID = re.compile(rf"NVRM: Xid \({_ADDRESS}(?: GPU-I:[0-9]+)?(?: GPU-CI:[0-9]+)?\): ([0-9]{{1,4}})\b")
_SXID = re.compile(rf"nvidia-nvswitch[0-9]+: SXid \({_ADDRESS}\): ([0-9]{{1,6}})\b")
_OFF_THE_BUS = re.compile(rf"NVRM: GPU (?:at )?{_ADDRESS}:? (?:GPU )?has fallen off the bus")
_IDENTITY = re.compile(rf"NVRM: GPU at {_ADDRESS}: (GPU-[0-9a-fA-F-]{{36}})")
_FATAL = re.compile(r" Fatal(?:,| XC)")


class LineKind(Word):
    """What a line of the NVIDIA driver reports."""

    XID = "xid"  # an error of a GPU
    SWITCH_XID = "sxid"  # an error of an NVSwitch
    OFF_THE_BUS = "off_the_bus"  # printed beside Xid 79, or instead of it
    IDENTITY = "identity"  # gives the UUID of the GPU at a PCI address


class DriverLine(NamedTuple):
    """A parsed line of the NVIDIA driver."""

    kind: LineKind
    address: Address
    code: int = 0
    fatal: bool = False
    uuid: str = ""


def parse(line: str) -> DriverLine | None:
    """Parses a line of /dev/kmsg, dmesg or syslog. Returns None unless it is one of the driver's lines that we use."""
    line = line[:MAX_LINE_BYTES].lstrip("\ufeff")
    prefix = _PREFIX.match(line)
    message = line[prefix.end() if prefix else 0 :]
    for kind, pattern in ((LineKind.XID, _XID), (LineKind.SWITCH_XID, _SXID)):
        if match := pattern.match(message):
            return DriverLine(kind, _address(match), int(match[4]), bool(_FATAL.search(message)))
    if match := _OFF_THE_BUS.match(message):
        return DriverLine(LineKind.OFF_THE_BUS, _address(match), FELL_OFF_THE_BUS)
    if match := _IDENTITY.match(message):
        return DriverLine(LineKind.IDENTITY, _address(match), uuid=match[4])
    return None


def _address(match: re.Match[str]) -> Address:
    return int(match[1], 16), int(match[2], 16), int(match[3], 16)
