"""The one answer to whether a node is fit to run jobs. Its agent gives it, from what the NVIDIA driver has reported."""

from dataclasses import asdict, dataclass

from stallwatch.model.incident import Document, timestamp
from stallwatch.model.vocabulary import Word

MAX_FAULTS = 64


class Service(Word):
    """What has to be done before a node is fit again."""

    UNKNOWN = "unknown"
    RESET = "reset"  # of the GPU
    REBOOT = "reboot"
    REPAIR = "repair"


@dataclass(frozen=True, slots=True)
class NodeFault:
    """A fault that makes a node unfit until it has been serviced."""

    name: str  # such as 'xid_79_fatal' or 'lost'
    service: Service
    description: str  # a sentence with the GPU, the fault and what to do
    since: float  # Unix time
    gpu_uuid: str = ""  # both are empty for a fault of the whole node
    gpu_bus_id: str = ""
    is_condition: bool = False  # the driver keeps reporting it, so its end can be seen


@dataclass(frozen=True, slots=True)
class Fitness:
    """A node is unfit if it has faults. Without any, it is fit only if its driver answers."""

    driver_answers: bool = False
    faults: tuple[NodeFault, ...] = ()

    @property
    def is_fit(self) -> bool | None:
        """None where it cannot be told."""
        return False if self.faults else self.driver_answers or None

    @property
    def summary(self) -> str:
        if self.faults:
            return " ".join(fault.description for fault in self.faults)
        return "No GPU needs service." if self.driver_answers else "The NVIDIA driver is absent or does not answer."

    def to_json(self, node: str) -> Document:
        """As `node-check --json`, the API and the webhook give it."""
        faults = [{**asdict(x), "service": x.service.value, "since": timestamp(x.since)} for x in self.faults]
        return {"node": node, "fit": self.is_fit, "summary": self.summary, "faults": faults}
