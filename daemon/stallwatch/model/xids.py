"""What each Xid means and what to do about it.

An Xid is an error code of the NVIDIA driver. The actions follow NVIDIA's Xid catalogue. The origin of each code, and
whether it stops a job, are our interpretation of that catalogue.
"""

from typing import NamedTuple

from stallwatch.model.fitness import Service
from stallwatch.model.vocabulary import Word

FELL_OFF_THE_BUS = 79

RESTART = "restart the job"
RESET = "drain the node and reset the GPU"
REBOOT = "reboot the node"
REPLACE = "drain the node, reset the GPU and contact its vendor"
CHECK_LINKS = "drain the node, reset the GPU and check its NVLinks"
WATCH = "no action is needed unless it repeats"
DEBUG = "restart the job, and debug its kernels if it repeats"


class Origin(Word):
    """What usually causes an Xid."""

    APPLICATION = "application"
    HARDWARE = "hardware"
    UNKNOWN = "unknown"


class Xid(NamedTuple):
    """The meaning of one Xid code."""

    origin: Origin
    what: str  # completes 'the GPU ...'
    action: str
    stops_work: bool = False
    is_nvlink: bool = False  # see Symptom
    service: Service | None = None


def _application(what: str, action: str = DEBUG) -> Xid:
    return Xid(Origin.APPLICATION, what, action)


def _fatal(what: str, action: str = RESET, service: Service | None = Service.RESET) -> Xid:
    return Xid(Origin.HARDWARE, what, action, stops_work=True, service=service)


def _fatal_nvlink(what: str) -> Xid:
    return Xid(Origin.HARDWARE, what, CHECK_LINKS, stops_work=True, is_nvlink=True, service=Service.RESET)


def _degraded(what: str, action: str = WATCH, service: Service | None = None) -> Xid:
    return Xid(Origin.HARDWARE, what, action, service=service)


_NVLINK_5 = range(144, 151)  # only the kernel's line says whether one is fatal

XIDS = {
    8: _application("stopped processing a kernel"),
    13: _application("raised an exception in a kernel"),
    31: _application("had a page fault"),
    32: _application("was given a corrupt command stream"),
    43: _application("stopped a faulting process", "no action is needed"),
    45: _application(
        "cleaned up after an earlier error or a killed process", "act on the earlier Xid, if there is one"
    ),
    46: _fatal("stopped processing"),
    48: _fatal("had a double-bit memory error"),
    54: _fatal("has no auxiliary power", "drain the node and check the GPU's power cables", Service.REPAIR),
    62: _fatal("halted its microcontroller"),
    63: _degraded("marked a memory row for remapping", "reset the GPU when it is next idle"),
    64: _fatal("failed to remap a memory row", REPLACE, Service.REPAIR),
    68: _application("had a video decoder error"),
    69: _application("had a graphics class error"),
    74: _fatal_nvlink("had an NVLink error"),
    FELL_OFF_THE_BUS: _fatal("fell off the bus", REBOOT, Service.REBOOT),
    92: _degraded("has a high rate of single-bit memory errors"),
    94: _fatal("had a contained memory error", RESTART, service=None),
    95: _fatal("had an uncontained memory error"),
    109: _fatal("timed out in a context switch"),
    110: _fatal("had a security fault"),
    119: _fatal("got no answer from its GSP firmware"),
    120: _fatal("had a GSP firmware error"),
    136: _fatal("failed to train a link"),
    140: _fatal("had an unrecovered memory error"),
    143: _fatal("failed to initialise"),
    **dict.fromkeys(_NVLINK_5, _degraded("had an NVLink error", "check its NVLinks if it repeats")),
    151: _fatal("failed to rotate its keys", REBOOT, Service.REBOOT),
    154: Xid(Origin.UNKNOWN, "changed its recovery action", "take the recovery action that `nvidia-smi -q` shows"),
    155: _fatal("had an NVLink software error"),
    156: _degraded("retired a resource", RESET, Service.RESET),
    158: _fatal("had a fatal timeout"),
    159: _fatal("had an error on its link to the CPU"),
    171: _fatal("had an uncorrectable DRAM error"),
    172: _fatal("had an uncorrectable SRAM error"),
}
_UNLISTED = Xid(Origin.UNKNOWN, "reported an error", "look the code up in NVIDIA's Xid catalogue")


def meaning(code: int, marked_fatal: bool = False) -> Xid:
    """Looks up a code. `marked_fatal` means that the kernel's line called the error fatal."""
    if marked_fatal and code in _NVLINK_5:
        return _fatal_nvlink("had a fatal NVLink error")
    return XIDS.get(code, _UNLISTED)
