"""Reads the node's GPUs as the agent does, and reports their faults.

It sees what the driver reports now. An error that has passed, such as most Xids, is known only to a running agent.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from stallwatch.agent.gpu.device import Gpu
from stallwatch.agent.gpu.nvml import Message, NvmlSource
from stallwatch.model import xids
from stallwatch.model.text import counted
from stallwatch.service.doctor.result import CheckResult
from stallwatch.settings.gpu import GpuSettings

_INTERVAL_S = 0.2
_READINGS = 3  # of each GPU; by then the driver has listed all of them
_FIX_NVML = (
    "make `nvidia-smi` work here. In a container, set NVIDIA_DRIVER_CAPABILITIES to include `utility`. "
    "After an upgrade of the driver, reboot the node"
)


class _Readings:
    """The GPUs that NVML lists, and how often each has answered."""

    def __init__(self, settings: GpuSettings) -> None:
        self._settings = settings
        self.gpus: dict[int, Gpu] = {}
        self.answers: Counter[int] = Counter()

    @property
    def is_complete(self) -> bool:
        return bool(self.gpus) and all(self.answers[index] >= _READINGS for index in self.gpus)

    def add(self, message: Message) -> None:
        index = message["index"]
        if message["kind"] == "gpu":
            self.gpus[index] = Gpu(self._settings.fault_window, self._settings.stale_after)
        elif message["kind"] == "xid":
            self.gpus[index].add_xid(message["code"], "nvml", time.monotonic())
        else:
            self.gpus[index].add_reading(message["values"], time.monotonic(), message["lost"], message["needs_reset"])
            self.answers[index] += 1


async def check_gpus(settings: GpuSettings, devices: Path = Path("/dev")) -> list[CheckResult]:
    if not settings.enabled:
        return [CheckResult("gpus", True, "not checked, because gpu.enabled is off")]
    readings = _Readings(settings)
    nvml = NvmlSource(_INTERVAL_S, settings.stale_after, time.monotonic, readings.add, quiet=True)
    reading, deadline = asyncio.create_task(nvml.run()), time.monotonic() + settings.stale_after
    while not (readings.is_complete or nvml.problem or time.monotonic() > deadline):
        await asyncio.sleep(0.02)
    reading.cancel()
    await asyncio.wait([reading])
    if nvml.absent and not any(devices.glob("nvidia[0-9]*")):
        return [CheckResult("gpus", True, f"none found ({nvml.problem}); jobs on CPUs are watched all the same")]
    if nvml.problem:
        return [CheckResult("gpus", False, f"cannot use NVML, NVIDIA's management library: {nvml.problem}", _FIX_NVML)]
    waited = f"gave no answer within {settings.stale_after:g} s", f"try again; if this continues, {xids.REBOOT}"
    if not readings.gpus:
        return [CheckResult("gpus", False, f"the NVIDIA driver {waited[0]}", waited[1])]
    results = list(_problems(readings, *waited))
    return results or [CheckResult("gpus", True, f"NVML reads {counted(len(readings.gpus), 'GPU')} and shows no fault")]


def _problems(readings: _Readings, silence: str, fix_for_silence: str) -> Iterator[CheckResult]:
    for index, gpu in sorted(readings.gpus.items()):
        if not readings.answers[index]:
            yield CheckResult("gpus", False, f"GPU {index} {silence}", fix_for_silence)
        for symptom in (problem.symptom for problem in gpu.problems(time.monotonic())):
            yield CheckResult("gpus", False, f"GPU {index} {symptom.what}", symptom.action)
