"""The chart reads values as people type them, and as stallwatch itself reads them."""

import json

import pytest

from stallwatch.model.spelling import parse_duration
from stallwatch.model.vocabulary import OnIncident
from stallwatch.settings.load import load_settings
from tests.deploy.test_chart import pick, render
from tests.deploy.tools import CHART, attempt

OWN_SECRETS = ("--set", "tls.existingSecret=a,tokens.existingSecret=b")  # the chart's own differ each time


def switches(schema, path=()):
    if schema.get("$ref", "").endswith("/switch"):
        yield ".".join(path)
    assert schema.get("type") != "boolean", f"{path} should be a switch"
    for name, inner in schema.get("properties", {}).items():
        yield from switches(inner, (*path, name))


SWITCHES = list(switches(json.loads((CHART / "values.schema.json").read_text())))


@pytest.mark.parametrize(("word", "meaning"), [("Yes", "true"), ("1", "true"), ("OFF", "false"), ("0", "false")])
@pytest.mark.parametrize("agent", [(), ("--set", "agent.enabled=true")])
def test_every_switch_takes_the_usual_words(word, meaning, agent):
    typed, plain = (",".join(f"{name}={value}" for name in SWITCHES) for value in (word, meaning))
    agent = (*agent, "--set", "ingress.host=pages.test")
    assert render(*OWN_SECRETS, "--set", typed, *agent) == render(*OWN_SECRETS, "--set", plain, *agent)


def test_every_template_reads_the_values_first():
    for path in (CHART / "templates").glob("[!_]*"):
        assert path.read_text().startswith('{{- include "stallwatch.readValues" . }}\n'), path


@pytest.mark.parametrize(
    ("typed", "interval"),
    [("15", "15s"), ("2m", "2m"), ("1.5M", "90s"), ("1h 30 mins", "5400s"), ("0.5", "500ms"), ("2500ms", "2500ms")],
)
def test_the_scrape_interval_takes_a_duration(typed, interval):
    manifests = render("--set", f"podMonitor.enabled=on,podMonitor.interval={typed}")
    assert pick(manifests, "PodMonitor", "-agent")["spec"]["podMetricsEndpoints"][0]["interval"] == interval
    assert parse_duration(interval) == parse_duration(typed)


@pytest.mark.parametrize("word", list(OnIncident))
def test_settings_in_any_letter_case_reach_the_pod_with_the_capability_that_they_need(word, tmp_path, monkeypatch):
    typed = f"On-Incident={word.upper()}", "STALL_AFTER=25m", "Max_State_MB=64", "GPU.Enabled=no"
    manifests = render("--set", ",".join(f"agent.settings.{each}" for each in typed) + ",image.pullPolicy=always")
    (agent,) = pick(manifests, "DaemonSet")["spec"]["template"]["spec"]["containers"]
    assert ("KILL" in agent["securityContext"]["capabilities"]["add"]) == (word != "report")
    assert agent["imagePullPolicy"] == "Always"
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    (tmp_path / "s.yaml").write_text(pick(manifests, "ConfigMap", "-agent")["data"]["settings.yaml"])
    read = load_settings(tmp_path / "s.yaml", {})
    assert (read.on_incident, read.stall_after, read.max_state_mb, read.gpu.enabled) == (word, 1500, 64, False)


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("agent.inspect=maybe", 'agent.inspect: expected one of true, yes, on, 1, false, no, off, 0, not "maybe"'),
        ("podMonitor.interval=often", "podMonitor.interval: expected a duration, such as"),
        ("coordinator.settings.stall_after=2 months", "coordinator.settings.stall_after: expected a duration"),
        ("agent.settings.hard_limit=long", "agent.settings.hard_limit: expected a duration"),
        ("agent.settings.metrics_need_token=maybe", "agent.settings.metrics_need_token: expected one of true"),
        ("agent.settings.on_incident=kill", "agent.settings.on_incident: expected one of report, abort"),
        ("agent.settings.node=a,agent.settings.Node=b", "node is also set as Node"),
        ("coordinator.settings.Webhook-URL=https://chat.test/secret", "webhookSecret"),
    ],
)
def test_a_value_that_cannot_be_read_is_refused_with_its_path(value, complaint):
    result = attempt("helm", "template", CHART, "--set", value)
    assert result.returncode != 0
    assert complaint in result.stderr
