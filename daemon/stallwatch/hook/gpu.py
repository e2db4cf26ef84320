"""Finds which GPU this rank runs on, without initialising CUDA.

The driver is asked through ctypes, which releases the GIL, and only once torch has loaded and initialised it. The
calls need no context and touch no stream, so they cannot create a context or disturb a graph capture.
"""

import ctypes
import os
import re
import sys
import uuid
from collections.abc import Mapping

# The hook soon stops asking, because a rank that hangs later may hold the driver's locks and would block the hook.
SETTLED_AFTER = 3  # equal answers in a row
MAX_ATTEMPTS = 24

_UUID = re.compile(r"GPU-[0-9a-fA-F-]{1,36}")
_INDEX = re.compile(r"[0-9]{1,4}")


class GpuFinder:
    """Asks the driver which GPU the rank uses, until the answer stops changing."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._answer = ""
        self._repeats = 0
        self._attempts = 0

    def find(self) -> str:
        if self._repeats >= SETTLED_AFTER or self._attempts >= MAX_ATTEMPTS:
            return self._answer
        if not (_is_initialized("torch.cuda") and _is_initialized("torch.distributed")):
            return self._answer or assigned_gpu(self._environ)  # it may not have chosen its device yet
        self._attempts += 1
        answer = self._ask_driver()
        self._repeats = self._repeats + 1 if answer and answer == self._answer else int(bool(answer))
        self._answer = answer
        return answer

    def _ask_driver(self) -> str:
        try:
            driver = _Driver()
            device = _bound_device()
            if device is None:
                count = driver.count()
                in_use = [device for device in range(count) if driver.has_context(device)]
                device = own_device(in_use, count, _local_rank(self._environ))
            return "" if device is None else driver.uuid(device)
        except (OSError, AttributeError):  # not NVIDIA's driver, or one that fails
            return ""


def own_device(in_use: list[int], count: int, local_rank: int | None) -> int | None:
    """The rank's device among those on which it has a context. Stray contexts are common, mostly on device 0."""
    if count == 1:
        return 0
    if local_rank and local_rank in in_use:
        return local_rank
    if len(in_use) != 1:
        return None
    stray = in_use == [0] and local_rank is not None and 0 < local_rank < count
    return None if stray else in_use[0]


def assigned_gpu(environ: Mapping[str, str]) -> str:
    """The GPU that the launcher set aside for the rank: the only one visible, or its own of one for each rank."""
    container = environ.get("NVIDIA_VISIBLE_DEVICES", "all")
    visible = [name.strip() for name in environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    if _UUID.fullmatch(container) and environ.get("CUDA_VISIBLE_DEVICES", "0") == "0":
        return container
    if len(set(visible)) < len(visible) or not all(_UUID.fullmatch(name) or _INDEX.fullmatch(name) for name in visible):
        return ""
    position = 0 if len(visible) == 1 else _local_rank(environ)
    if position is None or position >= len(visible):
        return ""
    if len(visible) > 1 and environ.get("LOCAL_WORLD_SIZE") != str(len(visible)):
        return ""
    # Containers and Slurm's cgroups number their share of the GPUs from 0, so the agent's numbers may differ.
    renumbered = container != "all" or "SLURM_JOB_ID" in environ or "KUBERNETES_SERVICE_HOST" in environ
    return "" if renumbered and _INDEX.fullmatch(visible[position]) else visible[position]


def _local_rank(environ: Mapping[str, str]) -> int | None:
    text = environ.get("LOCAL_RANK", environ.get("SLURM_LOCALID", ""))
    return int(text) if _INDEX.fullmatch(text) else None


def _is_initialized(module: str) -> bool:
    """Whether that part of torch is initialised. It may be absent, or still being imported."""
    is_initialized = getattr(sys.modules.get(module), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def _bound_device() -> int | None:
    """The device_id that was given to init_process_group."""
    device = getattr(sys.modules["torch.distributed"].group.WORLD, "bound_device_id", None)
    return device.index if device is not None and device.type == "cuda" else None


class _Driver:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)

    def count(self) -> int:
        count = ctypes.c_int()
        self._call("cuDeviceGetCount", ctypes.byref(count))
        return count.value

    def has_context(self, ordinal: int) -> bool:
        flags, active = ctypes.c_uint(), ctypes.c_int()
        self._call("cuDevicePrimaryCtxGetState", self._device(ordinal), ctypes.byref(flags), ctypes.byref(active))
        return active.value == 1

    def uuid(self, ordinal: int) -> str:
        raw = ctypes.create_string_buffer(16)
        self._call("cuDeviceGetUuid", raw, self._device(ordinal))  # not _v2, which names a MIG slice instead
        return f"GPU-{uuid.UUID(bytes=raw.raw)}"

    def _device(self, ordinal: int) -> ctypes.c_int:
        device = ctypes.c_int()
        self._call("cuDeviceGet", ctypes.byref(device), ordinal)
        return device

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise OSError(f"{name} failed with status {status}")


_finder = GpuFinder(os.environ)


def current_gpu() -> str:
    """A UUID, failing that an NVML index, or an empty string when it is not known."""
    return _finder.find()
