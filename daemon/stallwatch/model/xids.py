"""What each Xid means and what to do about it.

An Xid is an error code of the NVIDIA driver. The actions follow NVIDIA's Xid catalogue. The origin of each code, and
whether it stops a job, are our interpretation of that catalogue. Where it gives no action yet, from 162 on, we go by
the code's name in the driver.
"""

from typing import NamedTuple

from stallwatch.model.fitness import Service
from stallwatch.model.vocabulary import Word

FELL_OFF_THE_BUS = 79
CLEANUP = 45  # also follows a plain SIGKILL, so it is no clue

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
_COPY_ENGINES = (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136))
_MEDIA_ENGINES = (60, 82, 83, 84, 86, 88, 89, *range(96, 106), 139)

XIDS = {
    8: _application("stopped processing a kernel"),
    **dict.fromkeys((11, 25, 32, 80), _application("was given a corrupt command stream")),
    **dict.fromkeys(_COPY_ENGINES, _application("had a copy engine error")),
    **dict.fromkeys(_MEDIA_ENGINES, _application("had an error in a video or image engine")),
    **dict.fromkeys((37, 38), _degraded("had a firmware error")),
    13: _application("raised an exception in a kernel"),
    31: _application("had a page fault"),
    43: _application("stopped a faulting process", "no action is needed"),
    44: _degraded("had a fault in a context switch"),
    45: _application(
        "cleaned up after an earlier error or a killed process", "act on the earlier Xid, if there is one"
    ),
    46: _fatal("stopped processing"),
    48: _fatal("had a double-bit memory error"),
    54: _fatal("has no auxiliary power", "drain the node and check the GPU's power cables", Service.REPAIR),
    62: _fatal("halted its microcontroller"),
    63: _degraded("marked a memory row for remapping", "reset the GPU when it is next idle"),
    64: _fatal("failed to remap a memory row", REPLACE, Service.REPAIR),
    **dict.fromkeys((66, 67), _degraded("had an illegal access by its driver")),
    68: _application("had a video decoder error"),
    69: _application("had a graphics class error"),
    74: _fatal_nvlink("had an NVLink error"),
    78: _degraded("could not start a virtual GPU", "update the driver and the firmware"),
    FELL_OFF_THE_BUS: _fatal("fell off the bus", REBOOT, Service.REBOOT),
    92: _degraded("has a high rate of single-bit memory errors"),
    93: _degraded("has worn its InfoROM"),
    94: _fatal("had a contained memory error", RESTART, service=None),
    95: _fatal("had an uncontained memory error"),
    109: _fatal("timed out in a context switch"),
    110: _fatal("had a security fault"),
    119: _fatal("got no answer from its GSP firmware"),
    120: _fatal("had a GSP firmware error"),
    121: _degraded("corrected errors on its link to the CPU"),
    136: _fatal("failed to train a link"),
    137: _application("was refused an access over NVLink"),
    140: _fatal("had an unrecovered memory error"),
    141: _application("had an error on CUDA's fast path"),
    142: _degraded("had a video encoder error", "contact its vendor"),
    143: _fatal("failed to initialise"),
    **dict.fromkeys(_NVLINK_5, _degraded("had an NVLink error", "check its NVLinks if it repeats")),
    151: _fatal("failed to rotate its keys", REBOOT, Service.REBOOT),
    154: Xid(Origin.UNKNOWN, "changed its recovery action", "take the recovery action that `nvidia-smi -q` shows"),
    155: _fatal("had an NVLink software error"),
    156: _degraded("retired a resource", RESET, Service.RESET),
    157: _degraded("failed to retire a resource"),
    158: _fatal("had a fatal timeout"),
    159: _fatal("had an error on its link to the CPU"),
    160: _degraded("retired a memory channel"),
    161: _degraded("failed to retire a memory channel"),
    **dict.fromkeys(range(162, 166), _degraded("reported on its power smoothing")),
    **dict.fromkeys((166, 170), _degraded("had an error on an encrypted NVLink", "check its NVLinks if it repeats")),
    167: _fatal("had a fatal PCIe timeout"),
    168: _degraded("has less memory than it should", "reset the GPU when it is next idle"),
    169: _fatal("halted its security microcontroller"),
    171: _fatal("had an uncorrectable DRAM error"),
    172: _fatal("had an uncorrectable SRAM error"),
    173: _fatal("lost its link to the CPU"),
    174: _application("stopped a faulting process", "no action is needed"),
    175: _degraded("had an error in its memory system", "reset the GPU when it is next idle"),
    176: _degraded("has many corrected PCIe errors", "check that the card and its PCIe riser are firmly seated"),
}
_UNLISTED = Xid(Origin.UNKNOWN, "reported an error", "look the code up in NVIDIA's Xid catalogue")


def meaning(code: int, marked_fatal: bool = False) -> Xid:
    """Looks up a code. `marked_fatal` means that the kernel's line called the error fatal."""
    if marked_fatal and code in _NVLINK_5:
        return _fatal_nvlink("had a fatal NVLink error")
    return XIDS.get(code, _UNLISTED)
