"""What `recover` records, and that a restart of the coordinator neither loses nor repeats an action."""

import asyncio
import json

import pytest

from stallwatch.coordinator import incidents
from tests.cluster.receiver import Receiver
from tests.scenarios.harness import PATIENCE_S, free_port
from tests.support.coordinator import coordinator_in, in_loop, until
from tests.support.simulated_nodes import Job, Node, joined


def stored(folder):
    return [json.loads(file.read_text()) for file in sorted(folder.glob("state/incidents/*/incident.json"))]


def stored_actions(folder):
    return [(each["action"], each["outcome"]) for record in stored(folder) for each in record.get("actions", ())]


def orders(job):
    return [command.abort for node in job.members for command in node.commands if command.abort]


@pytest.mark.parametrize(("command", "detail"), [("exit 3", "status was 3"), ("sleep 600", "killed after")])
@in_loop
async def test_a_command_that_fails_or_hangs_is_shown_everywhere_and_the_job_is_still_ended(tmp_path, command, detail):
    job, recovery = Job(), {"command": command, "command_timeout": 2, "grace": "45s"}
    with Receiver() as receiver:
        settings = {"on_incident": "recover", "recovery": recovery, "webhook_url": receiver.url}
        async with coordinator_in(tmp_path, **settings) as rig, joined(*rig.nodes(job)):
            await rig.monitor_of(job)
            job.strike("mismatch", 3)
            await until(lambda: receiver.taken and receiver.taken[-1]["key"].endswith("action-done"))
            assert 'stallwatch_actions_total{action="command",outcome="failed"} 1.0' in (await rig.ask("/metrics"))[1]
    assert stored_actions(tmp_path) == [("stop", "done"), ("command", "failed")]
    assert detail in receiver.taken[-1]["actions"][1]["detail"]
    assert [(each.action, each.grace_s) for each in orders(job)] == [("stop", 45)] * 2


@pytest.mark.parametrize("job_survives", [True, False])
@in_loop
async def test_a_command_that_was_running_at_a_restart_runs_once_and_its_outcome_is_kept(
    tmp_path, monkeypatch, job_survives
):
    job, address = Job(), f"127.0.0.1:{free_port()}"
    command = f"cat >>{tmp_path}/given; until [ -e {tmp_path}/go-on ]; do sleep 0.05; done"
    settings = {"listen": address, "on_incident": "recover", "recovery": {"command": command}}
    async with joined(*(Node(job, index, address) for index in range(job.nodes))) as nodes:
        try:
            async with coordinator_in(tmp_path, **settings) as first:
                await first.monitor_of(job)
                job.strike("mismatch", 3)
                await until((tmp_path / "given").exists)
                await first.coordinator.incidents.flush(PATIENCE_S)
                await until(lambda: stored_actions(tmp_path) == [("stop", "started"), ("command", "started")])
        finally:
            (tmp_path / "go-on").touch()
        assert not orders(job)
        if not job_survives:
            monkeypatch.setattr(incidents, "RECONNECT_S", 0)
            for task in nodes:
                task.cancel()
            await asyncio.wait(nodes)
        ending = "done" if job_survives else "incomplete"
        async with coordinator_in(tmp_path, **settings):
            await until(lambda: stored_actions(tmp_path) == [("stop", ending), ("command", "done")])
    assert json.loads((tmp_path / "given").read_text())["action"] == "stop"
    assert (len(orders(job)), "ended_at" in stored(tmp_path)[0]) == (2 * job_survives, not job_survives)


@in_loop
async def test_an_end_that_was_only_assumed_is_taken_back_when_the_job_shows_up(tmp_path, monkeypatch):
    monkeypatch.setattr(incidents, "RECONNECT_S", 0)
    job = Job()
    async with coordinator_in(tmp_path) as first, joined(*first.nodes(job)):
        await first.monitor_of(job)
        job.strike("mismatch", 3)
        await first.incident_of(job)
    async with coordinator_in(tmp_path) as second:
        await until(lambda: stored(tmp_path)[0].get("ended_at_estimated"))
        async with joined(*second.nodes(job)):
            await until(lambda: not stored(tmp_path)[0]["ended_at"])
            job.end()
            await until(lambda: stored(tmp_path)[0]["ended_at"])
    (record,) = stored(tmp_path)
    assert not record["ended_at_estimated"]
    assert "actions" not in record
