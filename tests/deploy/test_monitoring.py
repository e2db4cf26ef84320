"""One real job with every kind of trouble, through agent, coordinator, Prometheus and Alertmanager to a webhook."""

import contextlib
import http.server
import json
import os
import re
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
import yaml

from tests.agent.gpu.fakes import HANG, VERSION_MISMATCH, FakeDriver, uuid_of
from tests.deploy.tools import DEPLOY, ROOT, output, program
from tests.scenarios import harness

pytestmark = pytest.mark.timeout(900)

SCRIPT = Path(__file__).with_name("troubled_job.py")
GRAFANA_RULES = yaml.safe_load((DEPLOY / "grafana/alerting/alerts.yaml").read_text())["groups"][0]["rules"]
ALERT_QUERIES = {rule["title"]: rule["data"][0]["model"]["expr"] for rule in GRAFANA_RULES}
DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted(DEPLOY.glob("grafana/dashboards/*.json"))}
PANELS = {f"{name}: {panel['title']}": panel for name, board in DASHBOARDS.items() for panel in board["panels"]}


class Stack(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.started_at, self.alerts = folder, time.time(), []
        self.prometheus, self.link = (f"127.0.0.1:{harness.free_port()}" for _ in range(2))

    def start(self, name, *arguments, env=None):
        return self.enter_context(harness.Started([program(name), *arguments], self.folder, Path(name).name, env))

    def start_agent(self, name, coordinator, **variables):
        path = self.enter_context(harness.socket_path())
        env = harness.environment(STALLWATCH_GPU_KERNEL_LOG="", STALLWATCH_GPU_INFINIBAND="", **variables)
        flags = ("--node", name, "--coordinator", coordinator)
        return self.enter_context(harness.start_agent(self.folder, path, *flags, env=env, name=name)), path

    def start_job(self, name, socket, script, *arguments, **variables):
        env = harness.hooked(socket, STALLWATCH_JOB=name, **variables)
        return self.enter_context(harness.Started(harness.torchrun(script, *arguments), self.folder, name, env))

    def start_webhook(self):
        alerts = self.alerts

        class Webhook(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                alerts.extend(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"])
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        server = self.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Webhook))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    def start_monitoring(self, agents, coordinator):
        """The shipped configuration and rules, with other ports and shorter intervals."""
        folder, alertmanager = self.folder, f"127.0.0.1:{harness.free_port()}"
        route = {"receiver": "hook", "group_by": ["alertname"], "group_wait": "0s", "group_interval": "1s"}
        receiver = {"name": "hook", "webhook_configs": [{"url": self.start_webhook()}]}
        (folder / "alertmanager.yaml").write_text(json.dumps({"route": route, "receivers": [receiver]}))
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yaml").read_text())
        config["global"]["scrape_interval"] = "1s"
        sections = (*config["scrape_configs"], *config["alerting"]["alertmanagers"])
        for section, targets in zip(sections, (agents, [coordinator], [alertmanager]), strict=True):
            section["static_configs"] = [{"targets": targets}]
        (folder / "prometheus.yaml").write_text(json.dumps(config))
        rules = (DEPLOY / "prometheus/alerts.yaml").read_text()
        (folder / "alerts.yaml").write_text(rules.replace("interval: 10s", "interval: 1s"))
        for name, file, address, *flags in (
            ("prometheus-alertmanager", "alertmanager", alertmanager, "--cluster.listen-address=", "--storage.path"),
            ("prometheus", "prometheus", self.prometheus, "--storage.tsdb.path"),
        ):
            web = (f"--web.listen-address={address}", f"--web.external-url=http://{address}")
            self.start(name, f"--config.file={folder / file}.yaml", *web, *flags, folder / f"{file}-data")

    def ask(self, path, **query):
        reply = harness.get(self.prometheus, f"/api/v1/{path}?{urlencode(query)}")
        return json.loads(reply)["data"] if reply else None

    def series(self, expression):
        """Whatever it has returned at any time so far."""
        data = self.ask("query_range", query=expression, start=self.started_at, end=time.time(), step=1)
        return data["result"] if data else []

    def until_true(self, *alerts):
        for alert in alerts:
            harness.wait_until(lambda alert=alert: self.series(ALERT_QUERIES[f"Stallwatch{alert}"]), alert)

    def delivered(self, alert, status):
        def find():
            return next((x for x in self.alerts if (x["labels"]["alertname"], x["status"]) == (alert, status)), None)

        return harness.wait_until(find, f"{alert} to be {status}")


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    driver, hang = FakeDriver(folder / "driver"), folder / "hang"
    driver.set(-1, init=VERSION_MISMATCH)
    (hung_driver := FakeDriver(folder / "hung-driver")).set(-1, init=HANG)
    dead_webhook = harness.environment(STALLWATCH_WEBHOOK_URL=f"http://127.0.0.1:{harness.free_port()}/")
    with Stack(folder) as stack:
        coordinator = stack.enter_context(
            harness.Watcher(
                "coordinator", ["--listen", stack.link, "--stall-after", 5], folder, "coordinator", dead_webhook
            )
        )
        agent, socket = stack.start_agent("node-a", stack.link, STALLWATCH_GPU_INTERVAL=0.5, **driver.env)
        astray, _ = stack.start_agent("node-b", agent.http, **hung_driver.env)  # that is no coordinator
        stack.start_monitoring([agent.http, astray.http], coordinator.http)
        coordinator.state.mkdir(exist_ok=True)
        os.mkfifo(warnings := coordinator.state / "warnings.jsonl")  # opening it blocks, as on a hung disk
        job = stack.start_job("sft", socket, SCRIPT, hang, CUDA_VISIBLE_DEVICES=f"{uuid_of(0)},{uuid_of(1)}")
        stack.until_true("GpusUnseen", "GpuDriverHung")
        driver.set(-1, init=0)
        agent.until(lambda: "stallwatch_gpu_unseen_ranks 0.0" in agent.metrics())
        stack.until_true("AgentCutOff", "HealthCheckFailing", "Straggler", "TaskDown", "JobSlow", "ReplicasDiverged")
        reader = os.open(warnings, os.O_RDONLY | os.O_NONBLOCK)
        stack.callback(os.close, reader)
        warnings.unlink()

        hang.touch()
        firing = stack.delivered("StallwatchJobStalled", "firing")
        stack.until_true("JobNearTimeout")
        harness.wait_until(lambda: stack.series('stallwatch_job_near_timeout{culprits="1"}'))
        scrapes = [agent.metrics(), coordinator.metrics()]
        hang.unlink()
        resolved = stack.delivered("StallwatchJobStalled", "resolved")
        assert job.process.poll() is None, job.stderr

        driver.xid(1, 79)
        gpu_fault = stack.delivered("StallwatchGpuFault", "firing")
        next(x for x in job.process.children() if x.environ().get("RANK") == "1").kill()
        crash = stack.delivered("StallwatchJobCannotContinue", "firing")
        job.wait()
        coordinator.until(lambda: not coordinator.jobs())
        afterwards = coordinator.metrics()

        astray.kill()
        coordinator.kill()
        stack.until_true("AgentDown", "CoordinatorDown")
        yield SimpleNamespace(
            stack=stack,
            firing=firing,
            resolved=resolved,
            gpu_fault=gpu_fault,
            crash=crash,
            scrapes=scrapes,
            afterwards=afterwards,
        )


def test_a_hang_pages_with_the_culprit_and_resolves(story):
    place = f"troubled_job.py:{harness.line_of(SCRIPT)}"
    assert story.firing["annotations"]["summary"] == f"Job sft has stopped (stalled): rank 1 on node-a at {place}"
    assert story.resolved["labels"] == story.firing["labels"]


def test_a_gpu_fault_pages_with_its_rank(story):
    assert story.gpu_fault["annotations"]["summary"].endswith("has a fault, under rank 1 of job sft")


def test_a_job_that_dies_at_once_still_pages_and_leaves_no_other_series(story):
    assert "Job sft cannot continue (exited): rank 1 on node-a" in story.crash["annotations"]["summary"]
    assert set(re.findall(r'^(\w+)\{.*job_id="', story.afterwards, re.MULTILINE)) <= {"stallwatch_incident_recent"}


@pytest.mark.parametrize("alert", sorted(set(ALERT_QUERIES) - {"StallwatchAgentMissing"}))  # needs kube-state-metrics
def test_a_grafana_alerts_query_returns_data(story, alert):
    assert story.stack.series(ALERT_QUERIES[alert])


@pytest.mark.parametrize("panel", PANELS)
def test_a_panels_query_returns_data(story, panel):
    values = {"$job": story.firing["labels"]["job_id"], "$__range": "1h", "$__rate_interval": "20s"}
    for target in PANELS[panel]["targets"]:
        found = story.stack.series(re.sub(r"\$\w+", lambda match: values[match[0]], target["expr"]))
        assert any(value != "NaN" for series in found for _, value in series["values"])


def test_the_job_dashboards_variables_find_the_job(story):
    queries = [each["query"] for each in DASHBOARDS["job"]["templating"]["list"] if each["type"] == "query"]
    parts = [re.fullmatch(r"label_values\((.+), (\w+)\)", query.replace("$name", "sft")).groups() for query in queries]
    found = [story.stack.ask(f"label/{label}/values", **{"match[]": selector}) for selector, label in parts]
    assert found == [["sft"], [story.firing["labels"]["job_id"]]]


def test_the_time_lost_is_that_of_both_ranks(story):
    lost = re.search(r'stallwatch_lost_rank_seconds_total\{cause="stalled"\} (\S+)', story.afterwards)
    assert 2 * 29 <= float(lost[1]) <= 2 * 62  # the hang lasted from half of the timeout to at most all of it


def test_every_metric_is_well_named_and_documented(story):
    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    for text in story.scrapes:
        output("promtool", "check", "metrics", input=text)
        for name in re.findall(r"^# TYPE (\w+)", text, re.MULTILINE):
            short = re.sub(r"^stallwatch_(gpu_)?", "", name)
            assert f"`{name}`" in manual or f"`{short}`" in manual or name.startswith("stallwatch_process_"), name
