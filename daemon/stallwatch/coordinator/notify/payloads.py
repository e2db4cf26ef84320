"""The bodies that the webhook posts. They hold no source code: that stays behind the link and its token."""

from html import escape

from stallwatch.model.incident import FORMAT, RESOLVED, Document
from stallwatch.model.text import printable

MAX_CULPRITS = 64
MAX_SLACK_CULPRITS = 4
_FACTS = ("id", "job", "job_id", "namespace", "world_size", "cause", "reason", "proven", "undecided", "summary")
_TIMES = ("began_at", "detected_at", "timeout_left_s")


def key(event: str, document: Document) -> str:
    """The same for every attempt at one announcement."""
    return f"{document['id']}-{event}"


def generic(event: str, document: Document, link: str | None, folder: str) -> Document:
    return {
        "format": FORMAT,
        "event": event,
        "key": key(event, document),
        **{name: document.get(name) for name in (*_FACTS, *_TIMES)},
        "status": RESOLVED if event == RESOLVED else "open",
        "resolved_at": document.get("resolved_at") if event == RESOLVED else None,
        "culprits": document["culprits"][:MAX_CULPRITS],
        "link": link,
        "folder": folder,
    }


def for_slack(event: str, document: Document, link: str | None, folder: str) -> Document:
    if event == RESOLVED:
        title = f"Job {document['job']} is moving again"
        lines = [f"Resolved: {document.get('summary')}"]
    else:
        state = "cannot continue" if document.get("proven") else "is not moving"
        title = f"Job {document['job']} {state} ({document.get('cause')})"
        role = "Candidate" if document.get("undecided") else "Culprit"
        lines = [str(document.get("summary"))]
        lines += [f"{role}: {_culprit(each)}" for each in document["culprits"][:MAX_SLACK_CULPRITS]]
    if not link:
        lines.append(f"Evidence: {folder}")
    # A job chooses its own name, so its words go into plain_text, where they cannot mention or link.
    text = "\n".join(printable(line, 450) for line in lines)[:3000]
    blocks = [
        {"type": "header", "text": {"type": "plain_text", "text": printable(title)[:150], "emoji": False}},
        {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}},
    ]
    if link:
        target = f"<{_escaped(link).replace('|', '%7C')}|Incident {document['id']}>"
        blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": target}})
    fallback = _escaped(f"{title}. {lines[0]}") + (f" {_escaped(link)}" if link else "")
    return {"text": fallback, "mrkdwn": False, "unfurl_links": False, "blocks": blocks}


def _culprit(culprit: Document) -> str:
    where = culprit.get("pod") or culprit.get("host")
    near = "near " if culprit.get("approximate") else ""
    place = f", {near}{culprit['file']}:{culprit['line']} in {culprit['function']}" if culprit.get("file") else ""
    return f"rank {culprit['rank']}{f' on {where}' if where else ''}{place}"


def _escaped(text: str) -> str:
    return escape(printable(text), quote=False)
