"""Shows a GPU fault as a condition of the Node, for remedy controllers to act on. It never cordons or taints."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import quote

from stallwatch.agent.extension import Extension, RankInfo
from stallwatch.model.vocabulary import Reason
from stallwatch.schedulers.kubernetes.api import Api, ApiError, Object, now

log = logging.getLogger(__name__)

CONDITION = "StallwatchGpuFault"
CHECK_EVERY_S = 10.0
HEARTBEAT_S = 300.0
# A plain merge patch would erase the node's other conditions, Ready among them.
_STRATEGIC = {"Content-Type": "application/strategic-merge-patch+json"}


class Finding(NamedTuple):
    status: str
    reason: str
    message: str


def examine(sources: Sequence[Extension]) -> Finding:
    """Goes by the metric, so that the condition and the alert always agree."""
    samples = [(source, sample) for source in sources for metric in source.collect() for sample in metric.samples]
    gpus = [(source, sample) for source, sample in samples if sample.name == "stallwatch_gpu_fault"]
    faults = [text for source, gpu in gpus if gpu.value for text in _describe(source, gpu.labels)]
    if faults:
        return Finding("True", "GpuFault", " ".join(faults)[:1000])
    if any(x.name == "stallwatch_gpu_source_up" and x.labels["source"] == "nvml" and x.value for _, x in samples):
        return Finding("False", "NoGpuFault", "No GPU has a fault that can stop a job.")
    return Finding("Unknown", "NoGpuData", "The NVIDIA driver is absent or does not answer.")


def _describe(source: Extension, labels: dict[str, str]) -> Iterator[str]:
    name = " ".join(filter(None, ("GPU", labels["gpu"], labels["UUID"])))
    hardware = source.hardware(RankInfo("", "", "", 0, 1, labels["UUID"]), history=False)
    lasting = [fault for fault in hardware.faults if fault.reason is Reason.GPU_FAULT] if hardware else []
    yield f"{name} {lasting[0].what}; {lasting[0].action}." if lasting else f"{name} has a fault; see the agent's log."


class NodeCondition(Extension):
    name = "kubernetes_node_condition"

    def __init__(self, api: Api, node: str, sources: Sequence[Extension]) -> None:
        self._api, self._sources = api, sources
        self._path = f"/api/v1/nodes/{quote(node, safe='')}/status"
        self._written: Finding | None = None
        self._written_at = -math.inf
        self._problem = ""

    async def run(self) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY_S)  # first, since the driver takes a moment to answer
            await self.update(time.monotonic())

    async def update(self, now_s: float) -> None:
        finding = examine(self._sources)
        if finding == self._written and now_s - self._written_at < HEARTBEAT_S:
            return
        condition = {"type": CONDITION, **finding._asdict(), "lastHeartbeatTime": now()}
        try:
            # An empty patch reads the node, so that a restart does not pass for a transition.
            before = self._written.status if self._written else _status(await self._patch({}))
            if before != finding.status:
                condition["lastTransitionTime"] = now()
            await self._patch({"status": {"conditions": [condition]}})
        except ApiError as error:
            if str(error) != self._problem:
                log.warning("cannot set the node's %s condition: %s", CONDITION, error)
            self._problem = str(error)
        else:
            self._written, self._written_at, self._problem = finding, now_s, ""

    async def _patch(self, change: Object) -> Object:
        return await self._api.call("PATCH", self._path, change, _STRATEGIC)


def _status(node: Object) -> str | None:
    conditions = node.get("status", {}).get("conditions") or ()
    return next((each["status"] for each in conditions if each["type"] == CONDITION), None)
