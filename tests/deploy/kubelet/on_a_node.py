"""The image, the chart and the examples on a real kubelet. Only `run` starts this, inside its namespaces."""

import json
import os
import re
import sysconfig
from pathlib import Path

import psutil
import pytest

from tests.deploy.cluster import Cluster
from tests.deploy.tools import CHART, ROOT, attempt, example, output, program
from tests.scenarios import harness

SCRIPT = Path(__file__).with_name("train.py")
ADDRESS, RUNTIME = "10.96.0.1", "/run/containerd/containerd.sock"
TORCH = ("torch", "torchgen", "functorch", "typing_extensions.py", "filelock", "sympy", "mpmath", "networkx", "fsspec")
CONTROLLERS = (
    *("daemonset", "deployment", "replicaset", "job", "serviceaccount", "garbagecollector"),
    *("root-ca-cert-publisher", "persistentvolume-binder"),
)
CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{cni}" }}
"""
BRIDGE = {"type": "bridge", "isDefaultGateway": True, "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": ADDRESS,
    "containerRuntimeEndpoint": f"unix://{RUNTIME}",
    "cgroupDriver": "cgroupfs",
    "failSwapOn": False,
    "protectKernelDefaults": True,
    "oomScoreAdj": 0,
    "maxOpenFiles": 20000,
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/flex",
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "100Mi"},
    # Open to anyone, in a network namespace that holds only this test.
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
}


class Node(Cluster):
    def boot(self):
        folder = self.folder
        (folder / "cni").mkdir()
        (folder / "cni/10.conflist").write_text(json.dumps({"cniVersion": "0.4.0", "name": "t", "plugins": [BRIDGE]}))
        (folder / "containerd.toml").write_text(CONTAINERD.format(cni=folder / "cni"))
        (folder / "kubelet.json").write_text(json.dumps(KUBELET))
        runtime = self.start("containerd", "-c", folder / "containerd.toml")
        self.start_api_server()
        common = {"kubeconfig": self.kubeconfig, "secure_port": 0, "leader_elect": "false"}
        self.start("kube-scheduler", **common)
        self.start(
            "kube-controller-manager",
            controllers=",".join(CONTROLLERS),
            root_ca_file=folder / "ca.crt",
            flex_volume_plugin_dir="/var/lib/flex",
            **common,
        )
        harness.wait_until(lambda: attempt("ctr", "version").returncode == 0, lambda: runtime.stderr[-3000:])
        for archive in (folder / "images").iterdir():
            output("ctr", "-n", "k8s.io", "images", "import", archive)
        kubelet = self.start("kubelet", config=folder / "kubelet.json", kubeconfig=self.kubeconfig, node_ip=ADDRESS)
        harness.wait_until(lambda: self.get("nodes")["items"], lambda: kubelet.stderr[-3000:])
        self.kubectl("taint", "node", "node-a", "node.kubernetes.io/not-ready-")

    def until(self, condition):
        return harness.wait_until(condition, self.account, patience_s=300)

    def account(self):
        pods = [pod["metadata"] for pod in self.get("pods", "-A")["items"]]
        logs = [
            self.try_kubectl("logs", "-n", x["namespace"], x["name"], "--all-containers", "--tail=30") for x in pods
        ]
        return "\n".join([self.kubectl("get", "pods,events", "-A"), *(x.stdout + x.stderr for x in logs)])

    def ready_pod(self, component):
        pods = self.get("pods", "-n", "stallwatch", "-l", f"app.kubernetes.io/component={component}")["items"]
        staying = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        return next((x for x in staying if any(c["ready"] for c in x["status"].get("containerStatuses", ()))), None)

    def ask(self, *command):
        prefix = ("exec", "-n", "stallwatch", "deploy/stallwatch-coordinator", "--")
        return self.kubectl(*prefix, *command)

    def metrics(self, component):
        port = 9473 if component == "agent" else 9475
        pod = self.ready_pod(component)
        return harness.get(f"{pod['status']['podIP']}:{port}", "/metrics") if pod else ""

    def install(self):
        self.add_namespace("stallwatch")
        values = "coordinator.persistence.enabled=false,coordinator.settings.stall_after=5,agent.nodeCondition=true"
        self.add_namespace("labelled", pod_security="restricted")
        self.kubectl("label", "namespace", "labelled", "stallwatch.io/watch=true")
        self.helm("install", "stallwatch", CHART, "-n", "stallwatch", "--set", f"{values},injection.enabled=true")
        # There is no DNS and no kube-proxy, so a line in /etc/hosts stands in for the Service.
        address = self.until(lambda: self.ready_pod("coordinator"))["status"]["podIP"]
        self.aliases = [{"ip": address, "hostnames": ["stallwatch-coordinator.stallwatch.svc"]}]
        patch = json.dumps({"spec": {"template": {"spec": {"hostAliases": self.aliases}}}})
        self.kubectl("patch", "-n", "stallwatch", "daemonset/stallwatch-agent", "-p", patch)
        self.until(lambda: "stallwatch_agent_connected 1.0" in self.metrics("agent"))

    def train(self, namespace, name, fault):
        """Runs an example as it is, but for torch's mounts and the GPUs. Returns its pod's Event and the incident."""
        job = example(name)
        pod = job["spec"]["template"]["spec"]
        (trainer,) = pod["containers"]
        del trainer["resources"]
        pod["hostAliases"] = self.aliases
        job["spec"]["template"].pop("metadata", None)  # the label, which the namespace has
        pod.setdefault("volumes", [])
        trainer.setdefault("env", []).append({"name": "FAULT", "value": fault})
        packages, mounts = Path(sysconfig.get_path("purelib")), trainer.setdefault("volumeMounts", [])
        for number, part in enumerate(TORCH):
            # Through a claim, since `restricted` allows no host folder.
            claim = self.lend(namespace, f"torch-{number}", packages / part)
            pod["volumes"].append({"name": claim, "persistentVolumeClaim": {"claimName": claim, "readOnly": True}})
            mounts.append({"name": claim, "mountPath": f"/opt/site-packages/{part}", "readOnly": True})
        self.create(namespace, job)
        selector = ("--field-selector", "reason=TrainingIncident,involvedObject.kind=Pod")
        (event,) = self.until(lambda: self.get("events", "-n", namespace, *selector)["items"])
        path = f"/var/lib/stallwatch/incidents/{event['message'].partition('incident ')[2].split()[0]}/incident.json"
        return event, json.loads(self.until(lambda: self.ask("sh", "-c", f"cat {path} || true")))

    def lend(self, namespace, name, path):
        size, modes = {"storage": "1Gi"}, ["ReadOnlyMany"]
        volume = {"capacity": size, "accessModes": modes, "hostPath": {"path": str(path)}}
        claim = {"resources": {"requests": size}, "accessModes": modes, "volumeName": f"{namespace}-{name}"}
        self.create(
            namespace,
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": claim["volumeName"]}, "spec": volume},
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": claim},
        )
        return name


@pytest.fixture(scope="module")
def node():
    assert "KUBELET_TEST_FOLDER" in os.environ, "start this with `make test-kubelet`"
    with Node(Path(os.environ["KUBELET_TEST_FOLDER"]), ADDRESS, 443) as node:
        node.boot()
        node.install()
        yield node


def assert_names_the_culprit(node, namespace, event, incident, marker, workload="Job/train"):
    (pod,) = (each["metadata"] for each in node.get("pods", "-n", namespace)["items"])
    line = harness.line_of(SCRIPT, marker)
    assert (incident["namespace"], incident["workload"]) == (namespace, workload)
    expected = {"rank": 1, "host": "node-a", "pod": pod["name"], "pod_uid": pod["uid"], "line": line}
    assert expected.items() <= incident["culprits"][-1].items(), json.dumps(incident)
    assert incident["dumps"] == 2, incident
    assert f"train.py:{line}" in event["message"]
    assert event["message"] in node.kubectl("describe", "pod", "-n", namespace, pod["name"])
    print(f"\nEvent on {namespace}/{pod['name']}: {event['message']}")


def test_the_daemonset_sees_into_another_users_frozen_rank_and_finds_it_again_after_a_restart(node):
    node.add_namespace("research")
    event, incident = node.train("research", "job", "freeze")
    assert (incident["cause"], incident["reason"]) == ("stalled", "gil_held")
    assert_names_the_culprit(node, "research", event, incident, "# freeze")
    assert f'rank_pod="{incident["culprits"][0]["pod"]}"' in node.metrics("agent")
    assert "train" in node.ask("stallwatch", "status")
    assert incident["id"] in node.ask("stallwatch", "incidents")
    (agent,) = (x for x in psutil.process_iter() if "--node=node-a" in x.cmdline())
    print(f"The agent's resident memory: {agent.memory_info().rss / 1e6:.0f} MB")
    assert agent.memory_info().rss < 100e6

    node.kubectl("delete", "pod", "-n", "stallwatch", node.ready_pod("agent")["metadata"]["name"])
    node.until(lambda: f'job_id="{incident["job_id"]}"' in node.metrics("agent"))
    node.kubectl("delete", "job", "-n", "research", "train")


def test_a_sidecar_does_it_under_the_restricted_level(node):
    node.add_namespace("tenant", pod_security="restricted")
    commands = re.search(r"^key\(\).*?(?=^```)", (ROOT / "docs/how-to/kubernetes.md").read_text(), re.M | re.S)[0]
    commands = commands.replace("NAMESPACE", "tenant").replace("kubectl", program("kubectl"))
    output("bash", "-ec", commands, env=node.env)
    event, incident = node.train("tenant", "sidecar", "mismatch")
    assert (incident["cause"], incident["proven"]) == ("mismatch", True)
    assert_names_the_culprit(node, "tenant", event, incident, "# mismatch")


def test_the_namespaces_label_is_enough_under_the_restricted_level_and_the_images_pythonpath_stays(node):
    event, incident = node.train("labelled", "labelled-job", "mismatch")
    assert (incident["job"], incident["cause"], incident["proven"]) == ("sft", "mismatch", True)
    assert_names_the_culprit(node, "labelled", event, incident, "# mismatch", "Job/sft")
    node.until(lambda: incident["summary"] in node.kubectl("logs", "-n", "labelled", "job/sft"))
    node.until(lambda: incident["id"] in node.kubectl("describe", "job", "-n", "labelled", "sft"))
    inside = ("exec", "-n", "labelled", "job/sft", "--")
    assert node.kubectl(*inside, "printenv", "PYTHONPATH").strip() == "/srv/library"
    assert "Read-only file system" in node.try_kubectl(*inside, "touch", "/run/stallwatch/file").stderr
    assert not node.get("secrets", "-n", "labelled")["items"]
    node.kubectl("delete", "job", "-n", "labelled", "sft")


def test_a_labelled_pod_starts_while_there_is_no_agent(node):
    def select(nodes):
        patch = json.dumps({"spec": {"template": {"spec": {"nodeSelector": nodes}}}})
        node.kubectl("patch", "-n", "stallwatch", "daemonset/stallwatch-agent", "-p", patch)

    select({"no": "node"})
    node.until(lambda: not node.get("pods", "-n", "stallwatch", "-l", "app.kubernetes.io/component=agent")["items"])
    job = example("labelled-job")
    job["metadata"]["name"] = "alone"
    job["spec"]["template"]["spec"]["containers"][0] |= {"command": ["printenv", "STALLWATCH"], "resources": {}}
    node.create("labelled", job)
    node.until(lambda: node.get("job", "-n", "labelled", "alone")["status"].get("succeeded"))
    select(None)
    node.until(lambda: "stallwatch_agent_connected 1.0" in node.metrics("agent"))


def test_the_agent_sets_its_condition_beside_the_kubelets(node):
    def conditions():
        return {each["type"]: each["status"] for each in node.get("node", "node-a")["status"]["conditions"]}

    node.until(lambda: "StallwatchGpuFault" in conditions())
    assert conditions()["StallwatchGpuFault"] == "Unknown"  # there is no driver here
    assert conditions()["Ready"] == "True"
