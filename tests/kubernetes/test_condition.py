import asyncio

import pytest

from stallwatch.agent.gpu import GpuMonitor
from stallwatch.schedulers.kubernetes.api import ApiError
from stallwatch.schedulers.kubernetes.condition import CONDITION, HEARTBEAT_S, NodeCondition, state_of
from stallwatch.settings.gpu import GpuSettings
from tests.agent.gpu.fakes import FakeDriver, FakeNode, uuid_of
from tests.support.kubernetes import ScriptedApi


@pytest.mark.parametrize(
    ("gpu", "xid", "fault"),
    [
        (1, 79, "fell off the bus, Xid 79; reboot the node."),
        (0, 48, "had a double-bit memory error, Xid 48; drain the node and reset the GPU."),
    ],
)
def test_the_condition_follows_the_gpus(tmp_path, monkeypatch, gpu, xid, fault):
    driver = FakeDriver(tmp_path)
    for name, value in driver.env.items():
        monkeypatch.setenv(name, value)
    monitor = GpuMonitor(FakeNode(), GpuSettings(interval=0.05, kernel_log="", infiniband=""))

    async def until(status):
        while (state := state_of(monitor.fitness())).status != status:
            await asyncio.sleep(0.02)
        return state

    async def story():
        assert state_of(monitor.fitness()).status == "Unknown"
        watching = asyncio.create_task(monitor.run())
        await asyncio.wait_for(until("False"), 60)
        driver.xid(gpu, xid)
        state = await asyncio.wait_for(until("True"), 60)
        watching.cancel()
        await asyncio.wait([watching])
        return state

    assert asyncio.run(story()) == ("True", "GpuFault", f"GPU {gpu} {uuid_of(gpu)} {fault}")


def test_it_writes_rarely_tries_again_and_takes_a_restart_for_no_transition(caplog):
    node = {"status": {"conditions": [{"type": CONDITION, "status": "Unknown"}]}}
    api = ScriptedApi(ApiError("down"), ApiError("down"), node)
    condition = NodeCondition(api, "node-b", GpuMonitor(FakeNode(), GpuSettings()).fitness)
    for now in (0, 10, 20, 30, 40, 20 + HEARTBEAT_S):
        asyncio.run(condition.update(now))
    written = [body["status"]["conditions"][0] for _, _, body in api.calls if body]
    assert len(written) == 2
    assert not any("lastTransitionTime" in each for each in written)
    assert caplog.text.count("cannot set") == 1
