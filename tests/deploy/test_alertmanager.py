"""The webhook's posts, straight to a real Alertmanager."""

import asyncio
import json

from stallwatch.coordinator.notify import alertmanager
from stallwatch.incidents.files import Store
from stallwatch.model.fitness import Fitness, NodeFault, Service
from tests.coordinator.test_webhook import incident, resolved, started
from tests.deploy.tools import program
from tests.scenarios import harness
from tests.support.coordinator import in_loop, until


class Alertmanager(harness.Started):
    def __init__(self, folder):
        self.address = f"127.0.0.1:{harness.free_port()}"
        self.url = f"http://{self.address}/api/v2/alerts"
        (folder / "config.json").write_text(json.dumps({"route": {"receiver": "a"}, "receivers": [{"name": "a"}]}))
        flags = {"config.file": folder / "config.json", "storage.path": folder, "cluster.listen-address": ""}
        flags["web.listen-address"] = self.address
        super().__init__([program("prometheus-alertmanager"), *(f"--{k}={v}" for k, v in flags.items())], folder, "am")

    def firing(self):
        alerts = json.loads(harness.get(self.address, "/api/v2/alerts") or "[]")
        return {alert["labels"]["alertname"]: alert for alert in alerts}


@in_loop
async def test_an_alert_fires_for_the_jobs_team_is_kept_alive_and_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(alertmanager, "REPEAT_S", 0.05)
    store, unfit = Store(tmp_path / "state"), Fitness(True, (NodeFault("xid_79", Service.REBOOT, "It is gone.", 1.0),))
    with Alertmanager(tmp_path) as receiver:
        webhook, record = await started(receiver, store, style="alertmanager"), incident(store, namespace="research")
        webhook.on_incident(record)
        webhook.on_node("node-1", unfit, was_unfit=False)
        await until(lambda: len(receiver.firing()) == 2)
        first = receiver.firing()["StallwatchIncident"]
        assert (first["labels"]["namespace"], first["annotations"]["culprits"]) == ("research", "rank 3 on node-1")
        assert first["generatorURL"] == f"https://pages.test/incidents/{record.id}"

        revised = record.with_changes(cause="exited")
        repeating = asyncio.create_task(webhook.keep_alerts_firing(lambda: [revised], {"node-1": unfit}))
        await until(lambda: "exited" in receiver.firing()["StallwatchIncident"]["annotations"]["summary"])
        repeating.cancel()
        again = receiver.firing()["StallwatchIncident"]
        assert (again["fingerprint"], again["startsAt"]) == (first["fingerprint"], first["startsAt"])
        assert again["endsAt"] > first["endsAt"]

        webhook.on_resolved(resolved(record))
        webhook.on_node("node-1", Fitness(True), was_unfit=True)
        await webhook.close(harness.PATIENCE_S)
        await until(lambda: not receiver.firing())
        assert await webhook._post([], "empty") is None
