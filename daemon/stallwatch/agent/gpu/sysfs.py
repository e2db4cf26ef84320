"""What the kernel says about the NVIDIA driver and its GPUs, without calling the driver."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Callable
from pathlib import Path

from stallwatch.model.driver_lines import Address

log = logging.getLogger(__name__)

MODULE = Path("/sys/module/nvidia")
POLL_S = 5.0
SETTLE_S = 30.0  # for the driver's libraries to be installed, once its module is loaded
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def gpus_on_bus(folder: Path) -> list[Address]:
    """The GPUs that NVIDIA's driver has taken. That leaves out those which are passed to a virtual machine."""
    found = []
    for device in folder.iterdir():
        with contextlib.suppress(OSError, ValueError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if (
                vendor == _NVIDIA
                and kind.startswith(_DISPLAY_CLASS)
                and (device / "driver").readlink().name == "nvidia"
            ):
                domain, bus, slot = (int(part, 16) for part in device.name.partition(".")[0].split(":"))
                found.append((domain, bus, slot))
    return found


async def exit_for_late_driver(lacks_library: Callable[[], bool]) -> None:
    """Ends the agent if the driver has come too late for its container.

    An agent that starts with the module loaded never does, so a runtime that is set up wrongly causes no restart loop.
    """
    if MODULE.exists():
        return
    while not MODULE.exists():
        await asyncio.sleep(POLL_S)
    await asyncio.sleep(SETTLE_S)
    if lacks_library():
        log.warning("the NVIDIA driver was loaded after this container was made; exiting, to get a new one with NVML")
        os.kill(os.getpid(), signal.SIGTERM)
