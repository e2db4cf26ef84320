"""Writes an incident as an Event on each culprit's pod, and on the workload, which outlives its pods."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Sequence
from urllib.parse import quote

from stallwatch.coordinator.notify.listener import Listener
from stallwatch.incidents.record import CulpritRecord, IncidentRecord
from stallwatch.model.cluster import ObjectReference, Workload
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import printable
from stallwatch.schedulers.kubernetes.api import Api, ApiError, Object, now

log = logging.getLogger(__name__)

MAX_PODS = 8  # for one incident
MAX_PENDING = 256
MAX_MESSAGE_BYTES = 1024
RETRY_AFTER_S = (1.0, 2.0, 5.0, 15.0, 30.0, *(60.0,) * 14)


class EventWriter(Listener):
    """The listener that writes Kubernetes Events.

    A verdict that names no culprit is written on the pod that `first_pod` returns for the job's id.
    """

    def __init__(
        self, api: Api, first_pod: Callable[[str], Workload | None], retry_after_s: Sequence[float] = RETRY_AFTER_S
    ) -> None:
        self._api, self._first_pod, self._retry_after_s = api, first_pod, retry_after_s
        self.pending: set[asyncio.Task[None]] = set()

    def on_incident(self, record: IncidentRecord) -> None:
        head = f"Job {record.job}, incident {record.id} ({record.cause}{', new verdict' if record.revisions else ''})."
        for pod, culprits in self._pods(record):
            message = f"{head} {_blame(record, culprits)} {record.summary}"
            self._send(record, pod.namespace, _reference(pod), "Warning", "TrainingIncident", message)
        message = " ".join(filter(None, [head, _blame_of_all(record), record.summary]))
        self._send_to_owner(record, "Warning", "TrainingIncident", message)

    def on_resolved(self, record: IncidentRecord) -> None:
        message = f"Job {record.job} is moving again; incident {record.id} is resolved."
        for pod, _ in self._pods(record):
            self._send(record, pod.namespace, _reference(pod), "Normal", "TrainingResumed", message)
        self._send_to_owner(record, "Normal", "TrainingResumed", message)

    def _send_to_owner(self, record: IncidentRecord, kind: str, reason: str, message: str) -> None:
        if (pod := self._first_pod(record.job_id or "")) and pod.owner_reference:
            self._send(record, pod.namespace, pod.owner_reference, kind, reason, message)

    def _pods(self, record: IncidentRecord) -> list[tuple[Workload, list[CulpritRecord]]]:
        pods: dict[Workload, list[CulpritRecord]] = {}
        for culprit in record.culprits:
            if culprit.pod and record.namespace:
                pods.setdefault(Workload(record.namespace, culprit.pod, culprit.pod_uid or ""), []).append(culprit)
        if not pods and (any_pod := self._first_pod(record.job_id or "")):
            pods[any_pod] = []
        return list(pods.items())[:MAX_PODS]

    def _send(
        self, record: IncidentRecord, namespace: str, target: ObjectReference, kind: str, reason: str, message: str
    ) -> None:
        if len(self.pending) >= MAX_PENDING:
            log.warning("no Event for incident %s: %d are waiting for the API server", record.id, MAX_PENDING)
            return
        # The same name on every try, so that a lost reply makes no second Event.
        mark = hashlib.sha256(ascii((record.id, len(record.revisions), target, reason)).encode()).hexdigest()[:16]
        event = {
            "metadata": {"name": f"{target.name[:200].rstrip('.-')}.{mark}"},
            "involvedObject": {
                "apiVersion": target.api_version,
                "kind": target.kind,
                "namespace": namespace,
                "name": target.name,
                "uid": target.uid,
            },
            "type": kind,
            "reason": reason,
            "message": printable(message).encode()[:MAX_MESSAGE_BYTES].decode(errors="ignore"),
            "source": {"component": "stallwatch"},
            "firstTimestamp": now(),
            "lastTimestamp": now(),
            "count": 1,
        }
        task = asyncio.create_task(self._deliver(record.id, namespace, event))
        self.pending.add(task)
        task.add_done_callback(self.pending.discard)

    async def _deliver(self, incident: str, namespace: str, event: Object) -> None:
        for delay_s in (*self._retry_after_s, None):
            try:
                await self._api.call("POST", f"/api/v1/namespaces/{quote(namespace, safe='')}/events", event)
                return
            except ApiError as error:
                if error.status == 409:
                    return
                if delay_s is None or not error.is_temporary:
                    log.warning("no Event for incident %s: %s", incident, error)
                    return
            await asyncio.sleep(delay_s)


def _reference(pod: Workload) -> ObjectReference:
    return ObjectReference("v1", "Pod", pod.pod, pod.pod_uid)


def _blame_of_all(record: IncidentRecord) -> str:
    pods = list(dict.fromkeys(culprit.pod for culprit in record.culprits if culprit.pod))
    where = f"pod {pods[0]}" if len(pods) == 1 else f"{len(pods)} pods"
    return _blame(record, list(record.culprits), printable(where, 200)) if pods else ""


def _blame(record: IncidentRecord, culprits: list[CulpritRecord], where: str = "this pod") -> str:
    if not culprits:
        return "This pod is part of the job, and is not known to be at fault."
    places: dict[str, list[int]] = {}
    for each in culprits:
        nearness = "near" if each.approximate else "at"
        place = f", {nearness} {each.file}:{each.line} in {each.function}" if each.file else ""
        places.setdefault(printable(place, 200), []).append(each.rank)
    named = "; ".join(name_ranks(ranks) + place for place, ranks in places.items())
    return f"{'Suspect' if record.undecided else 'Culprit'} in {where}: {printable(named, 500)}."
