"""Each alert through promtool: when it fires and with what words, when it does not, and that it clears."""

import json
import re
import sys
from typing import NamedTuple

import pytest
import yaml

from tests.deploy.tools import DEPLOY, ROOT, TOOLS, attempt, output

FILE = DEPLOY / "prometheus/alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(FILE.read_text())["groups"][0]["rules"]}
JOB = {"job_name": "sft", "job_id": "a1"}
IN_POD = {**JOB, "job_namespace": "research", "workload": "Job/sft", "culprit_node": "node-b", "culprit_pod": "sft-1"}
INCIDENT = {**IN_POD, "incident": "i1", "reason": "branch", "culprits": "3", "place": "train.py:25"}
MISMATCH, STALLED = {**INCIDENT, "cause": "mismatch"}, {**INCIDENT, "cause": "stalled"}
STUCK = {**JOB, "incident": "i2", "cause": "stuck"}
NODE = {"instance": "node-b"}
GPU = {**NODE, "UUID": "GPU-1", "gpu": "2"}
PROBE = {**JOB, **NODE, "rank": "3", "probe": "answer"}
AGENT, COORDINATOR = {**NODE, "job": "stallwatch-agent"}, {"job": "stallwatch-coordinator"}
GPU_NODE = "kube_node_status_allocatable", {"node": "node-b", "resource": "nvidia_com_gpu"}
WHERE = "rank 3 in pod sft-1 on node-b"
# A value a minute: the trouble lasts for ten, and is over at the eleventh.
PRESENT, HIGH, LOW, FINE, BRIEFLY_LOW = "1x10 stale", "1x10 0x9", "0x10 1x9", "1x20", "1x8 0 0 1x9"


class Case(NamedTuple):
    alert: str
    series: list[tuple[str, dict[str, str], str]]
    labels: dict[str, str] | None = None  # None if it must not fire
    summary: str = ""


def opened(labels, proven, metric="open"):
    return f"stallwatch_incident_{metric}", {**labels, "proven": proven}, PRESENT


CASES = [
    Case(
        "JobCannotContinue",
        [opened(MISMATCH, "true"), opened(MISMATCH, "true", "recent")],
        MISMATCH,
        f"Job sft in research cannot continue (mismatch): {WHERE} at train.py:25",
    ),
    Case(
        "JobCannotContinue",
        [opened({**STUCK, "cause": "exited", "culprits": "0-1"}, "true", "recent")],
        {**STUCK, "cause": "exited", "culprits": "0-1"},
        "Job sft cannot continue (exited): rank 0-1",
    ),
    Case(
        "JobCannotContinue",
        [opened({**STUCK, "cause": "mismatch", "culprits": "0-1", "undecided": "true"}, "true")],
        {**STUCK, "cause": "mismatch", "culprits": "0-1", "undecided": "true"},
        "Job sft cannot continue (mismatch, undecided): rank 0-1",
    ),
    Case("JobCannotContinue", [opened(STALLED, "false")]),
    Case(
        "JobStalled",
        [opened(STALLED, "false")],
        STALLED,
        f"Job sft in research has stopped (stalled): {WHERE} at train.py:25",
    ),
    Case("JobStalled", [opened(STUCK, "false")], STUCK, "Job sft has stopped (stuck): no rank is singled out"),
    Case("JobStalled", [opened(MISMATCH, "true"), ("stallwatch_job_stall_seconds", JOB, "0+60x20")]),
    Case(
        "JobNearTimeout",
        [("stallwatch_job_near_timeout", {**IN_POD, "culprits": "3"}, PRESENT)],
        {**IN_POD, "culprits": "3"},
        f"Job sft in research has used half of its timeout waiting for {WHERE}",
    ),
    Case("JobNearTimeout", [("stallwatch_job_near_timeout", JOB, "_x10 1 stale")]),
    Case(
        "Straggler",
        [("stallwatch_rank_straggler_cost_ratio", {**IN_POD, "rank": "3"}, "0.3x10 stale")],
        {**IN_POD, "rank": "3"},
        f"Job sft in research keeps waiting for {WHERE}",
    ),
    Case("Straggler", [("stallwatch_rank_straggler_cost_ratio", {**JOB, "rank": "3"}, "_x8 0.3x3 stale")]),
    Case(
        "JobSlow",
        [("stallwatch_job_slow_cost_ratio", {**JOB, "time_goes_to": "loader"}, "0.3x10 stale")],
        {**JOB, "time_goes_to": "loader"},
        "Job sft is slow (loader)",
    ),
    Case("JobSlow", [("stallwatch_job_slow_cost_ratio", {**JOB, "time_goes_to": "loader"}, "_x8 0.3x3 stale")]),
    Case(
        "ReplicasDiverged",
        [("stallwatch_job_diverged", {**JOB, "sign": "weights", "culprits": "3"}, PRESENT)],
        {**JOB, "sign": "weights", "culprits": "3"},
        "The replicas of job sft have diverged (weights): rank 3",
    ),
    Case("ReplicasDiverged", [("stallwatch_job_steps", JOB, "0+60x20")]),
    Case(
        "HealthCheckFailing",
        [
            ("stallwatch_checks_healthy", {**JOB, **NODE}, LOW),
            ("stallwatch_probe_runs_total", {**PROBE, "result": "schema"}, "0+1x20"),
            ("stallwatch_probe_runs_total", {**PROBE, "rank": "4", "result": "passed"}, "0+1x20"),
        ],
        PROBE,
        "Job sft fails a health check on node-b: probe answer on rank 3",
    ),
    Case(
        "HealthCheckFailing",
        [("stallwatch_checks_healthy", {**JOB, **NODE}, LOW)],
        {**JOB, **NODE},
        "Job sft fails a health check on node-b",
    ),
    Case(
        "HealthCheckFailing",
        [
            ("stallwatch_checks_healthy", {**JOB, **NODE}, FINE),
            ("stallwatch_probe_runs_total", {**PROBE, "result": "schema"}, "0+1x20"),
        ],
    ),
    Case(
        "GpuFault",
        [
            ("stallwatch_gpu_fault", GPU, HIGH),
            ("stallwatch_gpu_rank_info", {**GPU, **JOB, "rank": "3"}, FINE),
            ("stallwatch_gpu_rank_info", {**GPU, **JOB, "UUID": "GPU-2", "gpu": "3", "rank": "4"}, FINE),
        ],
        {**GPU, **JOB, "rank": "3"},
        "GPU 2 of node-b has a fault, under rank 3 of job sft",
    ),
    Case("GpuFault", [("stallwatch_gpu_fault", GPU, HIGH)], GPU, "GPU 2 of node-b has a fault"),
    Case("GpuFault", [("stallwatch_gpu_fault", GPU, "0x20"), ("stallwatch_gpu_rank_info", {**GPU, **JOB}, FINE)]),
    Case(
        "HealthCheckFailing",
        [("stallwatch_checks_healthy", {**JOB, **NODE}, LOW), ("stallwatch_rank_info", {**IN_POD, **NODE}, FINE)],
        {**JOB, **NODE, "job_namespace": "research"},
        "Job sft fails a health check on node-b",
    ),
    Case(
        "GpusUnseen",
        [("stallwatch_gpu_unseen_ranks", AGENT, "8x10 0x9")],
        NODE,
        "Ranks on node-b use GPUs that the stallwatch agent cannot see",
    ),
    Case(
        "GpusUnseen", [("stallwatch_gpu_unseen_ranks", AGENT, "0x8 8 8 0x9"), ("stallwatch_gpu_source_up", AGENT, LOW)]
    ),
    Case(
        "GpuDriverHung",
        [("stallwatch_gpu_driver_hung", AGENT, HIGH)],
        NODE,
        "The NVIDIA driver on node-b does not answer",
    ),
    Case("GpuDriverHung", [("stallwatch_gpu_driver_hung", AGENT, "0x8 1 1 0x9")]),
    Case(
        "AgentMissing",
        [(*GPU_NODE, "8x20"), ("up", {**AGENT, "instance": "node-a"}, FINE), ("up", AGENT, "_x11 1x9")],
        {**NODE, "node": "node-b"},
        "The GPU node node-b has no stallwatch agent",
    ),
    Case("AgentMissing", [(*GPU_NODE, "0x20"), ("up", {**AGENT, "instance": "node-a"}, FINE)]),
    Case("AgentMissing", [(*GPU_NODE, "8x20"), ("up", COORDINATOR, FINE)]),  # only sidecars
    Case(
        "WebhookFailing",
        [("stallwatch_webhook_up", NODE, LOW)],
        NODE,
        "The webhook of stallwatch on node-b does not accept its posts",
    ),
    Case("WebhookFailing", [("stallwatch_webhook_up", NODE, BRIEFLY_LOW)]),
    Case("AgentDown", [("up", AGENT, LOW)], NODE, "The stallwatch agent on node-b is down"),
    Case("AgentDown", [("up", AGENT, BRIEFLY_LOW), ("up", {"job": "other"}, LOW)]),
    *(
        Case(
            "AgentCutOff",
            [(metric, AGENT, LOW), ("up", COORDINATOR, FINE)],
            NODE,
            "The stallwatch agent on node-b cannot reach the coordinator or the API server",
        )
        for metric in ("stallwatch_agent_connected", "stallwatch_agent_pod_lookup_success")
    ),
    Case("AgentCutOff", [("stallwatch_agent_connected", AGENT, LOW), ("up", COORDINATOR, LOW)]),
    Case(
        "TaskDown",
        [("stallwatch_task_up", {**AGENT, "task": "disk_records"}, LOW)],
        {**NODE, "task": "disk_records"},
        "The part disk_records of stallwatch on node-b does not work",
    ),
    Case("TaskDown", [("stallwatch_task_up", {**AGENT, "task": "pruning"}, BRIEFLY_LOW)]),
    Case("CoordinatorDown", [("up", COORDINATOR, LOW)], {}, "The stallwatch coordinator is down"),
    Case("CoordinatorDown", [("stallwatch_agent_connected", AGENT, LOW)], {}, "The stallwatch coordinator is down"),
    Case("CoordinatorDown", [("up", COORDINATOR, BRIEFLY_LOW), ("stallwatch_agent_connected", AGENT, LOW)]),
    Case("CoordinatorDown", [("stallwatch_agent_connected", AGENT, FINE)]),  # agents with no coordinator but their own
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.alert}-{'fires' if case.summary else 'silent'}")
@pytest.mark.parametrize("target", [{}, {"cluster": "east", "namespace": "watch"}], ids=["bare", "kubernetes"])
def test_rule(case, target, tmp_path):
    """`target` is what the scrape adds to every series. An alert keeps it, unless its job has a namespace."""
    rule = RULES[f"Stallwatch{case.alert}"]
    alerts = []
    if case.summary:
        description = rule["annotations"]["description"].replace(
            "{{ .Labels.incident }}", case.labels.get("incident", "")
        )
        words = {**rule["annotations"], "summary": case.summary, "description": description}
        team = {"namespace": case.labels["job_namespace"]} if "job_namespace" in case.labels else {}
        alerts.append({"exp_labels": {**target, **team, **case.labels, **rule["labels"]}, "exp_annotations": words})
    test = {
        "interval": "1m",
        "input_series": [
            {
                "series": name + "{" + ",".join(f'{k}="{v}"' for k, v in (labels | target).items()) + "}",
                "values": values,
            }
            for name, labels, values in case.series
        ],
        "alert_rule_test": [
            {"alertname": rule["alert"], "eval_time": time, "exp_alerts": expected}
            for time, expected in (("10m", alerts), ("11m", []))
        ],
    }
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(FILE)], "tests": [test]}))
    output("promtool", "test", "rules", tmp_path / "test.yaml")


def test_every_rule_is_tested_both_ways_and_has_its_runbook_section():
    for fires in (True, False):
        assert {f"Stallwatch{case.alert}" for case in CASES if bool(case.summary) == fires} == set(RULES)
    headings = re.findall(r"^#+ (\w+)$", (ROOT / "docs/alerts.md").read_text(), re.MULTILINE)
    for name, rule in RULES.items():
        assert name in headings
        assert rule["annotations"]["runbook_url"] == f"docs/alerts.md#{name.lower()}"


def test_the_shipped_files_parse_and_the_generated_ones_are_current():
    output("promtool", "check", "config", "--lint-fatal", DEPLOY / "prometheus/prometheus.yaml")
    output(sys.executable, ROOT / "scripts/generate-monitoring", "--check")


def test_the_dashboards_fit_grafanas_types_and_a_misspelt_one_does_not(tmp_path):
    (tmp_path / "node_modules").symlink_to(TOOLS / "grafana/node_modules")
    texts = {path.stem: path.read_text() for path in DEPLOY.glob("grafana/dashboards/*.json")}
    assert set(texts) == {"fleet", "job"}
    texts["misspelt"] = texts["job"].replace('"gridPos"', '"gridPoss"', 1)
    for name, text in texts.items():
        # TypeScript takes no string for a member of an enum.
        text = text.replace('"mode": "absolute"', '"mode": ThresholdsMode.Absolute')
        head = "import {type Dashboard, ThresholdsMode} from '@grafana/schema';"
        (tmp_path / f"{name}.ts").write_text(f"{head} export const dashboard: Dashboard = {text}")
    flags = ("--noEmit", "--strict", "--skipLibCheck", "--moduleResolution", "bundler", "--module", "esnext")
    errors = attempt("tsc", *flags, *(f"{name}.ts" for name in texts), cwd=tmp_path).stdout
    assert re.findall(r"^(\w+)\.ts\(", errors, re.MULTILINE) == ["misspelt"], errors
