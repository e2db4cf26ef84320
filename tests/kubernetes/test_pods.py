import asyncio
import contextlib
import os
import random
import uuid

import pytest

from stallwatch.agent.core import Agent, no_workload
from stallwatch.agent.identity import Refused, identify
from stallwatch.agent.ranks.process import Process
from stallwatch.model.cluster import Workload
from stallwatch.model.heartbeat import Hello
from stallwatch.schedulers.kubernetes import add_kubernetes_to_agent
from stallwatch.schedulers.kubernetes.api import ApiError
from stallwatch.schedulers.kubernetes.owners import workload_of
from stallwatch.schedulers.kubernetes.pods import PodDirectory, pod_uid
from stallwatch.settings.kubernetes import KubernetesSettings
from tests.support.kubernetes import UID, ScriptedApi

OTHER = "99999999-1111-4222-8333-444455556666"
CONTAINER = "f" * 64
LAYOUTS = (
    "4:memory:/kubepods/burstable/pod{dashes}/{container}\n0::/\n",
    "0::/kubepods.slice/kubepods-pod{underscores}.slice/cri-containerd-{container}.scope\n",
    "0::/../../../kubepods-besteffort.slice/kubepods-besteffort-pod{underscores}.slice/crio-{container}.scope\n",
    "0::/../../pod{dashes}/{container}\n",
    "1:name=systemd:/system.slice/containerd.service/kubepods-burstable-pod{underscores}.slice:cri-containerd:{container}",
)


def cgroup(uid=UID, layout=LAYOUTS[0]):
    return layout.format(dashes=uid, underscores=uid.replace("-", "_"), container=CONTAINER)


def listing(*uids):
    return {"items": [{"metadata": {"namespace": "research", "name": f"pod-{uid[0]}", "uid": uid}} for uid in uids]}


class Node:
    def __init__(self, *replies):
        self.now, self.api = 0.0, ScriptedApi(*replies)
        self.directory = PodDirectory(self.api, "node-b", lambda: self.now)

    def find(self, text):
        try:
            return asyncio.run(self.directory.find(text)).pod
        except Refused as error:
            return str(error)

    @property
    def success(self):
        return next(self.directory.collect()).samples[0].value


def test_the_uid_is_found_in_every_layout_whatever_a_container_names_below_it():
    chance = random.Random(6)
    for _ in range(300):
        uid, below = (str(uuid.UUID(int=chance.getrandbits(128))) for _ in range(2))
        text = cgroup(uid, chance.choice(LAYOUTS))
        assert pod_uid(text) == uid
        noise = "".join(chance.choices("pod/-_.:0af\0é", k=40))
        assert pod_uid(text.replace(CONTAINER, f"{CONTAINER}/{noise}/pod{below}")) == uid


@pytest.mark.parametrize("text", ["", "0::/\n", "0::/user.slice/user-1000.slice\n", f"0::/libpod-{CONTAINER}.scope\n"])
def test_a_process_outside_any_pod_has_no_workload_and_costs_no_call(text):
    node = Node(listing(UID))
    assert asyncio.run(node.directory.find(text)) is None
    assert node.api.calls == []


@pytest.mark.parametrize(
    ("labels", "owner", "expected"),
    [
        ({}, ("PyTorchJob", "sft"), "PyTorchJob/sft"),
        ({"jobset.sigs.k8s.io/jobset-name": "sft"}, ("Job", "sft-workers-0"), "JobSet/sft"),
        ({"pod-template-hash": "5d9c"}, ("ReplicaSet", "sft-5d9c"), "Deployment/sft"),
        ({}, ("ReplicaSet", "sft-5d9c"), "ReplicaSet/sft-5d9c"),
        (None, None, ""),
    ],
)
def test_the_workload_is_what_the_user_made(labels, owner, expected):
    owners = owner and [{"kind": "ConfigMap", "name": "x"}, {"kind": owner[0], "name": owner[1], "controller": True}]
    metadata = {"namespace": "a", "name": "b", "uid": UID, "labels": labels, "ownerReferences": owners}
    assert workload_of(metadata).owner == expected


def test_the_ranks_of_a_pod_share_one_call_and_are_still_known_in_an_outage():
    node = Node(listing(UID), ApiError("down"))

    async def all_at_once():
        return await asyncio.gather(*(node.directory.find(cgroup()) for _ in range(8)))

    assert set(asyncio.run(all_at_once())) == {Workload("research", "pod-0", UID)}
    assert len(node.api.calls) == 1
    node.now = 3600
    assert "down" in node.find(cgroup(OTHER))
    assert node.find(cgroup()) == "pod-0"


@pytest.mark.parametrize("reply", [ApiError("down"), listing(OTHER), {"items": None}, {"items": [5]}, {}])
def test_an_unknown_pod_is_refused_without_flooding_the_server_and_admitted_once_it_is_known(reply):
    node = Node(reply)
    for node.now in range(300):
        assert "unwatched for now" in node.find(cgroup())
    assert len(node.api.calls) <= 15
    assert not node.success
    node.api.replies, node.now = [listing(UID)], 330
    assert node.find(cgroup()) == "pod-0"
    assert node.success


def test_a_pod_that_is_never_listed_does_not_hold_up_a_new_one():
    node = Node(listing())
    for node.now in range(100):
        node.find(cgroup(OTHER))
    node.api.replies, node.now = [listing(UID)], 101
    assert node.find(cgroup()) == "pod-0"


def test_a_cgroup_named_after_a_neighbour_does_not_make_it_the_neighbour():
    posing = cgroup().replace(CONTAINER, f"{CONTAINER}/pod{OTHER}")
    node = Node(listing(OTHER), ApiError("down"), listing(OTHER), listing(OTHER, UID))
    assert node.find(cgroup(OTHER)) == "pod-9"
    for node.now in (0, 100, 200):
        assert "unwatched" in node.find(posing)
    node.now = 300
    assert node.find(posing) == "pod-0"


def test_by_default_nothing_is_added_and_a_sidecar_overrules_the_jobs_word():
    agent = Agent("node-b", lambda: 0.0)
    add_kubernetes_to_agent(agent, KubernetesSettings())
    assert (agent.find_workload, agent.extensions) == (no_workload, [])
    add_kubernetes_to_agent(agent, KubernetesSettings(own_pod=f"research/sft-0/{UID}", own_workload="Job/sft"))
    hello = Hello(pid=os.getpid(), rank=0, world_size=2, job="sft", namespace="finance")
    rank = asyncio.run(agent.attach(hello, os.getpid(), os.getuid()))
    rank.process.close()
    assert rank.identity.namespace == "research"
    assert rank.identity.workload == Workload("research", "sft-0", UID, "Job/sft")


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"enabled": True}, "set api_server, because this process is not in a pod"),
        ({"node_condition": True}, "node_condition needs `enabled: true`"),
        ({"api_server": "http://127.0.0.1:1"}, "https"),
        ({"own_pod": "$(NAMESPACE)/a/b"}, "NAMESPACE/NAME/UID"),
    ],
)
def test_bad_settings_are_refused(values, complaint, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(ValueError, match=complaint):
        KubernetesSettings(**values)


def owned_by(api_version, kind, name):
    return {
        "ownerReferences": [{"apiVersion": api_version, "kind": kind, "name": name, "uid": name, "controller": True}]
    }


RAY_CLUSTER = owned_by("ray.io/v1", "RayCluster", "sft-x7k2p")


@pytest.mark.parametrize(
    ("pod", "reply", "expected", "kind"),
    [
        (owned_by("batch.volcano.sh/v1alpha1", "Job", "sft"), None, "VolcanoJob/sft", "Job"),
        (RAY_CLUSTER, {"uid": "c", **owned_by("ray.io/v1", "RayJob", "sft")}, "RayJob/sft", "RayJob"),
        (RAY_CLUSTER, {"uid": "c", **owned_by("ray.io/v1", "RayService", "a")}, "RayCluster/sft-x7k2p", "RayCluster"),
        (RAY_CLUSTER, ApiError("forbidden", 403), "RayCluster/sft-x7k2p", "RayCluster"),
    ],
)
def test_the_outer_workload_is_looked_up_once_and_a_failure_costs_only_the_name(pod, reply, expected, kind):
    pods = listing(UID)
    pods["items"][0]["metadata"] |= pod
    node = Node(pods, reply if isinstance(reply, ApiError) else {"metadata": reply})

    async def all_at_once():
        return await asyncio.gather(*(node.directory.find(cgroup()) for _ in range(8)))

    assert {(x.owner, x.owner_reference.kind) for x in asyncio.run(all_at_once())} == {(expected, kind)}
    assert len(node.api.calls) == 1 + bool(reply)


@pytest.mark.parametrize(
    ("is_unnamed", "owner", "name"), [(True, "Job/sft", "sft"), (False, "Job/sft", "a"), (True, "", "a")]
)
def test_a_job_is_named_after_its_workload_unless_it_has_a_name(is_unnamed, owner, name):
    with contextlib.closing(Process(os.getpid(), os.geteuid())) as process:
        hello = Hello(os.getpid(), 0, 2, "a", job_is_script_name=is_unnamed)
        assert identify(hello, process, Workload("research", "pod", UID, owner)).job == name


def test_a_label_names_the_team():
    metadata = {"namespace": "research", "name": "train-0", "uid": UID}
    assert workload_of(metadata).team == ""
    assert workload_of({**metadata, "labels": {"stallwatch.io/team": "vision"}}).team == "vision"
