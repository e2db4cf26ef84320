"""Real gloo jobs on a node whose NVIDIA driver is scripted, or absent."""

import pytest

from tests.agent.gpu.fakes import FakeDriver, assert_promtool_accepts, uuid_of
from tests.scenarios import harness


@pytest.mark.parametrize("cause", ["stalled", "stuck"])
def test_a_fault_on_the_ranks_gpu_is_the_reason(tmp_path, cause):
    driver, trigger = FakeDriver(tmp_path / "driver", gpus=4), tmp_path / "trigger"
    env = harness.environment(
        **driver.env,
        CUDA_VISIBLE_DEVICES=f"{uuid_of(2)},{uuid_of(3)}",
        STALLWATCH_GPU_INTERVAL=0.25,
        STALLWATCH_GPU_KERNEL_LOG="",
        STALLWATCH_GPU_INFINIBAND="",
    )
    job = harness.torchrun("gpu_fault.py", cause, trigger)
    with harness.start_run(tmp_path, job, "--stall-after", "4", env=env) as run:
        run.until(lambda: run.metrics().count("\nstallwatch_gpu_rank_info{") == 2)
        driver.xid(2, 13)
        driver.xid(3, 79)
        run.until(lambda: run.warnings("gpu"))
        trigger.touch()
        incident = run.until(run.incidents)[0]
        assert (incident["cause"], incident["reason"]) == (cause, "gpu_fault"), incident
        assert [culprit["rank"] for culprit in incident["culprits"]] == [1]
        assert "GPU 3) fell off the bus, Xid 79" in incident["summary"]
        assert "Reboot the node" in incident["summary"]
        report = run.folder_of(incident) / "report.html"
        run.until(lambda: report.exists() and "SM clock" in report.read_text())
        assert [warning["rank"] for warning in run.warnings("gpu")] == [1]
        assert_promtool_accepts(run.metrics().encode())


def test_with_no_driver_the_agent_runs_on_and_says_so_once(tmp_path):
    (tmp_path / "libnvidia-ml.so.1").write_text("")  # fails to load, even on a machine that has a driver
    env = harness.environment(LD_LIBRARY_PATH=tmp_path, STALLWATCH_GPU_KERNEL_LOG="")
    with harness.socket_path() as path, harness.start_agent(tmp_path, path, env=env) as agent:
        agent.until(lambda: "no NVIDIA driver" in agent.stderr and not agent.process.children())
        assert agent.stderr.count("no NVIDIA driver") == 1
        assert 'stallwatch_gpu_source_up{source="nvml"} 0.0' in agent.metrics()
        assert_promtool_accepts(agent.metrics().encode())


def test_with_a_wedged_driver_the_agent_stays_healthy_and_stops_when_told(tmp_path):
    driver = FakeDriver(tmp_path / "driver")
    driver.set(-1, init="hang")
    env = harness.environment(**driver.env, STALLWATCH_GPU_INTERVAL=0.1, STALLWATCH_GPU_STALE_AFTER=0.5)
    with harness.socket_path() as path, harness.start_agent(tmp_path, path, env=env) as agent:
        agent.until(lambda: "stallwatch_gpu_driver_hung 1.0" in agent.metrics())
        assert harness.get(agent.http, "/healthz")
        workers = agent.process.children()
        assert len(workers) <= 1
        agent.process.terminate()
        assert agent.wait() == 0
        agent.until(lambda: not any(worker.is_running() and worker.status() != "zombie" for worker in workers))
