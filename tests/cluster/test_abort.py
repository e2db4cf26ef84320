"""Abort ends a job that hangs, and never one that has moved on since its verdict."""

import pytest

from stallwatch.model.incident import RESOLVED
from tests.scenarios.harness import free_port
from tests.support.coordinator import coordinator_in, in_loop, until
from tests.support.simulated_nodes import Job, Node, joined


def commands(job):
    return [command for node in job.members for command in node.commands]


def was_aborted(job):
    return any(command.abort for command in commands(job))


async def stall_with_dumps_held_back(rig, job):
    await rig.watch_of(job)
    for node in job.members:
        node.sends_dumps.clear()
    job.strike("stalled", 3)
    await until(lambda: any(command.save_dumps for command in commands(job)))


def release_dumps(job):
    for node in job.members:
        node.sends_dumps.set()


async def until_aborted_or_resolved(rig, job):
    (document,) = rig.coordinator.incidents.documents.values()
    await until(lambda: was_aborted(job) or document["status"] == RESOLVED)


@pytest.mark.parametrize("recovers", [False, True])
@in_loop
async def test_a_job_that_recovers_while_its_dumps_are_taken_is_spared(tmp_path, recovers):
    job = Job()
    async with coordinator_in(tmp_path, stall_after=0.5, on_incident="abort") as rig, joined(*rig.nodes(job)):
        await stall_with_dumps_held_back(rig, job)
        if recovers:
            job.recover()
            (watch,) = rig.coordinator.find(job.id)
            await until(lambda: not watch.job.pulse(rig.coordinator.now()).waiting)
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
        async with coordinator_in(tmp_path, listen=address, stall_after=3600, on_incident="abort") as second:
            await second.watch_of(job)
            if recovers:
                (watch,) = second.coordinator.find(job.id)
                seen = watch.pulse
                await until(lambda: watch.pulse is not seen)
                job.recover()
            await until_aborted_or_resolved(second, job)
            assert was_aborted(job) != recovers
            assert any(command.look and command.look.force for command in commands(job)) != recovers
