"""`recover` against a real API server and its Job controller, with the rights that the chart grants.

There is no kubelet. `Pods` stands in for it: it runs an agent and torchrun for each pod, and reports how that ended.
"""

import asyncio
import contextlib
import json

import pytest

from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.fitness import Fitness
from stallwatch.model.incident import Incident
from stallwatch.schedulers.kubernetes.api import STRATEGIC_MERGE, Api, ApiError
from stallwatch.schedulers.kubernetes.recovery import TAINT, NodeTaints
from tests.deploy.cluster import Cluster
from tests.deploy.tools import CHART, example
from tests.scenarios import harness
from tests.scenarios.recovery import STEPS, actions_of, resumed_at

ACCOUNT = "stallwatch-coordinator"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_api_server()
        flags = {"secure_port": 0, "leader_elect": "false", "flex_volume_plugin_dir": cluster.folder / "flex"}
        cluster.start("kube-controller-manager", kubeconfig=cluster.kubeconfig, controllers="job", **flags)
        for namespace in ("watch", "research"):
            cluster.add_namespace(namespace)
        values = "coordinator.settings.on_incident=recover,recovery.taint=true"
        cluster.helm("install", "stallwatch", CHART, "-n", "watch", "--set", values)
        harness.wait_until(lambda: cluster.may("watch", ACCOUNT, "patch", "nodes"), "the coordinator's role")
        yield cluster


class Pods(contextlib.ExitStack):
    def __init__(self, cluster, name, folder, coordinator, fault):
        super().__init__()
        self._cluster, self._name, self._folder = cluster, name, folder
        self._coordinator, self._fault, self._port = coordinator, fault, harness.free_port()
        self.launchers, self._reported = {}, set()

    def listed(self):
        return self._cluster.get("pods", "-n", "research", "-l", f"job-name={self._name}")["items"]

    def job_ends(self):
        """Starts new pods and reports those that have ended. Returns the Job's final condition, once it has one."""
        for metadata in (pod["metadata"] for pod in self.listed()):
            if (name := metadata["name"]) not in self.launchers:
                self.launchers[name] = self._start(metadata)
            elif name not in self._reported and (status := self.launchers[name].process.poll()) is not None:
                self._reported.add(name)
                patch = json.dumps({"status": {"phase": "Failed" if status else "Succeeded"}})
                self._cluster.try_kubectl("patch", "pod", "-n", "research", name, "--subresource=status", "-p", patch)
        conditions = self._cluster.get("job", "-n", "research", self._name)["status"].get("conditions", ())
        return next((each for each in conditions if each["type"] in ("Complete", "Failed")), None)

    def _start(self, metadata):
        name, index = metadata["name"], metadata["annotations"]["batch.kubernetes.io/job-completion-index"]
        env = harness.environment(
            STALLWATCH_KUBERNETES_OWN_POD=f"research/{name}/{metadata['uid']}",
            STALLWATCH_KUBERNETES_OWN_WORKLOAD=f"Job/{self._name}",
            STALLWATCH_GPU_ENABLED="false",
        )
        path, flags = self.enter_context(harness.socket_path()), ("--coordinator", self._coordinator, "--node", name)
        self.enter_context(harness.start_agent(self._folder, path, *flags, env=env, name=f"agent-{name}"))
        options = ("--nnodes=2", f"--node-rank={index}", "--master-addr=127.0.0.1", f"--master-port={self._port}")
        command = harness.torchrun("resumable.py", self._folder, STEPS, self._fault, ranks=1, options=options)
        return self.enter_context(harness.Started(command, self._folder, name, harness.hooked(path)))


def run_job(cluster, folder, name, fault):
    """The example's Job, with two pods. Returns its final condition, its pods and the incidents."""
    job, address = example("job"), f"127.0.0.1:{harness.free_port()}"
    job["metadata"]["name"] = name
    job["spec"].update(completions=2, parallelism=2, completionMode="Indexed")
    access = cluster.settings_of("watch", ACCOUNT)
    env = harness.environment(
        STALLWATCH_KUBERNETES_ENABLED="true",
        STALLWATCH_KUBERNETES_API_SERVER=access.api_server,
        STALLWATCH_KUBERNETES_CREDENTIALS=access.credentials,
    )
    flags = ["--listen", address, "--on-incident", "recover", "--stall-after", "3"]
    with harness.Watcher("coordinator", flags, folder, "coordinator", env) as coordinator:
        coordinator.until(lambda: harness.get(coordinator.http, "/healthz"))
        cluster.create("research", job)
        with Pods(cluster, name, folder, address, fault) as pods:
            end = harness.wait_until(pods.job_ends, lambda: coordinator.stderr, patience_s=400)
            return end, pods.listed(), coordinator.incidents()


def marks(pods):
    return sorted(each["type"] for pod in pods for each in pod["status"].get("conditions", ()))


@pytest.mark.timeout(500)
def test_retry_replaces_the_pods_despite_a_backoff_limit_of_zero(cluster, tmp_path):
    end, pods, (incident,) = run_job(cluster, tmp_path, "stalls", "stall@7")
    assert (end["type"], len(pods), resumed_at(tmp_path)) == ("Complete", 4, [0, 5])
    assert marks(pods) == ["StallwatchRetry"] * 2
    assert actions_of(incident) == [("retry", "done"), ("pod_condition", "done")]
    assert incident["restarted_at"]


@pytest.mark.timeout(500)
def test_stop_fails_the_job(cluster, tmp_path):
    end, _, (incident,) = run_job(cluster, tmp_path, "has-a-bug", "mismatch@7!")
    assert (end["type"], end["reason"], resumed_at(tmp_path)) == ("Failed", "PodFailurePolicy", [0])
    assert "StallwatchStop" in end["message"]
    assert actions_of(incident) == [("stop", "done"), ("pod_condition", "done")]


def test_an_unfit_node_is_tainted_until_it_is_fit_and_the_coordinator_can_change_nothing_else(cluster):
    theirs = {"key": "theirs", "effect": "NoSchedule"}
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"}, "spec": {"taints": [theirs]}}
    spec = {"containers": [{"name": "a", "image": "a"}]}
    cluster.create("research", node, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec})
    api, unfit, pod = Api(cluster.settings_of("watch", ACCOUNT)), {"n1"}, "namespaces/research/pods/a/status"

    def refusal(path, change):
        try:
            asyncio.run(api.call("PATCH", f"/api/v1/{path}?dryRun=All", change, STRATEGIC_MERGE))
        except ApiError as error:
            return str(error)
        return ""

    def taints():
        return cluster.get("node", "n1")["spec"]["taints"]

    harness.wait_until(lambda: "only the taint" in refusal("nodes/n1", {"spec": {"unschedulable": True}}))
    assert "only the taint" in refusal("nodes/n1", {"spec": {"taints": [{**TAINT, "effect": "NoExecute"}, *taints()]}})
    assert "only the conditions" in refusal(pod, {"status": {"phase": "Failed"}})
    assert "no metadata" in refusal(pod, {"metadata": {"labels": {"a": "b"}}})

    async def story():
        actuator, before = NodeTaints(api, lambda: unfit), taints()
        record = IncidentRecord.of(Incident("id", "job", 2, None)).with_changes(faulty_nodes=("n1", "n2"))
        assert [(await actuator.apply(record, None)).outcome for _ in range(2)] == ["done", "done"]
        assert taints() == [*before, TAINT]
        unfit.clear()
        actuator.on_node("n1", Fitness(driver_answers=True), was_unfit=True)
        await asyncio.to_thread(harness.wait_until, lambda: taints() == before)

    asyncio.run(story())
