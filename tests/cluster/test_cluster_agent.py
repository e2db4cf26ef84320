"""The real agent, with a real process as its rank, beside a real coordinator."""

import os
import time

import pytest

from stallwatch.agent.core import Agent
from stallwatch.agent.uplink.cluster_agent import ClusterAgent
from stallwatch.agent.uplink.node_dumps import NodeDumps
from stallwatch.incidents.files import INCIDENTS, NODE_DUMPS, Store
from stallwatch.model.cluster import Dump
from stallwatch.model.heartbeat import Hello
from stallwatch.runtime.supervisor import Supervisor
from stallwatch.service.coordinator import build_store
from stallwatch.settings.load import load_settings
from stallwatch.wire.credentials import Credentials
from tests.support.coordinator import coordinator_in, in_loop, until


@pytest.mark.parametrize(
    ("of_job", "of_agent", "of_coordinator", "aborts"),
    [
        ("", None, "abort", True),
        ("", "report", "abort", False),
        ("", "abort", "report", True),
        ("report", "abort", "abort", False),
        ("abort", "report", "report", True),
    ],
)
@in_loop
async def test_the_on_incident_that_is_set_closest_to_the_job_wins(tmp_path, of_job, of_agent, of_coordinator, aborts):
    settings = load_settings(environment={}, state_dir=tmp_path / "node", on_incident=of_agent)
    agent = Agent("node", time.monotonic)
    async with (
        coordinator_in(tmp_path, on_incident=of_coordinator) as rig,
        ClusterAgent(agent, settings, rig.address, Credentials(), build_store(settings)).running(),
    ):
        await agent.attach(Hello(os.getpid(), 0, 2, "job", on_incident=of_job), os.getpid(), os.geteuid())
        (monitor,) = await until(rig.coordinator.current)
        assert monitor.policy.abort == aborts


@in_loop
async def test_an_agent_prunes_its_own_dumps_and_never_the_incidents_in_a_shared_folder(tmp_path):
    store = Store(tmp_path, 100, 86400)
    incident, old, new = (f"20260101T00000{second}Z-abcd" for second in range(3))
    store.write(INCIDENTS, incident, "incident.json", bytes(1000))
    dumps = NodeDumps(store, Supervisor())
    for name in (old, new):
        await dumps.save(name, [Dump(0, bytes(1000))])
    assert [store.folder(*x).exists() for x in ((INCIDENTS, incident), (NODE_DUMPS, old), (NODE_DUMPS, new))] == [
        True,
        False,
        True,
    ]
