"""A node or the coordinator is away at a bad moment, and nothing is lost, doubled or done to the wrong attempt."""

import asyncio
import dataclasses
import time

import pytest

from benchmarks import chaos
from benchmarks.outages import jobs
from stallwatch.coordinator import incidents
from stallwatch.coordinator.monitor import machine
from stallwatch.coordinator.notify import notices
from stallwatch.coordinator.recovery import executor
from stallwatch.model.cluster import Answer
from tests.scenarios.harness import PATIENCE_S, free_port
from tests.support.coordinator import coordinator_in, in_loop, until
from tests.support.simulated_nodes import Job, Node, joined


class PrintingNode(Node):
    """`story` has the notices that it has printed, and the word 'abort'."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.story, self.prints = [], asyncio.Event()
        self.prints.set()

    async def execute(self, command):
        if command.notice:
            await self.prints.wait()
            self.story.append(command.notice)
            return Answer(command.id, printed=True)
        self.story += ["abort"] * bool(command.abort)
        return await super().execute(command)

    def has_printed(self, words):
        return [each for each in self.story if each != "abort" and words in each.text]


def outcomes(rig):
    return [action.outcome for record in rig.records for action in record.actions]


async def try_again(rig):
    recovery = rig.coordinator.recovery
    await asyncio.gather(*map(recovery._retry, list(recovery._unfinished)))


async def flush_and_stop(rig):
    await rig.coordinator.incidents.flush(PATIENCE_S)
    rig.coordinator.stop()


@in_loop
async def test_a_job_whose_agent_was_away_reads_why_it_is_ended_before_that_happens(tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "RETRY_EVERY_S", 0.05)
    monkeypatch.setattr(executor, "ANNOUNCE_S", 0.05)
    job = Job(nodes=1, per_node=3)
    async with coordinator_in(tmp_path, on_incident="abort") as rig:
        async with joined(first := PrintingNode(job, 0, rig.address)):
            await until(lambda: first.has_printed("watching job"))
            first.prints.clear()
            first.sends_dumps.clear()
            job.strike("mismatch", 2)
            await until(lambda: rig.records)
        await until(lambda: outcomes(rig) == ["incomplete"])
        monkeypatch.setattr(executor, "ANNOUNCE_S", PATIENCE_S)
        async with joined(second := PrintingNode(job, 0, rig.address)):
            await until(lambda: outcomes(rig) == ["done"])
    (verdict,), (announcement,) = second.has_printed("cannot continue"), second.has_printed("ending job")
    assert second.story.index(verdict) < second.story.index(announcement) < second.story.index("abort")


@in_loop
async def test_a_frozen_agent_holds_up_only_one_message(tmp_path, monkeypatch):
    monkeypatch.setattr(notices, "NOTICE_S", 0.2)
    job = Job()
    async with coordinator_in(tmp_path) as rig:
        frozen, other = (PrintingNode(job, index, rig.address) for index in range(2))
        async with joined(frozen, other):
            await until(lambda: frozen.has_printed("watching job"))
            frozen.prints.clear()
            rig.coordinator.job_log.tell(job.id, "first")
            await rig.coordinator.job_log.flush(PATIENCE_S)
            monkeypatch.setattr(notices, "NOTICE_S", 10 * PATIENCE_S)
            rig.coordinator.job_log.tell(job.id, "second")
            await until(lambda: other.has_printed("second"))
    assert other.has_printed("first")


@in_loop
async def test_a_successor_tells_the_job_again_under_the_same_keys(tmp_path):
    job, address = Job(nodes=1, per_node=3), f"127.0.0.1:{free_port()}"
    async with joined(node := PrintingNode(job, 0, address)):
        async with coordinator_in(tmp_path, listen=address, on_incident="abort") as first:
            await first.monitor_of(job)
            node.answers_aborts.clear()
            job.strike("mismatch", 2)
            await until(lambda: "abort" in node.story)
            await flush_and_stop(first)
        node.answers_aborts.set()
        async with coordinator_in(tmp_path, listen=address, on_incident="abort") as second:
            await until(lambda: outcomes(second) == ["done"])
    for words in ("cannot continue", "ending job"):
        earlier, later = node.has_printed(words)
        assert earlier.key == later.key != ""


@in_loop
async def test_an_action_on_a_crashed_attempt_spares_the_next_one_that_began_before_the_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(incidents, "RECONNECT_S", 0)
    crashed = Job()
    restarted = dataclasses.replace(crashed, attempt=1, members=[])
    async with coordinator_in(tmp_path, on_incident="abort") as first, joined(*first.nodes(crashed)):
        await first.monitor_of(crashed)
        for node in crashed.members:
            node.answers_aborts.clear()
        crashed.strike("exited", 3)
        await until(lambda: outcomes(first) == ["started"])
        await flush_and_stop(first)
    async with coordinator_in(tmp_path, on_incident="abort") as second, joined(*second.nodes(restarted)):
        monitor = await second.monitor_of(restarted)
        assert monitor.incident is None
    assert not any(command.abort for node in restarted.members for command in node.commands)


@pytest.mark.parametrize("is_next_attempt", [False, True])
@in_loop
async def test_a_node_that_a_new_coordinator_has_not_met_is_told_when_it_returns(
    tmp_path, monkeypatch, is_next_attempt
):
    monkeypatch.setattr(machine, "OTHER_NODES_S", 0.1)
    job = Job(started_at=time.monotonic() - 1000)
    async with coordinator_in(tmp_path, on_incident="abort") as first, joined(*first.nodes(job)):
        await first.monitor_of(job)
        for node in job.members:
            node.answers_aborts.clear()
        job.strike("mismatch", 3)
        await until(lambda: outcomes(first) == ["started"])
        await flush_and_stop(first)
    async with coordinator_in(tmp_path, on_incident="abort") as second, joined(Node(job, 0, second.address)):
        await until(lambda: outcomes(second) == ["done"])
        assert second.records[0].ending.detail == "No agent has reported ranks 2-3."
        returning = Job(attempt=1) if is_next_attempt else job
        async with joined(node := PrintingNode(returning, 1, second.address)):
            await until(lambda: len(second.coordinator.registry.processes) == 4)
            await try_again(second)
            assert ("abort" in node.story) != is_next_attempt


@in_loop
async def test_an_abort_is_done_when_a_node_returns_with_its_ranks_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "RETRY_EVERY_S", 10 * PATIENCE_S)
    job = Job(nodes=3)
    async with coordinator_in(tmp_path, on_incident="abort") as rig, joined(*rig.nodes(job)) as tasks:
        await rig.monitor_of(job)
        tasks[2].cancel()
        await until(lambda: len(rig.coordinator.agents) == 2)
        job.strike("mismatch", 1)
        await until(lambda: outcomes(rig) == ["incomplete"])
        job.end()
        async with joined(Node(job, 2, rig.address)):
            await until(lambda: not rig.coordinator.monitors)
            await try_again(rig)
        assert outcomes(rig) == ["done"]


@pytest.mark.exhaustive
def test_real_jobs_come_through_random_outages(tmp_path):
    audit = chaos.run(tmp_path, outages=8, seed=3, planners=(jobs.uneven, jobs.restarted_after_faults))
    assert not audit.problems
    assert audit.counts["hangs"] and audit.counts["healthy jobs"]
