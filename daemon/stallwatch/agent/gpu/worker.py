"""The worker process that reads NVML and writes one JSON object per line.

Calls to a hung driver never return, so the agent must not make them itself. Each GPU has its own thread, so that one
hung GPU does not stop the readings of the others. To stay small, this file is run by path and imports nothing from
stallwatch.
"""

import ctypes
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml

LINKS_EVERY = 10  # readings; the links take far more calls than all the rest
EVENT_WAIT_MS = 1000
RECOVERY_ACTION_FIELD = 230  # fields are given by number, because older versions of pynvml lack their names
FABRIC_COMPLETED = 3
NVLINK_FIELDS = {161: "replay", 162: "recovery", 163: "crc", 208: "receive", 215: "recovery"}
NVLINK_COUNTERS = {0: "replay", 1: "recovery", 2: "crc", 3: "crc"}
VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # by nvmlValueType_t
ABSENT_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

Values = dict[str, float]
_output_lock = threading.Lock()


def send(**message: object) -> None:
    with _output_lock:
        print(json.dumps(message), flush=True)


class Device:
    """Reads one GPU through NVML."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.errors: set[int] = set()
        self.handle: Any = None
        self._links: list[int] | None = None

    def ask(self, function: str, *arguments: object) -> Any:
        """Calls an NVML function on this GPU. Returns None if it fails or the installed pynvml lacks it."""
        if self.handle is None or not hasattr(pynvml, function):
            return None
        try:
            return getattr(pynvml, function)(self.handle, *arguments)
        except pynvml.NVMLError as error:
            self.errors.add(error.value)
            return None

    def identify(self) -> None:
        """Sends the GPU's UUID, model and address.

        This is done once, at the start: a lost GPU no longer reports them.
        """
        try:
            self.handle = pynvml.nvmlDeviceGetHandleByIndex(self.index)
        except pynvml.NVMLError as error:
            self.errors.add(error.value)
        pci = self.ask("nvmlDeviceGetPciInfo")
        send(
            kind="gpu",
            index=self.index,
            uuid=self.ask("nvmlDeviceGetUUID") or "",
            model=self.ask("nvmlDeviceGetName") or "",
            address=pci and [pci.domain, pci.bus, pci.device],
        )

    def watch(self, interval: float) -> None:
        links: Values = {}
        turn = 0
        while True:
            if self.handle is not None:
                self.errors.clear()
            values = self._read()
            if turn % LINKS_EVERY == 0:
                links = self._read_links()
            lost = pynvml.NVML_ERROR_GPU_IS_LOST in self.errors
            needs_reset = pynvml.NVML_ERROR_RESET_REQUIRED in self.errors
            send(kind="reading", index=self.index, values={**values, **links}, lost=lost, needs_reset=needs_reset)
            turn += 1
            time.sleep(interval)

    def _read(self) -> Values:
        use, memory = self.ask("nvmlDeviceGetUtilizationRates"), self.ask("nvmlDeviceGetMemoryInfo")
        rows = self.ask("nvmlDeviceGetRemappedRows") or (None,) * 4
        values = {
            "utilization": use and use.gpu,
            "memory_activity": use and use.memory,
            "memory_used": memory and memory.used,
            "memory_total": memory and memory.total,
            "temperature": self._either("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature", 0),
            "power": self.ask("nvmlDeviceGetPowerUsage"),
            "sm_clock": self.ask("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_SM),
            "memory_clock": self.ask("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_MEM),
            "clock_reasons": self._either(
                "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"
            ),
            "ecc_corrected": self.ask("nvmlDeviceGetTotalEccErrors", 0, pynvml.NVML_VOLATILE_ECC),
            "ecc_uncorrected": self.ask("nvmlDeviceGetTotalEccErrors", 1, pynvml.NVML_VOLATILE_ECC),
            **dict(zip(("rows_corrected", "rows_uncorrected", "remap_pending", "remap_failed"), rows, strict=False)),
            "pcie_replays": self.ask("nvmlDeviceGetPcieReplayCounter"),
            "fabric_failed": self._has_fabric_failed(),
            "mig": (self.ask("nvmlDeviceGetMigMode") or (None,))[0],
            "processes": len(self.ask("nvmlDeviceGetComputeRunningProcesses") or ()) or None,
            "recovery_action": next((value for _, value in self._fields([(RECOVERY_ACTION_FIELD, 0)])), None),
        }
        return {name: value for name, value in values.items() if value is not None}

    def _has_fabric_failed(self) -> bool | None:
        """Whether the GPU's registration with the NVLink fabric has ended in an error. None if it has not."""
        if not hasattr(pynvml, "c_nvmlGpuFabricInfo_t"):
            return None
        fabric = pynvml.c_nvmlGpuFabricInfo_t()
        self.ask("nvmlDeviceGetGpuFabricInfo", ctypes.byref(fabric))
        return (fabric.state == FABRIC_COMPLETED and fabric.status != pynvml.NVML_SUCCESS) or None

    def _either(self, newer: str, older: str, *arguments: object) -> Any:
        answer = self.ask(newer, *arguments)
        return self.ask(older, *arguments) if answer is None else answer

    def _fields(self, wanted: list[tuple[int, int]]) -> list[tuple[int, float]]:
        return [
            (field.fieldId, getattr(field.value, VALUE_MEMBERS[field.valueType]))
            for field in self.ask("nvmlDeviceGetFieldValues", wanted) or ()
            if field.nvmlReturn == pynvml.NVML_SUCCESS and field.valueType < len(VALUE_MEMBERS)
        ]

    def _read_links(self) -> Values:
        candidates = self._links or range(pynvml.NVML_NVLINK_MAX_LINKS)
        states = {link: self.ask("nvmlDeviceGetNvLinkState", link) for link in candidates}
        known = [link for link, state in states.items() if state is not None]
        if not known or len(known) < len(self._links or ()):
            return {}  # a partial answer would look like a link that went down
        self._links = known
        values: Values = {"nvlinks_up": sum(states[link] == pynvml.NVML_FEATURE_ENABLED for link in known)}
        fields = self._fields([(field, link) for link in known for field in NVLINK_FIELDS])
        counts = [(NVLINK_FIELDS[field], count) for field, count in fields] or [
            (kind, self.ask("nvmlDeviceGetNvLinkErrorCounter", link, counter))
            for link in known
            for counter, kind in NVLINK_COUNTERS.items()
        ]
        for kind, count in counts:
            if count is not None:
                values[f"nvlink_{kind}"] = values.get(f"nvlink_{kind}", 0) + count
        return values


def address_of(handle: Any) -> int:
    return int.from_bytes(bytes(handle), sys.byteorder)


class XidEvents:
    """Receives Xid events from NVML for all GPUs."""

    def __init__(self) -> None:
        self._indices: dict[int, int] = {}
        try:
            self._set = pynvml.nvmlEventSetCreate()
        except pynvml.NVMLError:
            self._set = None

    def subscribe(self, device: Device) -> None:
        xid = pynvml.nvmlEventTypeXidCriticalError
        if self._set is not None and (device.ask("nvmlDeviceGetSupportedEventTypes") or 0) & xid:
            self._indices[address_of(device.handle)] = device.index
            device.ask("nvmlDeviceRegisterEvents", xid, self._set)

    def watch(self, interval: float) -> None:
        while self._set is not None:
            try:
                event = pynvml.nvmlEventSetWait_v2(self._set, EVENT_WAIT_MS)
            except pynvml.NVMLError as error:
                # With a GPU lost the call fails at once, and some drivers do not wait on an empty set.
                time.sleep(0.01 if error.value == pynvml.NVML_ERROR_TIMEOUT and self._indices else interval)
                continue
            if (index := self._indices.get(address_of(event.device))) is not None:
                send(kind="xid", index=index, code=event.eventData)
            time.sleep(0.002)  # limits the load on the agent during a flood of events


def in_thread(work: Callable[..., None], *arguments: object) -> None:
    """Runs `work` on a thread. If it raises, the worker reports the error and exits."""

    def guarded() -> None:
        try:
            work(*arguments)
        except Exception as error:
            try:
                send(kind="failed", problem=f"{type(error).__name__}: {error}", absent=False)
            finally:
                os._exit(1)

    threading.Thread(target=guarded, daemon=True).start()


def watch_device(device: Device, events: XidEvents, interval: float) -> None:
    device.identify()
    events.subscribe(device)
    device.watch(interval)


def start(interval: float) -> None:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        send(kind="failed", problem=str(error), absent=error.value in ABSENT_DRIVER)
        os._exit(0)
    if not count:
        send(kind="failed", problem="the driver lists no GPU", absent=True)
        os._exit(0)
    events = XidEvents()
    for index in range(count):
        in_thread(watch_device, Device(index), events, interval)
    events.watch(interval)


if __name__ == "__main__":
    in_thread(start, float(sys.argv[1]))
    sys.stdin.buffer.read()  # returns when the agent exits, even if it is killed
    os._exit(0)
