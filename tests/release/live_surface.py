"""Collects the facts that only running processes show: routes, metrics, and the keys of documents.

A coordinator and an agent with a fake GPU watch a real job through a stall, its end, and an exception.
"""

import json
import os
import re
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.agent.gpu.fakes import FakeDriver, uuid_of
from tests.cluster.receiver import Receiver
from tests.release.steering import Stage, ask, incident_with, stall, until_training
from tests.release.surface import keys

INSTRUMENTED = Path(__file__).with_name("instrumented")
LATE_METRICS_S = 30
# The last to appear, since each takes a reading or a fault.
_LATE_METRICS = ("gpu_rank_info", "gpu_xids_total", "gpu_condition", "gpu_nvlink_errors_total", "probe_pass_ratio")


def _metrics(role, text):
    for family in text_string_to_metric_families(text):
        yield f"{role}: {family.name} is a {family.type}"
        for sample in family.samples:
            yield from (f"{role}: {sample.name} has the label {label}" for label in sample.labels)


def _routes(role, watcher):
    for method, path in re.findall(r"(?m)^route (\S+) (\S+)$", watcher.stdout):
        yield f"{role}: {method} {re.sub(r'{.*?}', '{}', path)}"


def _instrumented():
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(INSTRUMENTED), os.environ.get("PYTHONPATH")]))}


def _scrape(agent):
    """Once the late metrics are there. If one never comes, it is for the comparison to say so."""
    deadline = time.monotonic() + LATE_METRICS_S

    def scrape():
        text = agent.metrics()
        is_whole = all(f"stallwatch_{name}{{" in text for name in _LATE_METRICS)
        return (is_whole or time.monotonic() > deadline) and text

    return agent.until(scrape)


def _hardware(folder):
    """The driver, and the variables by which an agent finds it and an InfiniBand port."""
    port = folder / "infiniband/mlx5_0/ports/1"
    (port / "counters").mkdir(parents=True)
    (port / "state").write_text("4: ACTIVE")
    (port / "counters/link_downed").write_text("0")
    driver = FakeDriver(folder / "driver")
    driver.set(0, remap_pending=1)
    settings = {"ENABLED": "true", "INTERVAL": 0.1, "KERNEL_LOG": folder / "kern.log", "INFINIBAND": port.parents[2]}
    settings["KERNEL_LOG"].touch()
    return driver, {**driver.env, **{f"STALLWATCH_GPU_{name}": value for name, value in settings.items()}}


def collect(folder):
    driver, hardware = _hardware(folder)
    pod = {"STALLWATCH_KUBERNETES_OWN_POD": "research/train-0/uid", "STALLWATCH_KUBERNETES_OWN_WORKLOAD": "Job/train"}
    with Receiver() as webhook, Stage(folder, _instrumented()) as stage:
        # This agent has no ranks, so it never asks the server.
        lookup = {"ENABLED": "true", "API_SERVER": webhook.url.replace("http", "https", 1), "CREDENTIALS": folder}
        alone = stage.agent("alone", {f"STALLWATCH_KUBERNETES_{name}": value for name, value in lookup.items()})
        coordinator = stage.coordinator({"STALLWATCH_WEBHOOK_URL": webhook.url})
        agent = stage.agent("node-a", {**hardware, **pod}, joins=True)
        for rank in (0, 1):
            stage.rank(rank, 2, agent, {"STALLWATCH_STALL_AFTER": 2, "CUDA_VISIBLE_DEVICES": uuid_of(0)})
        until_training(coordinator, ranks=2)
        answers = [*keys("/api/jobs", ask(coordinator, "/api/jobs"))]
        answers += keys("/api/warnings", ask(coordinator, "/api/warnings"))

        driver.xid(0, 13)
        metrics = _scrape(agent)
        stall(coordinator, folder)
        (folder / "raise").touch()
        crash = incident_with(coordinator, cause="exited")
        coordinator.until(lambda: all("ended_at" in x for x in coordinator.incidents() if x["id"] == crash["id"]))
        coordinator.until(lambda: "resolved" in webhook.events and crash["id"] in json.dumps(webhook.taken))
        answers += keys("/api/incidents", dict.fromkeys(ask(coordinator, "/api/incidents")))

        watchers = {"agent": agent, "coordinator": coordinator, "agent alone": alone}
        scraped = {role: each.until(each.metrics) for role, each in watchers.items()} | {"agent": metrics}
        return {
            "routes": [fact for role, each in watchers.items() for fact in _routes(role, each)],
            "metrics": [fact for role, text in scraped.items() for fact in _metrics(role, text)],
            "api_keys": answers,
            "incident_keys": [fact for each in coordinator.incidents() for fact in keys("incident", each)],
            "warning_keys": [fact for each in coordinator.warnings("probe_failed") for fact in keys("warning", each)],
            "webhook_keys": [fact for body in webhook.taken for fact in keys(body["event"], body)],
        }
