"""Today's code reads all of a state folder that the released version wrote. make_state.py wrote it."""

import html
import json
import os
import shutil

import pytest
from typer.testing import CliRunner

from stallwatch.cli.app import app
from tests.cluster.receiver import Receiver
from tests.release.released import FROZEN
from tests.release.steering import Stage, ask
from tests.scenarios import harness

STATE = FROZEN / "state"
INCIDENTS = [json.loads(file.read_text()) for file in sorted(STATE.glob("incidents/*/incident.json"))]
BY_JOB = {incident["job"]: incident for incident in INCIDENTS}
each_incident = pytest.mark.parametrize("incident", INCIDENTS, ids=list(BY_JOB))


@pytest.fixture
def state(tmp_path, monkeypatch):
    """A copy, new enough not to be pruned."""
    for name in [name for name in os.environ if name.startswith("STALLWATCH")]:
        monkeypatch.delenv(name)
    folder = shutil.copytree(STATE, tmp_path / "coordinator-state")
    for path in folder.rglob("*"):
        os.utime(path)
    return folder


def stallwatch(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout


def verdict_of(document):
    culprits = [(each["rank"], each["host"], each["file"], each["line"]) for each in document["culprits"]]
    return document["cause"], document["reason"], document["proven"], document["undecided"], culprits


def holds(whole, part):
    """Whether it is all there, with or without further keys."""
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(key in whole and holds(whole[key], part[key]) for key in part)
    if isinstance(part, list):
        return isinstance(whole, list) and len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_the_folder_has_the_faults_that_were_planted():
    assert {job: (each["cause"], each["reason"], each["status"]) for job, each in BY_JOB.items()} == {
        "mismatch": ("mismatch", "branch", "open"),
        "stall": ("stalled", "unknown", "resolved"),
        "deadlock": ("deadlock", "branch", "open"),
        "raise": ("exited", "exception", "open"),
        "kill": ("exited", "signal", "open"),
    }


def test_incidents_lists_them_all(state):
    assert holds(json.loads(stallwatch("incidents", "--state-dir", state, "--json")), {"incidents": INCIDENTS})
    rows = stallwatch("incidents", "--state-dir", state).splitlines()
    for incident in INCIDENTS:
        (row,) = [row.split() for row in rows if incident["id"] in row]
        assert {incident["job"], incident["status"], incident["cause"]} <= set(row)


@each_incident
def test_incidents_shows_each(state, incident):
    show = ["incidents", "show", incident["id"], "--state-dir", state]
    assert holds(json.loads(stallwatch(*show, "--json")), incident)
    place = f"train.py:{incident['culprits'][0]['line']}"
    text, brief = stallwatch(*show), stallwatch(*show, "--markdown")
    assert incident["summary"] in text
    assert place in text
    assert place in brief
    assert "all_reduce" in brief


@each_incident
def test_analyze_comes_to_the_same_verdict(state, tmp_path, incident):
    report = tmp_path / "report.html"
    found = json.loads(stallwatch("analyze", state / "incidents" / incident["id"], "--json", "--report", report))
    assert (verdict_of(found), found["skipped_files"]) == (verdict_of(incident), [])
    assert found["summary"] in html.unescape(report.read_text())


def test_analyze_finds_the_mismatch_in_the_dumps_alone(state):
    incident = BY_JOB["mismatch"]
    found = json.loads(stallwatch("analyze", state / "incidents" / incident["id"] / "dumps", "--json"))
    assert (found["cause"], found["collective"], found["dumps"]) == ("mismatch", incident["collective"], 3)
    assert [(each["rank"], each["line"]) for each in found["culprits"]] == [(2, incident["culprits"][0]["line"])]


def test_analyze_finds_no_fault_in_the_snapshot_of_a_healthy_job(state):
    (snapshot,) = state.glob("snapshots/*")
    found = json.loads(stallwatch("analyze", snapshot, "--json"))
    assert holds(found, {"id": snapshot.name, "status": "snapshot", "cause": None, "dumps": 3, "skipped_files": []})


def test_a_coordinator_serves_it_and_neither_loses_nor_announces_anything(state, tmp_path):
    with Receiver() as webhook, Stage(tmp_path) as stage:
        coordinator = stage.coordinator({"STALLWATCH_WEBHOOK_URL": webhook.url})
        assert coordinator.state == state
        coordinator.until(lambda: harness.get(coordinator.http, "/healthz"))
        assert holds(ask(coordinator, "/api/incidents"), {"incidents": INCIDENTS})
        listing = harness.get(coordinator.http, "/incidents")
        for incident in INCIDENTS:
            page = f"/incidents/{incident['id']}"
            assert incident["id"] in listing
            assert incident["summary"] in html.unescape(harness.get(coordinator.http, page))
            assert incident["summary"] in html.unescape(harness.get(coordinator.http, f"{page}/report"))
        assert "node-a" in harness.get(coordinator.http, "/nodes")
        assert "stallwatch_incidents_total" in coordinator.metrics()
        coordinator.process.terminate()
        assert (coordinator.wait(), webhook.attempts) == (0, [])
    assert "Traceback" not in coordinator.stderr
    assert holds(coordinator.incidents(), INCIDENTS)
    for file in filter(os.path.isfile, STATE.rglob("*")):
        if file.name != "incident.json":
            assert (state / file.relative_to(STATE)).read_bytes() == file.read_bytes(), file


def test_mcp_reads_it(state):
    from tests.mcp.agent import over_stdio

    with over_stdio("--state-dir", state) as client:
        listed = client.every("incidents", "list_incidents")
        assert [(each["id"], each["cause"]) for each in listed] == [(x["id"], x["cause"]) for x in INCIDENTS[::-1]]
        for incident in INCIDENTS:
            name, (culprit,) = incident["id"], incident["culprits"]
            assert verdict_of(client.ask("get_verdict", incident=name)) == verdict_of(incident)
            assert culprit["file"] in json.dumps(client.ask("get_stacks", incident=name))
        name, (culprit,) = BY_JOB["mismatch"]["id"], BY_JOB["mismatch"]["culprits"]
        source = client.ask("get_source", incident=name, file=culprit["file"], line=culprit["line"], around=0)
        assert source["origin"] == "incident"
        assert "dist.all_gather" in json.dumps(source["lines"])
        assert "all_gather" in json.dumps(client.ask("compare_ranks", incident=name))
