"""Shows a GPU fault as a condition of the Node, for remedy controllers to act on. It never cordons or taints."""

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
    name = "kubernetes_node_condition"

    def __init__(self, api: Api, node: str, gpus: GpuMonitor) -> None:
        self._api, self._gpus = api, gpus
        self._path = f"/api/v1/nodes/{quote(node, safe='')}/status"
        self._written: ConditionState | None = None
        self._written_at = -math.inf
        self._problem = ""

    async def run(self) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY_S)  # first, since the driver takes a moment to answer
            await self.update(time.monotonic())

    async def update(self, now_s: float) -> None:
        state = current_state(self._gpus)
        if state == self._written and now_s - self._written_at < HEARTBEAT_S:
            return
        condition = {"type": CONDITION, **state._asdict(), "lastHeartbeatTime": now()}
        try:
            # An empty patch reads the node, so that a restart does not pass for a transition.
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
