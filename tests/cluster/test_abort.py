"""Abort ends a job that hangs, and never one that has moved on since its verdict."""

import json

import pytest

from stallwatch.coordinator.monitor import policy
from tests.scenarios.harness import PATIENCE_S, free_port
from tests.support.coordinator import coordinator_in, in_loop, until
from tests.support.simulated_nodes import Job, Node, joined


def commands(job):
    return [command for node in job.members for command in node.commands]


def was_aborted(job):
    return any(command.abort for command in commands(job))


async def stall_with_dumps_held_back(rig, job):
    await rig.monitor_of(job)
    for node in job.members:
        node.sends_dumps.clear()
    job.strike("stalled", 3)
    await until(lambda: any(command.save_dumps for command in commands(job)))


def release_dumps(job):
    for node in job.members:
        node.sends_dumps.set()


async def until_aborted_or_resolved(rig, job):
    await until(lambda: was_aborted(job) or [each.status for each in rig.records] == ["resolved"])


@pytest.mark.parametrize("recovers", [False, True])
@in_loop
async def test_a_job_that_recovers_while_its_dumps_are_taken_is_spared(tmp_path, recovers):
    job = Job()
    async with coordinator_in(tmp_path, stall_after=0.5, on_incident="abort") as rig, joined(*rig.nodes(job)):
        await stall_with_dumps_held_back(rig, job)
        if recovers:
            job.recover()
            (monitor,) = rig.coordinator.find(job.id)
            await until(lambda: not monitor.job.summary(rig.coordinator.now()).waiting)
        release_dumps(job)
        await until_aborted_or_resolved(rig, job)
        assert was_aborted(job) != recovers


@pytest.mark.parametrize("recovers", [False, True])
@in_loop
async def test_a_successor_spares_a_job_that_recovered_in_between(tmp_path, recovers):
    job, address = Job(), f"127.0.0.1:{free_port()}"
    async with joined(*(Node(job, index, address) for index in range(job.nodes))):
        async with coordinator_in(tmp_path, listen=address, stall_after=0.5, on_incident="abort") as first:
            await stall_with_dumps_held_back(first, job)
        release_dumps(job)
        for node in job.members:
            node.commands = []
        if recovers:
            job.strike("stalled", 1)  # some steps later, one look finds another rank a little late
        stall_after = 3600 if recovers else 0.5
        async with coordinator_in(tmp_path, listen=address, stall_after=stall_after, on_incident="abort") as second:
            await second.monitor_of(job)
            if recovers:
                job.recover()
            await until_aborted_or_resolved(second, job)
            assert was_aborted(job) != recovers
            assert any(command.look and command.look.force for command in commands(job)) != recovers


def stored_actions(folder):
    files = folder.glob("state/incidents/*/incident.json")
    return [
        (each["action"], each["outcome"]) for file in files for each in json.loads(file.read_text()).get("actions", ())
    ]


@in_loop
async def test_an_abort_is_recorded_and_announced_before_it_is_sent_and_its_outcome_after(tmp_path, capfd):
    job = Job()
    async with coordinator_in(tmp_path, on_incident="abort") as rig, joined(*rig.nodes(job)):
        await rig.monitor_of(job)
        for node in job.members:
            node.answers_aborts.clear()
        job.strike("mismatch", 3)
        await until(lambda: was_aborted(job))
        assert [each.outcome for each in rig.records[0].actions] == ["started"]
        await rig.coordinator.incidents.flush(PATIENCE_S)
        await until(lambda: stored_actions(tmp_path) == [("abort", "started")])
        for node in job.members:
            node.answers_aborts.set()
        await until(lambda: stored_actions(tmp_path) == [("abort", "done")])
        assert 'stallwatch_actions_total{action="abort",outcome="done"} 1.0' in (await rig.ask("/metrics"))[1]
    assert "stallwatch: ending job simulated" in capfd.readouterr().err


@in_loop
async def test_a_node_that_was_unreachable_is_told_when_it_returns(tmp_path):
    job = Job(nodes=3)
    async with coordinator_in(tmp_path, on_incident="abort") as rig, joined(*rig.nodes(job)) as tasks:
        await rig.monitor_of(job)
        tasks[2].cancel()
        await until(lambda: len(rig.coordinator.agents) == 2)
        job.strike("mismatch", 1)
        await until(lambda: rig.records and [each.outcome for each in rig.records[0].actions] == ["incomplete"])
        assert "ranks 4-5" in rig.records[0].actions[0].detail
        async with joined(Node(job, 2, rig.address)):
            await until(lambda: rig.records[0].actions[0].outcome == "done")
    assert [sum(bool(command.abort) for command in node.commands) for node in job.members] == [1, 1, 0, 1]


@in_loop
async def test_a_new_coordinator_completes_an_abort_that_had_only_started(tmp_path):
    job, address = Job(), f"127.0.0.1:{free_port()}"
    async with joined(*(Node(job, index, address) for index in range(job.nodes))):
        async with coordinator_in(tmp_path, listen=address, on_incident="abort") as first:
            await first.monitor_of(job)
            for node in job.members:
                node.answers_aborts.clear()
            job.strike("mismatch", 3)
            await until(lambda: was_aborted(job))
            await first.coordinator.incidents.flush(PATIENCE_S)
            await until(lambda: stored_actions(tmp_path))
            first.coordinator.stop()
        for node in job.members:
            node.commands = []
            node.answers_aborts.set()
        async with coordinator_in(tmp_path, listen=address, on_incident="abort"):
            await until(lambda: stored_actions(tmp_path) == [("abort", "done")])
    assert was_aborted(job)


@in_loop
async def test_a_stall_that_becomes_a_mismatch_is_diagnosed_again_and_aborted(tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "DEFAULT_STALL_AFTER_S", 0.5)
    job = Job()
    async with coordinator_in(tmp_path, on_incident="abort") as rig, joined(*rig.nodes(job)):
        await rig.monitor_of(job)
        job.strike("stalled", 3)
        stall = await rig.incident_of(job)
        job.cause = "mismatch"  # the late rank arrives, and its peers go on waiting
        await until(lambda: was_aborted(job))
    (record,) = rig.records
    assert (record.id, record.cause, record.proven, record.culprit_ranks) == (stall["id"], "mismatch", True, (3,))
    assert [each.summary for each in record.revisions] == [stall["summary"]]
