"""The chart and the examples, against a real API server."""

import asyncio
import base64
import contextlib
import json
import re
import shlex

import pytest
import yaml

from stallwatch.agent.health.worker import MAX_MEMORY_BYTES
from stallwatch.agent.identity import Refused
from stallwatch.model.cluster import Workload
from stallwatch.model.fitness import Fitness, NodeFault, Service
from stallwatch.schedulers.kubernetes.api import Api, ApiError
from stallwatch.schedulers.kubernetes.condition import CONDITION, NodeCondition
from stallwatch.schedulers.kubernetes.events import EventWriter
from stallwatch.schedulers.kubernetes.pods import PodDirectory
from stallwatch.settings.load import load_settings
from tests.deploy.cluster import Cluster
from tests.deploy.tools import CHART, DEPLOY, ROOT, TOOLS, attempt, example, objects, output
from tests.scenarios import harness
from tests.support.kubernetes import incident

ALL_OPTIONS = ("-f", ROOT / "tests/deploy/all-options.yaml")
BARE = "agent.inspect=false,agent.gpu.enabled=false,coordinator.persistence.enabled=false,networkPolicy.enabled=true"
VARIANTS = {
    "default": (),
    "all": (*ALL_OPTIONS, "--kube-version=1.34.0"),
    **{name: ("-f", CHART / f"values-{name}.yaml") for name in ("gpu-operator", "gpu-operator-nri", "gke")},
    "bare": ("--set", BARE, "--set-json", "networkPolicy.httpFrom=[]", "--set-json", "agent.tolerations=[]"),
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_api_server()
        cluster.add_definitions(TOOLS / "crds/crds.json")
        for namespace in ("dry", "watch", "research"):
            cluster.add_namespace(namespace)
        cluster.add_namespace("strict", pod_security="restricted")
        cluster.helm("install", "stallwatch", CHART, "-n", "watch", "--set", "agent.nodeCondition=true")
        # The authorizer learns of new roles a moment after they are stored.
        harness.wait_until(lambda: cluster.may("watch", "stallwatch-agent", "list", "pods"), "the agent's role")
        harness.wait_until(lambda: cluster.may("watch", "stallwatch-coordinator", "create", "events"), "the other role")
        yield cluster


def render(*flags, release="trial", namespace="dry"):
    return objects(output("helm", "template", release, CHART, "-n", namespace, *flags))


def pick(manifests, kind, suffix=""):
    (found,) = (each for each in manifests if each["kind"] == kind and each["metadata"]["name"].endswith(suffix))
    return found


def assert_valid(cluster, namespace, *manifests):
    result = cluster.validate(namespace, *manifests)
    assert result.returncode == 0, result.stderr


def add_pod(cluster, name, node, namespace="research", **metadata):
    spec = {"nodeName": node, "containers": [{"name": "main", "image": "localhost/training:1"}]}
    cluster.create(namespace, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, **metadata}, "spec": spec})
    return cluster.get("pod", "-n", namespace, name)["metadata"]["uid"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_what_the_chart_renders_is_valid_to_kubernetes_and_to_stallwatch(cluster, variant, tmp_path, monkeypatch):
    output("helm", "lint", "--strict", CHART, *VARIANTS[variant])
    manifests = render(*VARIANTS[variant], release="a-release-name-that-is-as-long-as-helm-allows-them-be")
    assert_valid(cluster, "dry", *manifests)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    for component in ("-agent", "-coordinator"):
        (tmp_path / "settings.yaml").write_text(pick(manifests, "ConfigMap", component)["data"]["settings.yaml"])
        assert load_settings(tmp_path / "settings.yaml", {}).kubernetes.enabled


@pytest.mark.parametrize(
    ("kind", "suffix"), [("DaemonSet", ""), ("PodMonitor", "-agent"), ("PrometheusRule", ""), ("JobSet", "")]
)
def test_the_validation_does_catch_a_misspelt_field(cluster, kind, suffix):
    manifest = pick([*render(*ALL_OPTIONS), example("jobset")], kind, suffix)
    manifest["spec"]["misspelt"] = True
    assert "spec.misspelt" in cluster.validate("dry", manifest).stderr


def test_all_options_means_all():
    def keys(values, schema):
        inner = schema.get("properties", {})
        return {(key, *rest) for key in inner if key in values for rest in keys(values[key], inner[key]) or [()]}

    schema = json.loads((CHART / "values.schema.json").read_text())
    defaults, everything = (yaml.safe_load(path.read_text()) for path in (CHART / "values.yaml", ALL_OPTIONS[1]))
    assert keys(everything, schema) == keys(defaults, schema)


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("agent.nodeConditon=true", "nodeConditon"),
        ("image.pullPolicy=Sometimes", "pullPolicy"),
        ("agent.socketDir=/", "socketDir"),
        ("agent.gpu.kernelLog=/dev/kmsg", "kernelLog"),
        ("coordinator.settings.webhook_url=https://chat.test/secret", "webhookSecret"),
    ],
)
def test_a_bad_value_is_refused_by_name(value, complaint):
    result = attempt("helm", "template", CHART, "--set", value)
    assert result.returncode != 0
    assert complaint in result.stderr


@pytest.mark.parametrize(
    ("values", "granted"),
    [
        ("agent.inspect=true", ["SYS_PTRACE", "DAC_OVERRIDE"]),
        ("agent.inspect=false", None),
        ("agent.inspect=false,coordinator.settings.on_incident=abort", ["KILL"]),
        ("agent.inspect=false,coordinator.settings.on_incident=Recover", ["KILL"]),
    ],
)
def test_the_agent_gets_only_the_capabilities_that_it_needs_and_claims_no_gpu(values, granted):
    (agent,) = pick(render("--set", values), "DaemonSet")["spec"]["template"]["spec"]["containers"]
    assert agent["securityContext"]["capabilities"].get("add") == granted
    assert "nvidia.com/gpu" not in str(agent["resources"])


@pytest.mark.parametrize(("guarded", "other"), [("agent", "coordinator"), ("coordinator", "agent")])
def test_prometheus_sends_the_token_only_to_metrics_that_need_it(guarded, other):
    values = f"{guarded}.settings.Metrics-Need-Token=Yes,{other}.settings.metrics_need_token=Off"
    manifests = render("--set", f"podMonitor.enabled=true,tokens.existingSecret=own,{values}")
    scrape = {x: pick(manifests, "PodMonitor", x)["spec"]["podMetricsEndpoints"][0] for x in (guarded, other)}
    assert scrape[guarded]["authorization"] == {"credentials": {"name": "own", "key": "http-token"}}
    assert "authorization" not in scrape[other]

    settings = yaml.safe_load(pick(manifests, "ConfigMap", "-agent")["data"]["settings.yaml"])
    volumes = {each["name"]: each for each in pick(manifests, "DaemonSet")["spec"]["template"]["spec"]["volumes"]}
    files = [f"/etc/stallwatch/{x['path']}" for x in volumes["settings"]["projected"]["sources"][-1]["secret"]["items"]]
    assert files[1:] == ([settings["http_token_file"]] if guarded == "agent" else [])
    assert ("http_token_file" in settings) == (guarded == "agent")


def agent_pod(*flags):
    return pick(render(*flags), "DaemonSet")["spec"]["template"]


def test_a_security_context_is_added_to_the_charts_own():
    extra = '{"seLinuxOptions":{"type":"spc_t"},"readOnlyRootFilesystem":false,"capabilities":{"add":["SYSLOG"]}}'
    (agent,) = agent_pod("--set-json", f"agent.securityContext={extra}")["spec"]["containers"]
    capabilities = {"drop": ["ALL"], "add": ["SYS_PTRACE", "DAC_OVERRIDE", "SYSLOG"]}
    expected = {**json.loads(extra), "allowPrivilegeEscalation": False, "capabilities": capabilities}
    assert agent["securityContext"] == expected


def test_apparmor_is_lifted_only_for_an_agent_that_inspects_or_ends_ranks():
    assert agent_pod()["spec"]["securityContext"]["appArmorProfile"] == {"type": "Unconfined"}
    old = agent_pod("--kube-version=1.29.0")
    assert "appArmorProfile" not in old["spec"]["securityContext"]
    assert old["metadata"]["annotations"]["container.apparmor.security.beta.kubernetes.io/agent"] == "unconfined"
    assert "apparmor" not in str(agent_pod("--set", "agent.inspect=false")).lower()


def test_the_validation_worker_cannot_use_up_the_agents_memory():
    limit = agent_pod()["spec"]["containers"][0]["resources"]["limits"]["memory"]
    assert int(limit.removesuffix("Mi")) << 20 >= 2 * MAX_MEMORY_BYTES


def test_the_operators_values_wait_for_the_driver_and_fit_an_older_operator_as_their_comment_says(tmp_path):
    file = CHART / "values-gpu-operator.yaml"
    flags = shlex.split(re.search(r"--set-json .*", file.read_text())[0])
    assert agent_pod("-f", file, *flags)["spec"]["nodeSelector"] == {"nvidia.com/gpu.present": "true"}
    (waiter,) = agent_pod("-f", file)["spec"]["initContainers"]
    command = [*waiter["command"], *(each.replace("/host", str(tmp_path)) for each in waiter["args"])]
    with harness.Started(command, tmp_path, "waiter") as waiting:
        harness.wait_until(lambda: "waiting for /run/nvidia/validations/toolkit-ready" in waiting.stdout)
        assert waiting.process.poll() is None
        (tmp_path / "toolkit-ready").touch()
        assert waiting.wait() == 0


def test_the_charts_alerts_and_dashboards_are_those_of_deploy():
    manifests = render(*ALL_OPTIONS)
    source = (DEPLOY / "prometheus/alerts.yaml").read_text().replace("docs/alerts.md", "https://wiki.test/alerts")
    assert pick(manifests, "PrometheusRule")["spec"] == yaml.safe_load(source)
    (alerts,) = pick(manifests, "ConfigMap", "-grafana-alerts")["data"].values()
    assert {rule["data"][0]["datasourceUid"] for rule in yaml.safe_load(alerts)["groups"][0]["rules"]} == {"123"}
    shipped = {f"stallwatch-{path.name}": path.read_text() for path in DEPLOY.glob("grafana/dashboards/*.json")}
    assert pick(manifests, "ConfigMap", "-dashboards")["data"] == shipped


def test_the_examples_are_valid_and_the_sidecar_way_passes_the_restricted_level(cluster):
    for name in ("job", "jobset"):
        assert_valid(cluster, "dry", example(name))
    # PyTorchJob's definition is not at hand, so only its pods are checked.
    for replica in example("pytorchjob")["spec"]["pytorchReplicaSpecs"].values():
        template = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "a"}}
        assert_valid(cluster, "dry", {**template, "template": replica["template"]})
    assert_valid(cluster, "strict", example("labelled-job"))
    assert_valid(cluster, "dry", *objects((DEPLOY / "examples/trainjob.yaml").read_text()))
    ray = example("rayjob")["spec"]["rayClusterSpec"]  # as for PyTorchJob
    for group in (ray["headGroupSpec"], *ray["workerGroupSpecs"]):
        assert_valid(cluster, "dry", {**template, "template": group["template"]})
    without_agents = render("--set", "agent.enabled=false", namespace="strict")
    assert_valid(cluster, "strict", example("sidecar"), *without_agents)
    assert "hostPath" in cluster.validate("strict", example("job")).stderr


def test_certificate_and_tokens_survive_an_upgrade_and_fit_the_service(cluster, tmp_path):
    def secrets():
        found = cluster.get("secret", "-n", "watch", "stallwatch-tls", "stallwatch-tokens")["items"]
        return {key: base64.b64decode(value) for each in found for key, value in each["data"].items()}

    before = secrets()
    values = "agent.nodeCondition=true,podMonitor.enabled=true,prometheusRule.enabled=true"
    assert "STALLWATCH" in cluster.helm("upgrade", "stallwatch", CHART, "-n", "watch", "--set", values)
    assert secrets() == before
    assert before["agent-token"] != before["http-token"]
    for name, data in before.items():
        (tmp_path / name).write_bytes(data)
    settings = cluster.get("configmap", "-n", "watch", "stallwatch-agent")["data"]["settings.yaml"]
    host = yaml.safe_load(settings)["coordinator"].rpartition(":")[0]
    assert cluster.get("service", "-n", "watch", host.partition(".")[0])
    output("openssl", "verify", "-CAfile", "ca.crt", "-verify_hostname", host, "tls.crt", cwd=tmp_path)


def test_an_incident_shows_on_the_culprits_pod_once(cluster):
    uid = add_pod(cluster, "train-1", "node-b")
    api = Api(cluster.settings_of("watch", "stallwatch-coordinator"))

    async def announce():
        writer, document = EventWriter(api, lambda _: None), incident(pod="train-1", pod_uid=uid)
        for tell in (writer.on_incident, writer.on_incident, writer.on_resolved):
            tell(document)
        await asyncio.gather(*writer.pending)

    asyncio.run(announce())
    described = cluster.kubectl("describe", "pod", "-n", "research", "train-1")
    assert described.count("Culprit in this pod: rank 1, at /srv/train.py:25 in step.") == 1
    assert "TrainingResumed" in described


def test_the_agent_learns_namespace_pod_and_workload_of_its_own_nodes_pods(cluster):
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "sft", "uid": "1", "controller": True}
    here, elsewhere = add_pod(cluster, "sft-0", "node-c", ownerReferences=[owner]), add_pod(cluster, "sft-1", "node-d")
    api = Api(cluster.settings_of("watch", "stallwatch-agent"))

    def find(uid):
        try:
            return asyncio.run(PodDirectory(api, "node-c", lambda: 0.0).find(f"0::/kubepods/pod{uid}/main\n"))
        except Refused as error:
            return error

    harness.wait_until(lambda: find(here) == Workload("research", "sft-0", here, "Job/sft"), lambda: find(here))
    assert "no such pod on node node-c" in str(find(elsewhere))


def test_a_trainjobs_pod_is_named_after_it_and_its_event_outlives_the_pod(cluster):
    _, train_job = objects((DEPLOY / "examples/trainjob.yaml").read_text())
    cluster.create("research", train_job)
    uid = cluster.get("trainjob", "-n", "research", "train")["metadata"]["uid"]
    owner = {"apiVersion": train_job["apiVersion"], "kind": "TrainJob", "name": "train", "uid": uid, "controller": True}
    cluster.create("research", {**example("jobset"), "metadata": {"name": "train", "ownerReferences": [owner]}})
    pod_uid = add_pod(cluster, "train-node-0", "node-g", labels={"jobset.sigs.k8s.io/jobset-name": "train"})
    agent, coordinator = (Api(cluster.settings_of("watch", f"stallwatch-{x}")) for x in ("agent", "coordinator"))

    async def announce():
        with contextlib.suppress(Refused):  # the API server's cache may lag
            pod = await PodDirectory(agent, "node-g", lambda: 0.0).find(f"0::/kubepods/pod{pod_uid}/main\n")
            writer = EventWriter(coordinator, lambda _: pod)
            writer.on_incident(incident(pod=pod.pod, pod_uid=pod_uid))
            await asyncio.gather(*writer.pending)
            return pod.owner

    assert harness.wait_until(lambda: asyncio.run(announce())) == "TrainJob/train"
    cluster.kubectl("delete", "pod", "-n", "research", "train-node-0", "--force")
    described = cluster.kubectl("describe", "trainjob", "-n", "research", "train")
    assert "Culprit in pod train-node-0: rank 1, at /srv/train.py:25 in step." in described


@pytest.mark.parametrize(
    ("account", "verb", "resource"),
    [
        ("agent", "get", "secrets"),
        ("agent", "create", "events"),
        ("coordinator", "list", "pods"),
        ("coordinator", "patch", "nodes"),
    ],
)
def test_an_account_may_do_no_more(cluster, account, verb, resource):
    assert not cluster.may("watch", f"stallwatch-{account}", verb, resource)


def test_an_agent_sets_its_own_nodes_condition_and_can_change_nothing_else(cluster):
    status = {"conditions": [{"type": "Ready", "status": "True"}], "capacity": {"cpu": "2"}}
    for name in ("node-e", "node-f"):
        cluster.create("watch", {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status})
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "agent"}}
    spec = {"nodeName": "node-e", "serviceAccountName": "stallwatch-agent", "containers": [{"name": "a", "image": "a"}]}
    cluster.create("watch", {**manifest, "spec": spec})
    api = Api(cluster.settings_of("watch", "stallwatch-agent", "--bound-object-kind=Pod", "--bound-object-name=agent"))

    def refusal(node, change):
        headers = {"Content-Type": "application/strategic-merge-patch+json"}
        try:
            asyncio.run(api.call("PATCH", f"/api/v1/nodes/{node}/status?dryRun=All", change, headers))
        except ApiError as error:
            return str(error)
        return ""

    def conditions():
        return {each["type"]: each for each in cluster.get("node", "node-e")["status"]["conditions"]}

    own = {"status": {"conditions": [{"type": CONDITION, "status": "True"}]}}
    harness.wait_until(lambda: "only its own node" in refusal("node-f", own), lambda: refusal("node-f", own))
    for change in (
        {"status": {"conditions": [{"type": "Ready", "status": "False"}]}},
        {"status": {"capacity": {"cpu": "64"}}},
        {"metadata": {"labels": {"pool": "other"}}},
    ):
        assert "only the condition" in refusal("node-e", change)

    faults = [NodeFault("lost", Service.REBOOT, "GPU 3 GPU-1 fell off the bus; reboot the node.", 0.0)]
    condition = NodeCondition(api, "node-e", lambda: Fitness(faults=tuple(faults)))
    asyncio.run(condition.update(0))
    assert (conditions()[CONDITION]["status"], conditions()["Ready"]["status"]) == ("True", "True")
    assert "GPU 3 GPU-1" in conditions()[CONDITION]["message"]
    faults.clear()
    asyncio.run(condition.update(1))
    assert conditions()[CONDITION]["status"] == "Unknown"
