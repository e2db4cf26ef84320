"""The bodies for Alertmanager's `/api/v2/alerts`.

Alertmanager knows an alert by its labels, so those hold only what a new verdict cannot change. It ends an alert that
is not posted again in time, which also covers a job that ends while it hangs, and a coordinator that dies.
"""

import time

from stallwatch.coordinator.notify.delivery_log import RESOLVED, WebhookEvent
from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.fitness import Fitness
from stallwatch.model.incident import Document, timestamp
from stallwatch.model.text import printable
from stallwatch.report.terminal import action_advice

REPEAT_S = 60.0
LIFETIME_S = 300.0  # longer than a usual `group_wait`, so that a job which crashes at once still pages
MAX_CULPRITS = 4


def for_incident(event: WebhookEvent, record: IncidentRecord, link: str | None, folder: str) -> list[Document]:
    labels = {
        "alertname": "StallwatchIncident",
        "incident": record.id,
        "job_name": record.job,
        "job_id": record.job_id,
        "job_namespace": record.namespace,
        "namespace": record.namespace,
        "workload": record.workload,
    }
    state = "cannot continue" if record.proven else "has stopped"
    culprits = (f"rank {x.rank} on {x.pod or x.host}" for x in record.culprits[:MAX_CULPRITS])
    annotations = {
        "summary": f"Job {record.job} {state} ({record.cause})",
        "description": record.summary,
        "candidates" if record.undecided else "culprits": ", ".join(culprits),
        "action": action_advice(record) if record.action else "",
        "evidence": link or folder,
    }
    return [_alert(labels, annotations, link, is_over=event.kind == RESOLVED)]


def for_node(node: str, fitness: Fitness, event_key: str, link: str | None) -> list[Document]:
    annotations = {"summary": f"Node {node} is not fit to run jobs", "description": fitness.summary}
    return [_alert({"alertname": "StallwatchNodeUnfit", "instance": node}, annotations, link, not fitness.faults)]


def _alert(labels: Document, annotations: Document, link: str | None, is_over: bool) -> Document:
    now = time.time()
    return {
        "labels": {name: printable(x) for name, x in {**labels, "severity": "critical"}.items() if x},
        "annotations": {name: printable(text, 1000) for name, text in annotations.items() if text},
        # With a start in the past, an end of now is valid. Alertmanager keeps the earliest start.
        "startsAt": timestamp(now - 1),
        "endsAt": timestamp(now if is_over else now + LIFETIME_S),
        **({"generatorURL": link} if link else {}),
    }
