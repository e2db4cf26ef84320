"""Shows whether the node is fit as a condition of the Kubernetes Node, on which the cluster's controllers can act."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote

from stallwatch.agent.extension import Extension
from stallwatch.model.fitness import Fitness
from stallwatch.schedulers.kubernetes.api import STRATEGIC_MERGE, Api, ApiError, Object, now

log = logging.getLogger(__name__)

CONDITION = "StallwatchGpuFault"
CHECK_EVERY_S = 10.0
HEARTBEAT_S = 300.0
_STATUS_AND_REASON = {False: ("True", "GpuFault"), True: ("False", "NoGpuFault"), None: ("Unknown", "NoGpuData")}


class ConditionState(NamedTuple):
    """The fields of the Node condition, named as in Kubernetes."""

    status: str
    reason: str
    message: str


def state_of(fitness: Fitness) -> ConditionState:
    return ConditionState(*_STATUS_AND_REASON[fitness.is_fit], fitness.summary[:1000])


class NodeCondition(Extension):
    """The agent extension that keeps the Node's condition up to date."""

    name = "kubernetes_node_condition"

    def __init__(self, api: Api, node: str, fitness: Callable[[], Fitness]) -> None:
        self._api, self._fitness = api, fitness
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
        state = state_of(self._fitness())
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
        return await self._api.call("PATCH", self._path, change, STRATEGIC_MERGE)


def _status(node: Object) -> str | None:
    conditions = node.get("status", {}).get("conditions") or ()
    return next((each["status"] for each in conditions if each["type"] == CONDITION), None)
