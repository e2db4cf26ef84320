"""Writes an incident as an Event on each culprit's pod, where `kubectl describe` shows it."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Sequence
from urllib.parse import quote

from stallwatch.coordinator.incidents import Listener
from stallwatch.model.cluster import Workload
from stallwatch.model.incident import Document
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import printable
from stallwatch.schedulers.kubernetes.api import Api, ApiError, Object, now

log = logging.getLogger(__name__)

MAX_PODS = 8  # for one incident
MAX_PENDING = 256
MAX_MESSAGE_BYTES = 1024
RETRY_AFTER_S = (1.0, 2.0, 5.0, 15.0, 30.0, *(60.0,) * 14)


class EventWriter(Listener):
    def __init__(
        self, api: Api, first_pod: Callable[[str], Workload | None], retry_after_s: Sequence[float] = RETRY_AFTER_S
    ) -> None:
        """`first_pod` gives a pod of the job with that id, for a verdict that names no culprit."""
        self._api, self._first_pod, self._retry_after_s = api, first_pod, retry_after_s
        self.pending: set[asyncio.Task[None]] = set()

    def on_incident(self, document: Document) -> None:
        for pod, culprits in self._pods(document):
            head = f"Job {document['job']}, incident {document['id']} ({document['cause']})."
            message = f"{head} {_blame(document, culprits)} {document['summary']}"
            self._send(document["id"], pod, "Warning", "TrainingIncident", message)

    def on_resolved(self, document: Document) -> None:
        for pod, _ in self._pods(document):
            message = f"Job {document['job']} is moving again; incident {document['id']} is resolved."
            self._send(document["id"], pod, "Normal", "TrainingResumed", message)

    def _pods(self, document: Document) -> list[tuple[Workload, list[Document]]]:
        pods: dict[Workload, list[Document]] = {}
        for culprit in document["culprits"]:
            if culprit.get("pod") and document.get("namespace"):
                pod = Workload(document["namespace"], culprit["pod"], culprit.get("pod_uid") or "")
                pods.setdefault(pod, []).append(culprit)
        if not pods and (witness := self._first_pod(document["job_id"])):
            pods[witness] = []
        return list(pods.items())[:MAX_PODS]

    def _send(self, incident: str, pod: Workload, kind: str, reason: str, message: str) -> None:
        if len(self.pending) >= MAX_PENDING:
            log.warning("no Event for incident %s: %d are waiting for the API server", incident, MAX_PENDING)
            return
        # The same name on every try, so that a lost reply makes no second Event.
        mark = hashlib.sha256(ascii((incident, pod.pod, reason)).encode()).hexdigest()[:16]
        event = {
            "metadata": {"name": f"{pod.pod[:200].rstrip('.-')}.{mark}"},
            "involvedObject": {
                "apiVersion": "v1",
                "kind": "Pod",
                "namespace": pod.namespace,
                "name": pod.pod,
                "uid": pod.pod_uid,
            },
            "type": kind,
            "reason": reason,
            "message": printable(message).encode()[:MAX_MESSAGE_BYTES].decode(errors="ignore"),
            "source": {"component": "stallwatch"},
            "firstTimestamp": now(),
            "lastTimestamp": now(),
            "count": 1,
        }
        task = asyncio.create_task(self._deliver(incident, pod.namespace, event))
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


def _blame(document: Document, culprits: list[Document]) -> str:
    if not culprits:
        return "This pod is part of the job, and is not known to be at fault."
    places: dict[str, list[int]] = {}
    for each in culprits:
        nearness = "near" if each.get("approximate") else "at"
        place = f", {nearness} {each['file']}:{each['line']} in {each['function']}" if each.get("file") else ""
        places.setdefault(printable(place, 200), []).append(each["rank"])
    named = "; ".join(name_ranks(ranks) + place for place, ranks in places.items())
    return f"{'Suspect' if document.get('undecided') else 'Culprit'} in this pod: {printable(named, 500)}."
