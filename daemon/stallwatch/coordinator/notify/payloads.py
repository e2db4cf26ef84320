"""The bodies that the webhook posts. They hold no source code, which can be read only through the link."""

from html import escape
from urllib.parse import quote

from stallwatch.coordinator.notify.delivery_log import ACTION, RESOLVED, WebhookEvent
from stallwatch.incidents.record import CulpritRecord, IncidentRecord, Status
from stallwatch.model.fitness import Fitness
from stallwatch.model.incident import FORMAT, Document
from stallwatch.model.text import printable
from stallwatch.report.terminal import action_advice, action_text

MAX_CULPRITS = 64
MAX_SLACK_CULPRITS = 4
_FACTS = ("id", "job", "job_id", "namespace", "world_size", "cause", "reason", "proven", "undecided", "summary")
_RECOVERY = ("fingerprint", "action", "action_reason", "series", "attempt", "previous_incident")
_TIMES = ("began_at", "detected_at", "timeout_left_s")


def key(event: WebhookEvent, record: IncidentRecord) -> str:
    """The same for every try at one event, so that a receiver can drop a repeat."""
    return f"{record.id}-{event}"


def generic(event: WebhookEvent, record: IncidentRecord, link: str | None, folder: str) -> Document:
    stored, is_resolved = record.with_changes(culprits=record.culprits[:MAX_CULPRITS]).to_json(), event.kind == RESOLVED
    return {
        "format": FORMAT,
        "event": event.kind,
        "key": key(event, record),
        "revision": len(record.revisions),
        **{name: stored.get(name) for name in (*_FACTS, *_RECOVERY, *_TIMES, "culprits")},
        **{name: stored.get(name, []) for name in ("faulty_nodes", "actions")},
        "status": (Status.RESOLVED if is_resolved else Status.OPEN).value,
        "resolved_at": stored.get("resolved_at") if is_resolved else None,
        "link": link,
        "folder": folder,
    }


def for_slack(event: WebhookEvent, record: IncidentRecord, link: str | None, folder: str) -> Document:
    if event.kind == RESOLVED:
        title, lines = f"Job {record.job} is moving again", [f"Resolved: {record.summary}"]
    elif event.kind == ACTION and record.ending:
        title = f"Job {record.job}: {record.ending.action} ({event.outcome})"
        lines = [action_text(record, each).removeprefix("stallwatch: ") for each in record.actions]
    else:
        title = f"Job {record.job} {'cannot continue' if record.proven else 'is not moving'} ({record.cause})"
        role = "Candidate" if record.undecided else "Culprit"
        lines = [record.summary, *(f"{role}: {_culprit(each)}" for each in record.culprits[:MAX_SLACK_CULPRITS])]
        lines += [f"This replaces the earlier verdict: {each.summary}" for each in record.revisions[-1:]]
        lines += [f"Action: {action_advice(record)}"] if record.action else []
    if not link:
        lines.append(f"Evidence: {folder}")
    return _slack_message(title, lines, link, f"Incident {record.id}")


def node_key(node: str, fitness: Fitness, changed_at: float) -> str:
    """As `key`. A coordinator that is restarted posts an unfit node again, with the same key."""
    since = max((fault.since for fault in fitness.faults), default=changed_at)
    return f"{quote(node, safe='')}-{'unfit' if fitness.faults else 'fit'}-{since:.3f}"


def generic_node(node: str, fitness: Fitness, event_key: str, link: str | None) -> Document:
    event = "node_unfit" if fitness.faults else "node_fit"
    return {"format": FORMAT, "event": event, "key": event_key, **fitness.to_json(node), "link": link}


def node_for_slack(node: str, fitness: Fitness, event_key: str, link: str | None) -> Document:
    title = f"Node {node} is {'not fit to run jobs' if fitness.faults else 'fit again'}"
    return _slack_message(title, [fitness.summary], link, "Nodes")


def _slack_message(title: str, lines: list[str], link: str | None, label: str) -> Document:
    # A job chooses its own name, so its words go into plain_text, where they cannot mention or link.
    text = "\n".join(printable(line, 450) for line in lines)[:3000]
    blocks = [
        {"type": "header", "text": {"type": "plain_text", "text": printable(title)[:150], "emoji": False}},
        {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}},
    ]
    if link:
        target = f"<{_escaped(link).replace('|', '%7C')}|{label}>"
        blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": target}})
    fallback = _escaped(f"{title}. {lines[0]}") + (f" {_escaped(link)}" if link else "")
    return {"text": fallback, "mrkdwn": False, "unfurl_links": False, "blocks": blocks}


FORMATS = {"json": generic, "slack": for_slack}  # by the setting webhook_format
NODE_FORMATS = {"json": generic_node, "slack": node_for_slack}


def _culprit(culprit: CulpritRecord) -> str:
    where = culprit.pod or culprit.host
    near = "near " if culprit.approximate else ""
    place = f", {near}{culprit.file}:{culprit.line} in {culprit.function}" if culprit.file else ""
    return f"rank {culprit.rank}{f' on {where}' if where else ''}{place}"


def _escaped(text: str) -> str:
    return escape(printable(text), quote=False)
