"""Tells Kubernetes what to do with a job: by a condition on its pods, and by a taint on its unfit nodes."""

import asyncio
import logging
from collections.abc import Callable
from urllib.parse import quote

from stallwatch.coordinator.jobs.attempt import JobAttempt
from stallwatch.coordinator.notify.listener import Listener
from stallwatch.coordinator.recovery.actuator import Actuator, Result, needs_scheduler
from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.cluster import Workload
from stallwatch.model.fitness import Fitness
from stallwatch.model.recovery import Action, ActionKind, Outcome
from stallwatch.model.text import counted, printable
from stallwatch.schedulers.kubernetes.api import STRATEGIC_MERGE, Api, ApiError, Object, now

log = logging.getLogger(__name__)

STOP_CONDITION, RETRY_CONDITION = "StallwatchStop", "StallwatchRetry"
TAINT = {"key": "stallwatch.io/unfit", "effect": "NoSchedule"}
PARALLEL_CALLS = 16
ALL_PODS_S = 60.0
RETRY_AFTER_S = (0.5, 1.0, 2.0)
_CONFLICT, _NOT_FOUND = 409, 404


class PodConditions(Actuator):
    """Sets a condition on every pod of the job, for its `podFailurePolicy`. torchrun's exit status is always 1."""

    kind = ActionKind.POD_CONDITION

    def __init__(self, api: Api) -> None:
        self._api = api

    def applies(self, record: IncidentRecord, job: JobAttempt | None) -> bool:
        # On a pod that lives on, the condition would be taken for the cause of some later failure.
        return bool(_pods(job)) and needs_scheduler(record, job)

    async def apply(self, record: IncidentRecord, job: JobAttempt | None) -> Result:
        condition = {
            "type": STOP_CONDITION if record.action is Action.STOP else RETRY_CONDITION,
            "status": "True",
            "reason": "TrainingIncident",
            "message": printable(f"Incident {record.id} ({record.cause}). {record.action_reason}", 900),
            "lastTransitionTime": now(),
        }
        slots = asyncio.Semaphore(PARALLEL_CALLS)

        async def mark(pod: Workload) -> str:
            path = f"/api/v1/namespaces/{quote(pod.namespace, safe='')}/pods/{quote(pod.pod, safe='')}/status"
            # With the UID, a later pod of the same name is refused.
            change = {"metadata": {"uid": pod.pod_uid}, "status": {"conditions": [condition]}}
            async with slots:
                try:
                    await _patch(self._api, path, change)
                except ApiError as error:
                    return "" if error.status == _NOT_FOUND else str(error)
            return ""

        pods = _pods(job)
        try:
            problems = list(filter(None, await asyncio.wait_for(asyncio.gather(*map(mark, pods)), ALL_PODS_S)))
        except asyncio.TimeoutError:
            return Result(Outcome.FAILED, f"The API server has not taken all conditions within {ALL_PODS_S:g} s.")
        if problems:
            return Result(Outcome.FAILED, f"{len(problems):,} of {counted(len(pods), 'pod')} lack it: {problems[0]}.")
        return Result(Outcome.DONE, f"{condition['type']} is set on {counted(len(pods), 'pod')}.")


class NodeTaints(Actuator, Listener):
    """Taints the nodes that a job must leave out, if their own agents find them unfit, and until they are fit again."""

    kind = ActionKind.NODE_TAINT

    def __init__(self, api: Api, unfit_nodes: Callable[[], set[str]]) -> None:
        self._api, self._unfit_nodes = api, unfit_nodes
        self._one_at_a_time = asyncio.Lock()
        self._removals: dict[str, asyncio.Task[None]] = {}

    def applies(self, record: IncidentRecord, job: JobAttempt | None) -> bool:
        return bool(self._unfit_nodes().intersection(record.faulty_nodes))

    async def apply(self, record: IncidentRecord, job: JobAttempt | None) -> Result:
        results = []
        for node in sorted(self._unfit_nodes().intersection(record.faulty_nodes)):
            try:
                await self._set(node, True)
                results.append(Result(Outcome.DONE, f"{node} has the taint {TAINT['key']}."))
            except ApiError as error:
                results.append(Result(Outcome.FAILED, f"{node} is not tainted: {error}."))
        return Result.of_all(results)

    def on_node(self, node: str, fitness: Fitness, was_unfit: bool) -> None:
        # Whatever it was before: it may have been tainted by an earlier coordinator.
        if fitness.is_fit and node not in self._removals:
            self._removals[node] = asyncio.create_task(self._remove(node))

    async def _remove(self, node: str) -> None:
        try:
            async with self._one_at_a_time:
                if node not in self._unfit_nodes():
                    await self._set(node, False)
        except ApiError as error:
            if error.status != _NOT_FOUND:
                log.warning("cannot remove the taint %s from %s, if it has it: %s", TAINT["key"], node, error)
        finally:
            del self._removals[node]

    async def _set(self, node: str, is_wanted: bool) -> None:
        """The list of taints is replaced as a whole, so the patch names the version that it has read."""
        path = f"/api/v1/nodes/{quote(node, safe='')}"
        for delay_s in (*RETRY_AFTER_S, None):
            found = await _patch(self._api, path, {})  # an empty patch returns the Node, and needs no further right
            taints = found.get("spec", {}).get("taints") or []
            others = [each for each in taints if each.get("key") != TAINT["key"]]
            if (others != taints) == is_wanted:
                return
            version = {"resourceVersion": found["metadata"]["resourceVersion"]}
            change = {"metadata": version, "spec": {"taints": [*others, TAINT] if is_wanted else others}}
            try:
                await self._api.call("PATCH", path, change, STRATEGIC_MERGE)
                return
            except ApiError as error:
                if delay_s is None or not (error.is_temporary or error.status == _CONFLICT):
                    raise
            await asyncio.sleep(delay_s)


def _pods(job: JobAttempt | None) -> set[Workload]:
    return {x.identity.workload for x in job.ranks.values() if x.identity.workload} if job else set()


async def _patch(api: Api, path: str, change: Object) -> Object:
    for delay_s in RETRY_AFTER_S:
        try:
            return await api.call("PATCH", path, change, STRATEGIC_MERGE)
        except ApiError as error:
            if not error.is_temporary:
                raise
        await asyncio.sleep(delay_s)
    return await api.call("PATCH", path, change, STRATEGIC_MERGE)
