"""The list of the node's GPUs."""

from collections.abc import Callable

from stallwatch.agent.gpu.device import Gpu
from stallwatch.model.driver_lines import Address

MAX_GPUS = 128


class Inventory:
    """Finds a GPU by NVML index, PCI address or UUID. NVML, the kernel log and the ranks each name GPUs differently."""

    def __init__(self, new_gpu: Callable[[], Gpu]) -> None:
        self._new_gpu = new_gpu
        self.gpus: list[Gpu] = []

    def at_index(self, index: int) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.index == index), None)

    def at_address(self, address: Address) -> Gpu | None:
        """The GPU at a PCI address.

        It is added if it is new, since the kernel may name a GPU that NVML has not listed.
        """
        return next((gpu for gpu in self.gpus if gpu.address == address), None) or self._add(address)

    def named(self, name: str) -> Gpu | None:
        """The GPU that a rank names by UUID, UUID prefix or index. None unless exactly one matches."""
        if name.startswith("GPU-"):
            matches = [gpu for gpu in self.gpus if gpu.uuid.lower().startswith(name.lower())]
        else:
            # CUDA numbers the fastest GPU first, so its order matches NVML's only if all GPUs are the same model.
            same_model = len({gpu.model for gpu in self.gpus if gpu.model}) <= 1
            matches = [gpu for gpu in self.gpus if same_model and gpu.index >= 0 and str(gpu.index) == name]
        return matches[0] if len(matches) == 1 else None

    def list_gpu(self, index: int, uuid: str, model: str, address: Address | None) -> Gpu | None:
        """Adds or updates a GPU that NVML has listed.

        A restarted worker may number the GPUs differently, and gives no UUID for a GPU that is lost.
        """
        previous = self.at_index(index)
        known = (gpu for gpu in self.gpus if (uuid and gpu.uuid == uuid) or (address and gpu.address == address))
        gpu = next(known, None) or (previous if previous and not (uuid and previous.uuid) else self._add(address))
        if gpu is None:
            return None
        if previous:
            previous.index = -1
        gpu.index, gpu.address = index, address or gpu.address
        gpu.uuid, gpu.model = uuid or gpu.uuid, model or gpu.model
        return gpu

    def _add(self, address: Address | None) -> Gpu | None:
        if len(self.gpus) >= MAX_GPUS:
            return None
        self.gpus.append(self._new_gpu())
        self.gpus[-1].address = address
        return self.gpus[-1]
