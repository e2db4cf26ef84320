"""Finds the pod in which a process runs. Its cgroup gives the pod's UID, and the API server gives the rest."""

import asyncio
import math
import re
from collections.abc import Callable, Iterator
from urllib.parse import urlencode

from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from stallwatch.agent.extension import Extension
from stallwatch.agent.identity import Refused
from stallwatch.model.cluster import Workload
from stallwatch.schedulers.kubernetes.api import Api, ApiError
from stallwatch.schedulers.kubernetes.owners import OuterOwners, workload_of

FIRST_GAP_S, MAX_GAP_S = 1.0, 30.0  # the pause between two pod lists, which doubles while they lack the pod
REFUSAL_SHOWS_S = 10.0  # how long the metric shows a refusal; a refused hook tries again every second
_METADATA_ONLY = {"Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"}
# 'pod<uid>' from the cgroupfs driver, 'kubepods-burstable-pod<uid with underscores>.slice' from systemd's.
_POD = re.compile(r"[/-]pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})(?=[/.:]|$)", re.MULTILINE)


def pod_uid(cgroup: str) -> str | None:
    """The pod UID in a process's cgroup paths. It takes the outermost, because a container can forge names below it."""
    found = _POD.search(cgroup)
    return found[1].replace("_", "-") if found else None


class PodDirectory(Extension):
    """A cache of this node's pods. It lists them again only when a rank comes from an unknown pod.

    A rank whose pod cannot be looked up is refused, and its hook tries again later. The namespace is part of a job's
    id, so trusting the rank's own claim could split its job in two, or let it join another tenant's job.
    """

    name = "kubernetes_pods"

    def __init__(self, api: Api, node: str, clock: Callable[[], float]) -> None:
        self._api, self._node, self._clock = api, node, clock
        self._pods: dict[str, Workload] = {}
        self._outer_owners = OuterOwners(api)
        self._listing = asyncio.Lock()
        self._listed_at = self._refused_at = -math.inf
        self._gap_s = FIRST_GAP_S
        self._missed: set[str] = set()
        self._problem = ""

    async def find(self, cgroup: str) -> Workload | None:
        """The pod with that cgroup, or None for a process outside any pod. Raises Refused if the pod is not known."""
        uid = pod_uid(cgroup)
        if uid is None:
            return None
        if uid not in self._pods:
            async with self._listing:
                gap_s = self._gap_s if self._problem or uid in self._missed else FIRST_GAP_S
                if uid not in self._pods and self._clock() - self._listed_at >= gap_s:
                    await self._list(uid)
        if uid in self._pods:
            return await self._outer_owners.completed(self._pods[uid])
        self._refused_at = self._clock()
        why = self._problem or f"the API server lists no such pod on node {self._node}"
        raise Refused(f"its pod is not known yet, so it is unwatched for now: {why}")

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "stallwatch_agent_pod_lookup_success",
            "On Kubernetes: 0 while ranks are not watched because the agent cannot look up their pod, otherwise 1.",
            self._clock() - self._refused_at > REFUSAL_SHOWS_S,
        )

    async def _list(self, wanted: str) -> None:
        # Version 0 is served from the API server's cache, which is indexed by node.
        query = urlencode({"fieldSelector": f"spec.nodeName={self._node}", "resourceVersion": "0"})
        try:
            listed = await self._api.call("GET", f"/api/v1/pods?{query}", headers=_METADATA_ONLY)
            pods = [workload_of(item["metadata"]) for item in listed["items"] or ()]
        except ApiError as error:
            self._problem = str(error)
        except (LookupError, TypeError, AttributeError):
            self._problem = "the API server's reply is not a list of pods"
        else:
            self._pods, self._problem = {pod.pod_uid: pod for pod in pods}, ""
        self._listed_at = self._clock()
        is_found = wanted in self._pods
        self._gap_s = FIRST_GAP_S if is_found else min(2 * self._gap_s, MAX_GAP_S)
        if not is_found and not self._problem:
            self._missed = {*list(self._missed)[:255], wanted}
