"""The seam through which a further source of data joins the agent."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from aiohttp import web
from prometheus_client.metrics_core import Metric

from stallwatch.model.hardware import Hardware
from stallwatch.model.vocabulary import WarningKind


@dataclass(frozen=True, slots=True)
class RankInfo:
    """A live rank on this node. The job's name is printable and short, so it can be a label."""

    process: str
    job: str
    job_id: str
    rank: int
    world_size: int
    gpu: str = ""  # a UUID, or an NVML index, or empty


class ExtensionHost(Protocol):
    """What the agent offers an extension. Call it on the agent's event loop only."""

    name: str

    def now(self) -> float:
        """Monotonic seconds."""

    def live_ranks(self) -> list[RankInfo]: ...

    def warn(self, kind: WarningKind, message: str, rank: RankInfo | None = None) -> None:
        """Record a warning. Folding repeats is the caller's job."""

    def send_to_hook(self, process: str, topic: str, payload: bytes) -> None:
        """Pass a message to a rank's hook, if it is connected."""


class Extension:
    """Override what is needed. Nothing here may block the event loop; an exception fails only the extension."""

    name = ""

    async def run(self) -> None:
        """Background work, cancelled when the agent stops."""

    async def drain(self) -> None:
        """Finish the work at hand, because the agent is about to stop."""

    def collect(self) -> Iterable[Metric]:
        """Metrics, built at scrape time."""
        return ()

    def routes(self) -> Iterable[web.RouteDef]:
        """Further routes on the agent's HTTP address."""
        return ()

    def on_hook_message(self, rank: RankInfo, topic: str, payload: bytes) -> None:
        """An untrusted message from a rank's hook. Every extension sees every topic."""

    def hardware(self, rank: RankInfo, history: bool) -> Hardware | None:
        """The state of the GPU and the links under a rank."""
        return None
