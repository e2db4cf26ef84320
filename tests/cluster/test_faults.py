"""Faults of the watchers themselves, and large jobs, with simulated nodes on the real link."""

import asyncio
import json

import pytest

from stallwatch.coordinator.evidence import collector
from stallwatch.coordinator.web.views import job_view
from stallwatch.model.cluster import FromAgent, NodeReport
from stallwatch.model.vocabulary import Presence
from stallwatch.wire import codec, remote
from stallwatch.wire.endpoints import JOIN
from tests.cluster.receiver import Receiver
from tests.scenarios.harness import STALLWATCH, Started, Watcher, environment, free_port
from tests.support.coordinator import coordinator_in, in_loop, until
from tests.support.simulated_nodes import Job, Node, joined


def blamed(document):
    return document["cause"], [each["rank"] for each in document["culprits"]]


@in_loop
async def test_a_node_with_no_agent_is_unwatched_and_not_guilty(tmp_path):
    job = Job(stall_after=0.5)
    async with coordinator_in(tmp_path) as rig, joined(rig.nodes(job)[0]):
        monitor = await rig.monitor_of(job, ranks=2)
        job.strike("stalled", 3)
        await until(lambda: sum(bool(command.look) for command in job.members[0].commands) >= 4)
        assert not rig.records
        assert job_view(monitor, rig.coordinator.warnings, rig.coordinator.now())["unwatched_ranks"] == 2
        assert "unwatched</span>: ranks 2-3" in (await rig.ask(f"/jobs/{job.id}"))[1]


@in_loop
async def test_a_dead_node_is_lost_only_once_its_peers_wait_and_one_that_left_never_is(tmp_path):
    job = Job(nodes=3, stall_after=0.5)
    async with coordinator_in(tmp_path) as rig, joined(*rig.nodes(job)) as tasks:
        monitor = await rig.monitor_of(job)
        tasks[1].cancel()
        await job.members[2].link.leave(job.members[2].report)
        tasks[2].cancel()
        reports = job.members[0].reports
        await until(lambda: len(rig.coordinator.agents) == 1 and job.members[0].reports > reports + 1)
        presences = [monitor.job.ranks[rank].presence(rig.coordinator.now()) for rank in (0, 2, 4)]
        assert presences == [Presence.WATCHED, Presence.LOST, Presence.UNWATCHED]
        assert not rig.records
        job.strike("stalled", 2)
        assert blamed(await rig.incident_of(job)) == ("lost", [2, 3])


@in_loop
async def test_in_a_large_job_blocked_ranks_are_read_once_for_a_stall(tmp_path):
    job = Job(nodes=10, per_node=8, stall_after=3600)
    async with coordinator_in(tmp_path) as rig, joined(*rig.nodes(job)):
        monitor = await rig.monitor_of(job)
        job.strike("stalled", 3)
        await until(lambda: sum(bool(command.look) for command in job.members[0].commands) >= 4)
        assert sum(bool(command.look) for command in job.members[1].commands) == 1
        job.stopped_at, job.started_at = job.stopped_at - 3600, job.started_at - 3600
        assert blamed(await rig.incident_of(job)) == ("stalled", [3])
        assert monitor.machine.public_state == "incident"


@in_loop
async def test_a_slow_agent_delays_no_other_job(tmp_path, monkeypatch):
    monkeypatch.setattr(collector, "ANSWER_S", 3600)
    slow, other = Job("slow"), Job("other")
    async with coordinator_in(tmp_path) as rig, joined(*rig.nodes(slow), *rig.nodes(other)):
        await asyncio.gather(rig.monitor_of(slow), rig.monitor_of(other))
        slow.members[1].responsive.clear()
        slow.strike("mismatch", 0)
        await until(lambda: slow.members[1].commands)
        other.strike("mismatch", 1)
        assert blamed(await rig.incident_of(other)) == ("mismatch", [1])


@in_loop
async def test_a_node_that_missed_a_deadline_is_not_waited_for_again(tmp_path, monkeypatch):
    monkeypatch.setattr(collector, "SLOW_NODE_GRACE_S", 0.1)
    job = Job(nodes=4)
    async with coordinator_in(tmp_path, sample_every=0.1) as rig, joined(*rig.nodes(job)):
        monitor = await rig.monitor_of(job)
        with monkeypatch.context() as briefly:
            briefly.setattr(collector, "ANSWER_S", 0.5)
            job.members[3].responsive.clear()
            await until(
                lambda: [monitor.job.ranks[rank].agent.missed_last_deadline for rank in (0, 2, 4, 6)] == [0, 0, 0, 1]
            )
        monkeypatch.setattr(collector, "ANSWER_S", 3600)
        monkeypatch.setattr(collector, "DUMP_S", 3600)
        job.strike("mismatch", 1)
        incident = await rig.incident_of(job)
        assert (blamed(incident), incident["dumps"]) == (("mismatch", [1]), 6)


@pytest.mark.parametrize(("culprit", "is_on_slow_node"), [(0, False), (5, True)])
@in_loop
async def test_ranks_are_not_blamed_for_their_slow_agent(tmp_path, monkeypatch, culprit, is_on_slow_node):
    monkeypatch.setattr(collector, "ANSWER_S", 2)
    monkeypatch.setattr(collector, "DUMP_S", 2)
    job = Job(nodes=3, stall_after=0.5)
    async with coordinator_in(tmp_path) as rig, joined(*rig.nodes(job)):
        await rig.monitor_of(job)
        job.members[2].responsive.clear()
        job.strike("stalled", culprit)
        incident = await rig.incident_of(job)
        assert blamed(incident) == ("stalled", [culprit])
        assert (incident["culprits"][0]["line"] is None) == is_on_slow_node


@in_loop
async def test_a_flooding_agent_is_slowed_and_others_are_heard(tmp_path):
    from stallwatch.agent.uplink.remote import open_channel
    from stallwatch.coordinator.rpc import BUSY_SHARE, MESSAGES_PER_S

    async def flood():
        yield codec.encode(FromAgent(node="flood"))
        while True:
            yield codec.encode(FromAgent(report=NodeReport()))

    async with coordinator_in(tmp_path) as rig, joined(*rig.nodes(job := Job())):
        heard, on_report, began = [], rig.coordinator.on_report, rig.coordinator.now()
        rig.coordinator.on_report = lambda node, report: (heard.append(node.name), on_report(node, report))
        async with open_channel(rig.address) as channel:
            call = channel.stream_stream(JOIN)(flood())
            await rig.monitor_of(job)
            await until(lambda: heard.count("flood") > MESSAGES_PER_S / BUSY_SHARE)
            job.strike("mismatch", 2)
            assert blamed(await rig.incident_of(job)) == ("mismatch", [2])
            call.cancel()
        assert heard.count("flood") <= MESSAGES_PER_S * (rig.coordinator.now() - began + 1 / BUSY_SHARE) + 1


@in_loop
async def test_a_coordinator_killed_between_verdict_and_dumps_is_succeeded_without_a_repeat(tmp_path):
    job, address = Job(), f"127.0.0.1:{free_port()}"
    nodes = [Node(job, index, address) for index in range(job.nodes)]

    def start(name):
        env = environment(STALLWATCH_WEBHOOK_URL=receiver.url)
        return Watcher("coordinator", ["--listen", address], tmp_path, name, env, state=tmp_path / "state")

    with Receiver() as receiver:
        async with joined(*nodes):
            receiver.status = 503
            with start("first") as first:
                for node in nodes:
                    node.sends_dumps.clear()
                job.strike("mismatch", 3)
                await until(lambda: receiver.attempts)
            receiver.status = 200
            for node in nodes:
                node.sends_dumps.set()
            with start("second"):
                await until(lambda: [each for each in first.incidents() if each["dumps"] == 4])
                (incident,) = first.incidents()
                await until(lambda: (first.folder_of(incident) / "announced.txt").read_text())
            job.end()
            for name in ("third", "fourth"):  # one sees the job end, and one is told of its dead once more
                with start(name) as later:
                    reports = [node.reports for node in nodes]
                    await until(
                        lambda reports=reports: all(x.reports > n + 2 for x, n in zip(nodes, reports, strict=True))
                    )
                    await until(lambda: first.incidents()[0].get("ended_at") and not later.jobs())
    assert [blamed(each) for each in first.incidents()] == [("mismatch", [3])]
    assert (first.folder_of(incident) / "report.html").exists()
    assert [(body["event"], body["id"]) for body in receiver.taken] == [("opened", incident["id"])]


@in_loop
async def test_a_large_job_leaves_most_dumps_on_its_nodes_until_they_are_fetched(tmp_path):
    async def fetch(*words):
        with Started([*STALLWATCH, "incidents", "fetch", *words, "--http", rig.http], tmp_path, "fetch") as command:
            return await asyncio.to_thread(command.wait), command.stdout + command.stderr

    job = Job(nodes=40, per_node=8)
    async with coordinator_in(tmp_path) as rig, joined(*rig.nodes(job)) as tasks:
        await rig.monitor_of(job)
        job.strike("mismatch", 123)
        incident = await rig.incident_of(job)
        folder = tmp_path / "state/incidents" / incident["id"]
        assert blamed(incident) == ("mismatch", [123])
        assert incident["dumps_on_nodes"] and incident["dumps"] < 20 and (folder / "dumps/trace_123").exists()
        await until(lambda: sum(len(node.kept.get(incident["id"], ())) for node in job.members) == job.size)

        job.end()
        await until(lambda: not rig.coordinator.monitors)
        status, text = await rig.ask("/api/incidents/last/fetch?ranks=9,%2017-18", "POST")
        assert (status, json.loads(text)["fetched"]) == (200, 3)
        assert (await rig.ask("/api/incidents/last/fetch?ranks=320", "POST"))[0] == 400
        assert (await rig.ask("/api/incidents/nothing/fetch", "POST"))[0] == 404
        tasks[-1].cancel()
        await until(lambda: len(rig.coordinator.agents) == 39)
        status, text = await fetch(incident["id"])
        assert (status, "dump of these ranks: 312-319" in text) == (1, True)
        assert all((folder / f"dumps/trace_{rank}").read_text().strip() == str(rank) for rank in range(312))
        assert json.loads((folder / "incident.json").read_text())["dumps"] == 312


@in_loop
async def test_a_fetch_stops_at_its_share_of_the_state_folder(tmp_path):
    job = Job(nodes=12, per_node=8, dump_bytes=100_000)
    async with coordinator_in(tmp_path, gather_all_up_to=8, max_state_mb=4) as rig, joined(*rig.nodes(job)):
        await rig.monitor_of(job)
        job.strike("mismatch", 5)
        await rig.incident_of(job)
        result = json.loads((await rig.ask("/api/incidents/last/fetch", "POST"))[1])
        assert (result["dumps"], "max_state_mb" in result["problem"]) == (20, True)


@pytest.mark.parametrize("nodes", [1, 128, 2048, 32_768])
def test_pacing_never_makes_a_node_look_lost(nodes):
    from stallwatch.coordinator.jobs.attempt import LOST_AFTER_S

    gap_s = remote.report_gap_s(nodes)
    assert gap_s + remote.report_every_s(gap_s, allows_long_silence=False) <= LOST_AFTER_S * 2 / 3
    assert gap_s + remote.report_every_s(gap_s) <= remote.allowed_silence_s(gap_s) * 2 / 3
    assert min(nodes, 5000) / gap_s <= 1000


@in_loop
async def test_a_second_hang_during_an_outage_is_a_new_incident(tmp_path):
    job, address = Job(stall_after=0.5), f"127.0.0.1:{free_port()}"
    async with joined(*(Node(job, index, address) for index in range(job.nodes))):
        async with coordinator_in(tmp_path, listen=address) as first:
            await first.monitor_of(job)
            job.strike("stalled", 3)
            await first.incident_of(job)
        job.strike("stalled", 1)
        async with coordinator_in(tmp_path, listen=address) as second:
            await until(lambda: len(second.records) == 2)
            assert [(x.status, x.culprit_ranks) for x in second.records] == [("resolved", (3,)), ("open", (1,))]
