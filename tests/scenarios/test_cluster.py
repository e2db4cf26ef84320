"""Real torchrun jobs on two nodes: in network namespaces where they are allowed, and else on loopback."""

import json
import pickle
import shutil

import pytest

from tests.cluster.receiver import Receiver
from tests.scenarios.harness import environment, line_of, run, torchrun
from tests.support.network import CONTROL, TRAINING, Loopback, two_hosts
from tests.support.real_cluster import SCRIPT, Cluster

pytestmark = [pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl"), pytest.mark.timeout(900)]
STALL_AFTER_S = 8


def culprits(incident):
    return [(each["rank"], each["host"], each["line"]) for each in incident["culprits"]]


def start_all(cluster, per_node, **variables):
    cluster.start_coordinator()
    for host in (0, 1):
        cluster.start_agent(host)
    cluster.start_job(per_node, **variables)
    cluster.until_steps()
    return cluster.until_watched(2 * per_node)


def test_a_stall_cut_links_and_a_mismatch_each_give_one_right_incident(tmp_path):
    with two_hosts() as network, Cluster(tmp_path, network, STALL_AFTER_S) as cluster:
        job = start_all(cluster, per_node=2, STALLWATCH_JOB="two-nodes")
        assert job["name"] == "two-nodes"
        assert [rank["node"] for rank in job["ranks"]] == ["node-0", "node-0", "node-1", "node-1"]

        cluster.stall()
        stall = cluster.until_incident(1)
        assert (stall["cause"], culprits(stall)) == ("stalled", [(3, "node-1", line_of(SCRIPT, "# stall"))])
        assert cluster.dumped_ranks(stall) == [0, 1, 2, 3]
        cluster.release()
        cluster.until_incident(count := 1, status="resolved")

        if network.can_cut:
            network.cut(TRAINING)
            stuck = cluster.until_incident(2)
            assert stuck["cause"] == "stuck"
            assert cluster.dumped_ranks(stuck) == [0, 1, 2, 3]
            network.mend(TRAINING)
            cluster.until_incident(2, status="resolved")

            network.cut(CONTROL, TRAINING)
            lost = cluster.until_incident(3)
            assert (lost["cause"], [x[:2] for x in culprits(lost)]) == ("lost", [(2, "node-1"), (3, "node-1")])
            assert cluster.dumped_ranks(lost) == [0, 1]
            network.mend(CONTROL)
            cluster.until_incident(3, dumps=4, missing_dumps=[])
            assert cluster.dumped_ranks(lost) == [0, 1, 2, 3]
            network.mend(TRAINING)
            cluster.until_incident(count := 3, status="resolved")

        cluster.order("mismatch")
        mismatch = cluster.until_incident(count + 1)
        assert (mismatch["cause"], mismatch["proven"]) == ("mismatch", True)
        assert culprits(mismatch) == [(3, "node-1", line_of(SCRIPT, "# mismatch"))]
        assert cluster.dumped_ranks(mismatch) == [0, 1, 2, 3]


def test_killing_agents_and_coordinator_harms_neither_job_nor_incident(tmp_path):
    def kill_and_restart(state):
        for each in (cluster.coordinator, cluster.agents[1]):
            each.kill()
        if state == "progressing":
            cluster.until_steps()
        cluster.start_coordinator()
        cluster.start_agent(1)
        return cluster.until_watched(2, state)

    def until_receipts(*events):
        receipts = cluster.state / "incidents" / incident["id"] / "announced.txt"
        cluster.until(lambda: receipts.exists() and tuple(receipts.read_text().split()) == events)

    with (
        Receiver() as receiver,
        Cluster(tmp_path, Loopback(), STALL_AFTER_S, STALLWATCH_WEBHOOK_URL=receiver.url) as cluster,
    ):
        start_all(cluster, per_node=1)
        cluster.agents[0].kill()
        cluster.until_steps()
        cluster.start_agent(0)
        cluster.until_watched(2)
        kill_and_restart("progressing")
        assert not cluster.incidents()

        cluster.stall()
        incident = cluster.until_incident(1, cause="stalled")
        until_receipts("opened")
        assert kill_and_restart("incident")["incidents"] == [incident["id"]]
        cluster.release()
        cluster.until_incident(1, status="resolved")
        until_receipts("opened", "resolved")

        kill_and_restart("progressing")
        cluster.order("stop")
        assert [node.wait() for node in cluster.nodes] == [0, 0]
        assert [node.printed for node in cluster.nodes] == ["rank 0 mean 3.0\n", "rank 1 mean 3.0\n"]
        cluster.until(lambda: not cluster.jobs())
        assert [each["id"] for each in cluster.incidents()] == [incident["id"]]
        assert receiver.events == ["opened", "resolved"]
        assert cluster.dumped_ranks(incident) == [0, 1]
        folder = cluster.state / "incidents" / incident["id"]
        assert json.loads((folder / "incident.json").read_text())["dumps"] == 2
        assert (folder / "report.html").read_text().rstrip().endswith("</html>")
        assert not list(cluster.state.rglob("*.tmp"))


def test_with_no_coordinator_agents_save_their_own_dumps_and_it_catches_up(tmp_path):
    with Cluster(tmp_path, Loopback(), STALL_AFTER_S) as cluster:
        for host in (0, 1):
            cluster.start_agent(host)
        cluster.start_job(per_node=1, TIMEOUT_S=40)
        cluster.until_steps()
        cluster.until(lambda: all("listening for ranks" in agent.stderr for agent in cluster.agents))
        cluster.until_steps(20)
        cluster.order("mismatch")
        for host in (0, 1):
            (dump,) = cluster.until(lambda host=host: list(tmp_path.glob(f"node-{host}/node-dumps/*/trace_{host}")))
            assert pickle.loads(dump.read_bytes())["entries"]
        assert [node.process.poll() for node in cluster.nodes] == [None, None]
        cluster.start_coordinator()
        assert cluster.until_incident(1)["cause"] == "mismatch"


def test_an_elastic_job_under_run_joins_and_its_restart_is_a_new_attempt(tmp_path):
    with two_hosts() as network, Cluster(tmp_path, network, 120) as cluster:
        cluster.start_coordinator()
        # With a shared store, a restarted rank may read the address that its peer had in the first attempt.
        cluster.start_elastic_job(TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1)
        cluster.until_steps()
        first = cluster.until_watched(2)
        cluster.order("crash")
        crash = cluster.until_incident(1)
        assert (crash["cause"], crash["reason"]) == ("exited", "exception")
        assert culprits(crash) == [(1, first["ranks"][1]["node"], line_of(SCRIPT, "# crash"))]
        cluster.until_steps()
        second = cluster.until_watched(2)
        assert not {rank["pid"] for rank in first["ranks"]} & {rank["pid"] for rank in second["ranks"]}
        cluster.order("stop")
        assert [node.wait() for node in cluster.nodes] == [0, 0]
        cluster.until(lambda: not cluster.jobs())
        assert len(cluster.incidents()) == 1


def test_run_on_its_own_posts_to_the_webhook_before_it_ends(tmp_path):
    (tmp_path / "crash").touch()
    with Receiver() as receiver:
        receiver.statuses = [503]
        watcher = run(tmp_path, torchrun(SCRIPT, tmp_path), env=environment(STALLWATCH_WEBHOOK_URL=receiver.url))
    (incident,), (post,) = watcher.incidents(), receiver.taken
    assert (post["summary"], post["link"]) == (incident["summary"], f"http://{watcher.http}/incidents/{incident['id']}")
