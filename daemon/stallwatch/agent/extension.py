"""Extensions: optional sources of data inside the agent, such as the GPU monitor and the health checks."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from aiohttp import web
from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from stallwatch.model.fitness import Fitness
from stallwatch.model.hardware import Hardware
from stallwatch.model.heartbeat import ExtensionMessage
from stallwatch.model.vocabulary import WarningKind

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class RankInfo:
    """A live rank on this node. The job's name is printable and short, so it can be a label."""

    process: str
    job: str
    job_id: str
    rank: int
    world_size: int
    gpu: str = ""  # a UUID, or an NVML index, or empty
    owner_uid: int | None = None


class ExtensionHost(Protocol):
    """What the agent offers an extension. Call it on the agent's event loop only."""

    name: str

    def now(self) -> float:
        """Monotonic seconds."""

    def live_ranks(self) -> list[RankInfo]: ...

    def warn(self, kind: WarningKind, message: str, rank: RankInfo | None = None) -> None:
        """Records a warning. The caller must avoid repeating the same warning."""

    def send_to_hook(self, process: str, topic: str, payload: bytes) -> None:
        """Passes a message to a rank's hook, if it is connected."""


class Extension:
    """The base class of extensions. Override the methods that you need.

    No method may block the event loop. An exception marks the extension as failed, and the agent goes on.
    """

    name = ""

    async def run(self) -> None:
        """Does the extension's background work. It is cancelled when the agent stops."""

    async def drain(self) -> None:
        """Finishes the work in progress, because the agent is about to stop."""

    def collect(self) -> Iterable[Metric]:
        """Builds the extension's metrics, for one scrape."""
        return ()

    def routes(self) -> Iterable[web.RouteDef]:
        """The routes to add to the agent's HTTP server."""
        return ()

    def on_hook_message(self, rank: RankInfo, topic: str, payload: bytes) -> None:
        """Handles an untrusted message from a rank's hook. Every extension sees every topic."""

    def hardware(self, rank: RankInfo, history: bool) -> Hardware | None:
        """The state of a rank's GPU and network links."""
        return None

    def fitness(self) -> Fitness | None:
        """Whether the node is fit to run jobs."""
        return None


class ExtensionRunner:
    """Calls the extensions, so that an exception in one harms neither the agent nor the others."""

    def __init__(self, extensions: Sequence[Extension]) -> None:
        self._extensions = extensions
        self._failed: set[str] = set()

    async def run(self, extension: Extension) -> None:
        with self._isolated(extension):
            await extension.run()

    async def drain(self) -> None:
        for extension in self._extensions:
            with self._isolated(extension):
                await extension.drain()

    def deliver(self, rank: RankInfo, message: ExtensionMessage) -> None:
        for extension in self._extensions:
            with self._isolated(extension):
                extension.on_hook_message(rank, message.topic, message.payload)

    def hardware(self, rank: RankInfo, history: bool) -> Hardware | None:
        """The answer of the first extension that knows the rank's hardware."""
        for extension in self._extensions:
            with self._isolated(extension):
                if hardware := extension.hardware(rank, history):
                    return hardware
        return None

    def fitness(self) -> Fitness:
        for extension in self._extensions:
            with self._isolated(extension):
                if fitness := extension.fitness():
                    return fitness
        return Fitness()

    def collect(self) -> Iterator[Metric]:
        success = GaugeMetricFamily(
            "stallwatch_agent_extension_success",
            "1 while an extension of the agent works, 0 once it has raised an error.",
            labels=["extension"],
        )
        for extension in self._extensions:
            metrics: list[Metric] = []
            with self._isolated(extension):
                metrics = list(extension.collect())
            yield from metrics
            success.add_metric([extension.name], extension.name not in self._failed)
        yield success

    @contextlib.contextmanager
    def _isolated(self, extension: Extension) -> Iterator[None]:
        try:
            yield
        except Exception:
            if extension.name not in self._failed:
                self._failed.add(extension.name)
                log.exception("the %s extension failed", extension.name)
