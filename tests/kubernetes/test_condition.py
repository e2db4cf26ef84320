import asyncio

from stallwatch.agent.gpu import GpuMonitor
from stallwatch.schedulers.kubernetes.api import ApiError
from stallwatch.schedulers.kubernetes.condition import CONDITION, HEARTBEAT_S, NodeCondition, examine
from stallwatch.settings.gpu import GpuSettings
from tests.agent.gpu.fakes import FakeDriver, FakeNode, uuid_of
from tests.support.kubernetes import ScriptedApi


def test_the_finding_follows_the_gpus(tmp_path, monkeypatch):
    driver = FakeDriver(tmp_path)
    for name, value in driver.env.items():
        monkeypatch.setenv(name, value)
    monitor = GpuMonitor(FakeNode(), GpuSettings(interval=0.05, kernel_log="", infiniband=""))

    async def until(status):
        while (finding := examine([monitor])).status != status:
            await asyncio.sleep(0.02)
        return finding

    async def story():
        assert examine([monitor]).status == "Unknown"
        watching = asyncio.create_task(monitor.run())
        await until("False")
        driver.xid(1, 79)
        finding = await until("True")
        watching.cancel()
        await asyncio.wait([watching])
        return finding

    assert f"GPU 1 {uuid_of(1)} fell off the bus" in asyncio.run(story()).message


def test_it_writes_rarely_tries_again_and_takes_a_restart_for_no_transition(caplog):
    node = {"status": {"conditions": [{"type": CONDITION, "status": "Unknown"}]}}
    api = ScriptedApi(ApiError("down"), ApiError("down"), node)
    condition = NodeCondition(api, "node-b", [])
    for now in (0, 10, 20, 30, 40, 20 + HEARTBEAT_S):
        asyncio.run(condition.update(now))
    written = [body["status"]["conditions"][0] for _, _, body in api.calls if body]
    assert len(written) == 2
    assert not any("lastTransitionTime" in each for each in written)
    assert caplog.text.count("cannot set") == 1
