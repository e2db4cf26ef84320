"""Finds the workload that a pod belongs to: the object that the user created, such as `TrainJob/sft`."""

import asyncio
import logging
from dataclasses import replace
from urllib.parse import quote

from stallwatch.model.cluster import ObjectReference, Workload
from stallwatch.model.owner import owner_name
from stallwatch.model.text import printable
from stallwatch.schedulers.kubernetes.api import Api, ApiError, Object

log = logging.getLogger(__name__)

MAX_REMEMBERED = 1024
TEAM_LABEL = "stallwatch.io/team"
_METADATA_ONLY = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"}
_OWNER_LABELS = {"jobset.sigs.k8s.io/jobset-name": "JobSet", "leaderworkerset.sigs.k8s.io/name": "LeaderWorkerSet"}
_VOLCANO = "batch.volcano.sh/"  # its kind is Job too
# Kinds that another workload may have made: their API version and resource, and the kind of that workload.
_INNER_KINDS = {
    "JobSet": ("jobset.x-k8s.io/v1alpha2", "jobsets", "TrainJob"),
    "RayCluster": ("ray.io/v1", "rayclusters", "RayJob"),
}


def workload_of(metadata: Object) -> Workload:
    """What a pod's own labels and owner say."""
    labels, controller = metadata.get("labels") or {}, _controller(metadata)
    team = owner_name(labels.get(TEAM_LABEL, ""))
    pod = Workload(metadata["namespace"], metadata["name"], metadata["uid"], team=team)
    for label, kind in _OWNER_LABELS.items():
        if labels.get(label):
            return replace(pod, owner=printable(f"{kind}/{labels[label]}", 320))
    if controller is None:
        return pod
    suffix = f"-{labels.get('pod-template-hash')}"
    if controller.kind == "ReplicaSet" and controller.name.endswith(suffix):
        return replace(pod, owner=printable(f"Deployment/{controller.name.removesuffix(suffix)}", 320))
    return _owned_by(pod, controller)


def _controller(metadata: Object) -> ObjectReference | None:
    for owner in metadata.get("ownerReferences") or ():
        if owner.get("controller"):
            return ObjectReference(owner.get("apiVersion", ""), owner["kind"], owner["name"], owner.get("uid", ""))
    return None


def _owned_by(pod: Workload, owner: ObjectReference) -> Workload:
    kind = "VolcanoJob" if owner.api_version.startswith(_VOLCANO) else owner.kind
    return replace(pod, owner=printable(f"{kind}/{owner.name}", 320), owner_reference=owner)


class OuterOwners:
    """Asks the API server who owns a pod's JobSet or RayCluster, once for each pod.

    If that fails, the pod keeps the inner owner. A name is no reason to leave a rank unwatched.
    """

    def __init__(self, api: Api) -> None:
        self._api = api
        self._lookups: dict[str, asyncio.Task[Workload]] = {}

    async def completed(self, pod: Workload) -> Workload:
        if pod.owner.partition("/")[0] not in _INNER_KINDS:
            return pod
        if pod.pod_uid not in self._lookups:
            if len(self._lookups) >= MAX_REMEMBERED:
                del self._lookups[next(iter(self._lookups))]
            self._lookups[pod.pod_uid] = asyncio.create_task(self._look_up(pod))
        return await asyncio.shield(self._lookups[pod.pod_uid])

    async def _look_up(self, pod: Workload) -> Workload:
        kind, _, name = pod.owner.partition("/")
        api_version, resource, outer_kind = _INNER_KINDS[kind]
        path = f"/apis/{api_version}/namespaces/{quote(pod.namespace, safe='')}/{resource}/{quote(name, safe='')}"
        try:
            metadata = (await self._api.call("GET", path, headers=_METADATA_ONLY))["metadata"]
            inner, outer = ObjectReference(api_version, kind, name, metadata["uid"]), _controller(metadata)
        except (ApiError, LookupError, TypeError, AttributeError) as error:
            log.warning("cannot tell whether %s belongs to a %s: %s", pod.owner, outer_kind, error)
            return pod
        return _owned_by(pod, outer if outer and outer.kind == outer_kind else inner)
