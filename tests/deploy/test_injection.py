"""The label stallwatch.io/watch, and an upgrade from the released chart, against a real API server."""

import copy
import json
import subprocess

import pytest
import yaml

from tests.deploy.cluster import Cluster
from tests.deploy.tools import CHART, ROOT, example, objects, output
from tests.scenarios import harness

RELEASE = "29236ca"
LABEL, NOTE = "stallwatch.io/watch", "stallwatch.io/not-watched"
CLAIM = {"name": "stallwatch", "persistentVolumeClaim": {"claimName": "stallwatch-socket", "readOnly": True}}
HOST_FOLDER = {"name": "stallwatch", "hostPath": {"path": "/run/stallwatch", "type": "DirectoryOrCreate"}}
ON = {"name": "STALLWATCH", "value": "1"}
SPEC = example("labelled-job")["spec"]["template"]["spec"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_api_server()
        flags = {"secure_port": 0, "leader_elect": "false", "flex_volume_plugin_dir": cluster.folder / "flex"}
        controllers = "job,persistentvolume-binder"
        cluster.start("kube-controller-manager", kubeconfig=cluster.kubeconfig, controllers=controllers, **flags)
        for name in ("watch", "open"):
            cluster.add_namespace(name)
        for name in ("tenant", "listed", "forgotten", "emptied"):
            cluster.add_namespace(name, pod_security="restricted")
        cluster.kubectl("label", "namespace", "tenant", "emptied", f"{LABEL}=true")
        values = "injection.enabled=true,injection.namespaces={listed}"
        notes = cluster.helm("install", "stallwatch", CHART, "-n", "watch", "--set", values)
        assert "These have one: emptied, listed, tenant." in notes
        for name, volume in (("open", HOST_FOLDER), ("tenant", CLAIM), ("emptied", CLAIM)):
            harness.wait_until(lambda x=name, y=volume: admit(cluster, x)["spec"].get("volumes") == [y], name)
        yield cluster


def pod_with(label="true", container=None, **spec):
    whole = {**copy.deepcopy(SPEC), "automountServiceAccountToken": False, **spec}
    whole["containers"][0] |= container or {}
    metadata = {"name": "trial", "labels": {} if label is None else {LABEL: label}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": whole}


def try_admit(cluster, namespace, pod):
    return cluster.try_kubectl("create", "-n", namespace, "--dry-run=server", "-ojson", "-f-", input=json.dumps(pod))


def admit(cluster, namespace, *arguments, **changes):
    result = try_admit(cluster, namespace, pod_with(*arguments, **changes))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def mounts_of(container):
    return {mount["mountPath"] for mount in container.get("volumeMounts", ()) if mount["name"] == "stallwatch"}


def test_an_unchanged_job_in_a_labelled_restricted_namespace_gets_the_hook_and_the_socket(cluster):
    job = example("labelled-job")
    del job["spec"]["template"]["metadata"]
    cluster.create("tenant", job)
    (pod,) = harness.wait_until(lambda: cluster.get("pods", "-n", "tenant")["items"])
    (container,) = pod["spec"]["containers"]
    assert CLAIM in pod["spec"]["volumes"]
    assert container["env"] == [ON]
    assert {"/run/stallwatch", "/usr/lib/python312.zip", "/opt/conda/lib/python311.zip"} < mounts_of(container)
    assert all(mount["readOnly"] for mount in container["volumeMounts"])
    assert NOTE not in pod["metadata"].get("annotations", {})
    assert not cluster.get("secrets", "-n", "tenant")["items"]
    harness.wait_until(lambda: cluster.get("pvc", "-n", "tenant", "stallwatch-socket")["status"]["phase"] == "Bound")


@pytest.mark.parametrize(
    ("namespace", "label", "volumes"),
    [
        ("open", "true", [HOST_FOLDER]),
        ("open", "Yes", [HOST_FOLDER]),
        ("open", None, None),
        ("listed", "true", [CLAIM]),
        ("listed", None, None),
        ("tenant", "false", None),
    ],
)
def test_the_pods_label_comes_before_the_namespaces(cluster, namespace, label, volumes):
    pod = admit(cluster, namespace, label)
    assert pod["spec"].get("volumes") == volumes
    assert ("env" in pod["spec"]["containers"][0]) == bool(volumes)
    assert NOTE not in pod["metadata"].get("annotations", {})


def test_without_a_claim_a_restricted_pod_is_left_alone_and_told_why(cluster):
    cluster.kubectl("patch", "pvc", "-n", "emptied", "stallwatch-socket", "-p", '{"metadata":{"finalizers":null}}')
    cluster.kubectl("delete", "pvc", "-n", "emptied", "stallwatch-socket", "--wait=false")
    for namespace in ("forgotten", "emptied"):
        harness.wait_until(lambda name=namespace: "volumes" not in admit(cluster, name)["spec"])
        assert "injection.namespaces" in admit(cluster, namespace)["metadata"]["annotations"][NOTE]


FROM_MAP = {"name": "PYTHONPATH", "valueFrom": {"configMapKeyRef": {"name": "paths", "key": "python"}}}
TWICE = [{"name": "A", "value": "1"}, {"name": "A", "value": "$(A)2"}]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            [{"name": "PYTHONPATH", "value": "/a:$(B)"}],
            [{"name": "PYTHONPATH", "value": "/a:$(B):/run/stallwatch"}, ON],
        ),
        ([{"name": "PYTHONPATH", "value": ""}], [{"name": "PYTHONPATH", "value": "/run/stallwatch"}, ON]),
        ([FROM_MAP], [FROM_MAP, ON]),
        (TWICE, [*TWICE, ON]),
        ([{"name": "STALLWATCH", "value": "0"}], [{"name": "STALLWATCH", "value": "0"}]),
    ],
)
def test_the_pods_own_variables_are_kept(cluster, given, expected):
    assert admit(cluster, "tenant", container={"env": given})["spec"]["containers"][0]["env"] == expected


def test_nothing_is_mounted_inside_the_pods_own_volumes(cluster):
    def container(name, path):
        return {
            **SPEC["containers"][0],
            "name": name,
            "volumeMounts": [{"name": "v", "mountPath": path, "readOnly": True}],
        }

    containers = [container("a", "/opt/conda/"), container("b", "/run"), container("c", "/usr/lib/python312.zip")]
    pod = admit(cluster, "tenant", containers=containers, volumes=[{"name": "v", "emptyDir": {}}])
    conda, run, same = map(mounts_of, pod["spec"]["containers"])
    assert "/usr/lib/python312.zip" in conda and not any("/opt/conda" in path for path in conda)
    assert not run
    assert "/usr/lib/python311.zip" in same and "/usr/lib/python312.zip" not in same


@pytest.mark.parametrize(
    "spec",
    [
        example("job")["spec"]["template"]["spec"],
        example("sidecar")["spec"]["template"]["spec"],
        {"volumes": [{"name": "stallwatch", "emptyDir": {}}]},
        {"nodeSelector": {"kubernetes.io/os": "windows"}},
    ],
)
def test_a_pod_that_is_set_up_by_hand_or_cannot_be_watched_is_left_alone(cluster, spec):
    assert admit(cluster, "open", **spec)["spec"] == admit(cluster, "open", None, **spec)["spec"]


@pytest.mark.parametrize(("read_only", "mount"), [(False, {}), (True, {"subPath": "a"}), (True, {"subPathExpr": "a"})])
def test_a_tenant_cannot_write_through_its_claim(cluster, read_only, mount):
    volume = {"name": "own", "persistentVolumeClaim": {"claimName": "stallwatch-socket", "readOnly": read_only}}
    pod = pod_with("false", {"volumeMounts": [{"name": "own", "mountPath": "/own", **mount}]}, volumes=[volume])
    harness.wait_until(lambda: "needs `readOnly: true`" in try_admit(cluster, "tenant", pod).stderr)


def test_set_python_path_spares_a_container_whose_variables_admission_cannot_see(cluster):
    upgrade = ("upgrade", "stallwatch", CHART, "-n", "watch", "--reuse-values", "--set")
    assert "replaces a PYTHONPATH" in cluster.helm(*upgrade, "injection.setPythonPath=true")
    path = {"name": "PYTHONPATH", "value": "/run/stallwatch"}
    harness.wait_until(lambda: admit(cluster, "open")["spec"]["containers"][0]["env"] == [path, ON])
    hidden = admit(cluster, "open", container={"envFrom": [{"configMapRef": {"name": "paths"}}]})
    assert hidden["spec"]["containers"][0]["env"] == [ON]
    cluster.helm(*upgrade, "injection.setPythonPath=false")
    harness.wait_until(lambda: admit(cluster, "open")["spec"]["containers"][0]["env"] == [ON])


@pytest.mark.parametrize(("version", "api"), [("1.33.0", None), ("1.34.0", "v1beta1"), ("1.36.0", "v1")])
def test_without_a_cluster_the_version_decides_on_the_policy(version, api):
    rendered = objects(output("helm", "template", CHART, "--set", "injection.enabled=true", "--kube-version", version))
    found = [x["apiVersion"].partition("/")[2] for x in rendered if x["kind"] == "MutatingAdmissionPolicy"]
    assert found == ([api] if api else [])


def test_an_upgrade_from_the_released_chart_keeps_values_secrets_and_incidents_also_on_an_older_cluster(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE, "helm"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the release's commit, which this copy of the repository lacks")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    with Cluster(tmp_path) as cluster:
        cluster.start_api_server(mutating_policies=False)
        cluster.add_namespace("watch")

        def kept():
            names = ("secret/stallwatch-tls", "secret/stallwatch-tokens", "pvc/stallwatch-incidents")
            found = cluster.get("-n", "watch", *names)["items"]
            coordinator = cluster.get("deploy", "-n", "watch", "stallwatch-coordinator")["spec"]["template"]["spec"]
            return [(x["metadata"]["uid"], x.get("data"), x.get("spec")) for x in found], coordinator["volumes"]

        def settings(component):
            text = cluster.get("configmap", "-n", "watch", f"stallwatch-{component}")["data"]["settings.yaml"]
            return yaml.safe_load(text)

        values = ("--set", "coordinator.settings.stall_after=77,agent.securityContext.privileged=true")
        cluster.helm("install", "stallwatch", tmp_path / "helm/stallwatch", "-n", "watch", *values)
        before, upgrade = kept(), ("upgrade", "stallwatch", CHART, "-n", "watch")
        for flags in (("--reuse-values",), ("--reuse-values", "--set", "injection.enabled=true"), values):
            notes = cluster.helm(*upgrade, *flags)
            assert kept() == before
            assert (settings("coordinator")["stall_after"], settings("agent")["state_dir"]) == (
                77,
                "/var/lib/stallwatch",
            )
            assert ("does not serve MutatingAdmissionPolicy" in notes) == ("injection.enabled=true" in flags)


def test_values_that_an_upgrade_lacks_get_the_defaults_of_values_yaml():
    def policy(*flags):
        rendered = objects(output("helm", "template", CHART, "--set", "injection.enabled=true", *flags))
        return [each for each in rendered if each["kind"] == "MutatingAdmissionPolicy"]

    lacking = ",".join(f"injection.{x}=null" for x in ("defaultPodSecurity", "pythonLibFolders", "pythonVersions"))
    assert policy("--kube-version=1.36.0") == policy("--kube-version=1.36.0", "--set", lacking) != []
