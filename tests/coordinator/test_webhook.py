import asyncio
import json
import time

import pytest

from stallwatch.coordinator.notify import payloads
from stallwatch.coordinator.notify.delivery_log import WebhookEvent
from stallwatch.coordinator.notify.webhook import Webhook
from stallwatch.incidents.files import INCIDENTS, PENDING, Store, new_id
from stallwatch.incidents.record import IncidentRecord, Status, now
from stallwatch.model.incident import timestamp
from tests.cluster.receiver import Receiver
from tests.scenarios.harness import PATIENCE_S
from tests.support.coordinator import in_loop, until


def incident(store=None, file="incident.json", age_s=0, **facts):
    at = time.time() - age_s
    culprit = {"rank": 3, "host": "node-1", "file": "/srv/train.py", "line": 7, "function": "step"}
    quote = {"claim": "", "text": "source", "file": "/srv/train.py", "line": 7}
    document = {"id": new_id(at), "job": "sft", "status": "open", "cause": "stalled", "summary": "Rank 3 has not come."}
    document |= {"culprits": [culprit], "detected_at": timestamp(at), "quotes": [quote]}
    document |= {"world_size": 4, "reason": "unknown", "proven": False, **facts}
    record = IncidentRecord.from_json(document)
    if store:
        store.write_record(INCIDENTS, record, file)
    return record


def resolved(record):
    return record.with_changes(status=Status.RESOLVED, resolved_at=now())


async def started(receiver, store, owns_folder=True, style="json"):
    webhook = Webhook(receiver.url, style, store, lambda: "https://pages.test", first_retry_s=0.02)
    await webhook.load(owns_folder)
    webhook.start()
    return webhook


@in_loop
async def test_it_retries_keeps_the_order_and_follows_no_redirect(tmp_path, caplog):
    store = Store(tmp_path)
    with Receiver() as receiver:
        receiver.statuses = [500, 429, 307]
        webhook, record = await started(receiver, store), incident(store)
        webhook.on_incident(record)
        webhook.on_resolved(resolved(record))
        await webhook.close(PATIENCE_S)
    name = record.id
    assert receiver.attempts == [*[("/secret", f"{name}-opened")] * 4, ("/secret", f"{name}-resolved")]
    assert [(x["event"], x["status"]) for x in receiver.taken] == [("opened", "open"), ("resolved", "resolved")]
    assert all(x["summary"] == record.summary for x in receiver.taken)
    assert receiver.taken[0]["link"] == f"https://pages.test/incidents/{name}"
    assert "source" not in json.dumps(receiver.taken)
    assert "status 500" in caplog.text and "secret" not in caplog.text


@in_loop
async def test_a_restart_delivers_what_is_owed_and_nothing_else(tmp_path):
    store = Store(tmp_path)
    incident(store, job="from before the webhook")
    with Receiver() as receiver:
        first = await started(receiver, store)
        done, half = incident(store, job="done"), incident(store, job="half")
        for record in (done, half):
            first.on_incident(record)
        await first.close(PATIENCE_S)
        receiver.status = 503
        for record in (incident(store, job="refused"), incident(store, job="stale", age_s=90_000)):
            first.on_incident(record)
        await until(lambda: len({key for _, key in receiver.attempts}) == 4)
        await first.close(0)
        await until(lambda: not next(first.collect()).samples[0].value)
    store.write_record(INCIDENTS, resolved(half))
    incident(store, PENDING, job="only journalled")
    with Receiver() as receiver:
        for _ in range(2):
            await (await started(receiver, store)).close(PATIENCE_S)
    owed = [("half", "resolved"), ("only journalled", "opened"), ("refused", "opened")]
    assert sorted((body["job"], body["event"]) for body in receiver.taken) == owed


@in_loop
async def test_two_runs_that_share_a_folder_announce_once(tmp_path):
    store = Store(tmp_path)
    with Receiver() as receiver:
        receiver.status = 503
        first = await started(receiver, store, owns_folder=False)
        first.on_incident(incident(store))
        await until(lambda: receiver.attempts)
        await (await started(receiver, store, owns_folder=False)).close(PATIENCE_S)
        receiver.status = 200
        await first.close(PATIENCE_S)
    assert receiver.events == ["opened"]


@in_loop
async def test_a_disk_that_takes_nothing_costs_no_announcement(tmp_path):
    (tmp_path / "file").touch()
    with Receiver() as receiver:
        webhook, record = await started(receiver, Store(tmp_path / "file"), style="slack"), incident()
        webhook.on_incident(record)
        await webhook.close(PATIENCE_S)
        webhook.on_resolved(resolved(record))
        await webhook.close(PATIENCE_S)
    assert [body["text"].split(".")[0] for body in receiver.taken] == [
        "Job sft is not moving (stalled)",
        "Job sft is moving again",
    ]


def test_a_job_cannot_mention_or_link_in_slack():
    text = "<!channel> <https://x.test|click> " * 200
    record = incident(job=text, summary=text)
    body = payloads.for_slack(WebhookEvent("opened"), record, "https://pages.test/incidents/1", "/state")
    header, section, link = (block["text"] for block in body["blocks"])
    assert "<" not in body["text"]
    assert (header["type"], section["type"]) == ("plain_text", "plain_text")
    assert len(header["text"]) <= 150 and len(section["text"]) <= 3000
    assert "rank 3 on node-1, /srv/train.py:7 in step" in section["text"]
    assert link["text"] == f"<https://pages.test/incidents/1|Incident {record.id}>"


def test_slack_marks_a_line_that_is_only_nearby():
    record = incident()
    record = record.with_changes(culprits=(record.culprits[0].with_changes(approximate=True),))
    section = payloads.for_slack(WebhookEvent("opened"), record, None, "/state")["blocks"][1]["text"]["text"]
    assert "rank 3 on node-1, near /srv/train.py:7 in step" in section


@in_loop
async def test_a_revised_verdict_is_opened_again_under_a_new_key_and_only_once(tmp_path):
    store = Store(tmp_path)
    with Receiver() as receiver:
        webhook, stall = await started(receiver, store), incident(store)
        webhook.on_incident(stall)
        await webhook.close(PATIENCE_S)
        store.write_record(INCIDENTS, stall.with_verdict_of(incident(cause="mismatch", proven=True)))
        for _ in range(2):
            await (await started(receiver, store)).close(PATIENCE_S)
    assert [(x["event"], x["key"], x["revision"], x["cause"]) for x in receiver.taken] == [
        ("opened", f"{stall.id}-opened", 0, "stalled"),
        ("opened", f"{stall.id}-opened-1", 1, "mismatch"),
    ]


@pytest.mark.parametrize(("style", "status", "tries"), [("slack", 404, 1), ("json", 410, 1), ("json", 404, 2)])
def test_a_final_refusal_is_not_retried_but_shown_and_still_owed(tmp_path, caplog, style, status, tries):
    async def post(record=None):
        webhook = await started(receiver, store, style=style)
        if record:
            webhook.on_incident(record)
        await webhook.close(10 * PATIENCE_S)
        return {metric.name: metric.samples[0].value for metric in webhook.collect()}["stallwatch_webhook_up"]

    store = Store(tmp_path)
    with Receiver() as receiver:
        receiver.statuses, receiver.reason = [status], b"no_service at /secret"
        assert asyncio.run(post(incident(store))) == tries - 1
        assert len(receiver.attempts) == tries
        assert asyncio.run(post()) == 1  # the next start, with a URL that works
    assert len(receiver.taken) == 1
    assert "no_service" in caplog.text and "secret" not in caplog.text
