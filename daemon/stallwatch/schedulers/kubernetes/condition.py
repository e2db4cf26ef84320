"""Shows a GPU fault as a condition of the Kubernetes Node.

The cluster's own controllers can act on the condition. stallwatch never cordons or taints a node.
"""

import asyncio
import logging
import math
import time
from typing import NamedTuple
from urllib.parse import quote

from stallwatch.agent.extension import Extension
from stallwatch.agent.gpu import FaultyGpu, GpuMonitor
from stallwatch.schedulers.kubernetes.api import Api, ApiError, Object, now

log = logging.getLogger(__name__)

CONDITION = "StallwatchGpuFault"
CHECK_EVERY_S = 10.0
HEARTBEAT_S = 300.0
# A plain merge patch would erase the node's other conditions, Ready among them.
_STRATEGIC = {"Content-Type": "application/strategic-merge-patch+json"}


class ConditionState(NamedTuple):
    """The fields of the Node condition, named as in Kubernetes."""

    status: str
    reason: str
    message: str


def current_state(gpus: GpuMonitor) -> ConditionState:
    """What the condition should say now."""
    if faulty := gpus.faulty_gpus():
        return ConditionState("True", "GpuFault", " ".join(map(_describe, faulty))[:1000])
    if gpus.driver_answers:
        return ConditionState("False", "NoGpuFault", "No GPU has a fault that can stop a job.")
    return ConditionState("Unknown", "NoGpuData", "The NVIDIA driver is absent or does not answer.")


def _describe(gpu: FaultyGpu) -> str:
    name = " ".join(str(part) for part in ("GPU", gpu.nvml_index, gpu.uuid) if part not in (None, ""))
    return f"{name} {gpu.fault.what}; {gpu.fault.action}."


class NodeCondition(Extension):
    """The agent extension that keeps the Node's condition up to date."""

    name = "kubernetes_node_condition"

    def __init__(self, api: Api, node: str, gpus: GpuMonitor) -> None:
        self._api, self._gpus = api, gpus
        self._path = f"/api/v1/nodes/{quote(node, safe='')}/status"
        self._written: ConditionState | None = None
        self._written_at = -math.inf
        self._problem = ""

    async def run(self) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY_S)  # before the first update too: the driver needs time to answer
            await self.update(time.monotonic())

    async def update(self, now_s: float) -> None:
        """Writes the condition if it has changed, or if its heartbeat is due."""
        state = current_state(self._gpus)
        if state == self._written and now_s - self._written_at < HEARTBEAT_S:
            return
        condition = {"type": CONDITION, **state._asdict(), "lastHeartbeatTime": now()}
        try:
            # An empty patch returns the Node. Its old status is needed so that a restart is not seen as a change.
            before = self._written.status if self._written else _status(await self._patch({}))
            if before != state.status:
                condition["lastTransitionTime"] = now()
            await self._patch({"status": {"conditions": [condition]}})
        except ApiError as error:
            if str(error) != self._problem:
                log.warning("cannot set the node's %s condition: %s", CONDITION, error)
            self._problem = str(error)
        else:
            self._written, self._written_at, self._problem = state, now_s, ""

    async def _patch(self, change: Object) -> Object:
        return await self._api.call("PATCH", self._path, change, _STRATEGIC)


def _status(node: Object) -> str | None:
    conditions = node.get("status", {}).get("conditions") or ()
    return next((each["status"] for each in conditions if each["type"] == CONDITION), None)
