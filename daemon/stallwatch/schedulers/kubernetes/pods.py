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
from stallwatch.model.owner import owner_name
from stallwatch.model.text import printable
from stallwatch.schedulers.kubernetes.api import Api, ApiError, Object

FIRST_GAP_S, MAX_GAP_S = 1.0, 30.0  # the pause between two pod lists, which doubles while they lack the pod
REFUSAL_SHOWS_S = 10.0  # how long the metric shows a refusal; a refused hook tries again every second
TEAM_LABEL = "stallwatch.io/team"
_METADATA_ONLY = {"Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"}
# 'pod<uid>' from the cgroupfs driver, 'kubepods-burstable-pod<uid with underscores>.slice' from systemd's.
_POD = re.compile(r"[/-]pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})(?=[/.:]|$)", re.MULTILINE)
_OUTER_OWNERS = {"jobset.sigs.k8s.io/jobset-name": "JobSet", "leaderworkerset.sigs.k8s.io/name": "LeaderWorkerSet"}


def pod_uid(cgroup: str) -> str | None:
    """The pod UID in a process's cgroup paths. It takes the outermost, because a container can forge names below it."""
    found = _POD.search(cgroup)
    return found[1].replace("_", "-") if found else None


def workload_of(metadata: Object) -> Workload:
    team = owner_name((metadata.get("labels") or {}).get(TEAM_LABEL, ""))
    return Workload(metadata["namespace"], metadata["name"], metadata["uid"], printable(_owner(metadata), 320), team)


def _owner(metadata: Object) -> str:
    """The workload that the user created, such as `JobSet/sft`.

    It is taken from the pod's own labels and owner. Reading the owner's owner would need more permissions.
    """
    labels = metadata.get("labels") or {}
    for label, kind in _OUTER_OWNERS.items():
        if labels.get(label):
            return f"{kind}/{labels[label]}"
    for owner in metadata.get("ownerReferences") or ():
        if owner.get("controller"):
            suffix = f"-{labels.get('pod-template-hash')}"
            if owner["kind"] == "ReplicaSet" and owner["name"].endswith(suffix):
                return f"Deployment/{owner['name'].removesuffix(suffix)}"
            return f"{owner['kind']}/{owner['name']}"
    return ""


class PodDirectory(Extension):
    """A cache of this node's pods. It lists them again only when a rank comes from an unknown pod.

    A rank whose pod cannot be looked up is refused, and its hook tries again later. The namespace is part of a job's
    id, so trusting the rank's own claim could split its job in two, or let it join another tenant's job.
    """

    name = "kubernetes_pods"

    def __init__(self, api: Api, node: str, clock: Callable[[], float]) -> None:
        self._api, self._node, self._clock = api, node, clock
        self._pods: dict[str, Workload] = {}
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
            return self._pods[uid]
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
