"""Doctor's checks of the variables, of a real coordinator, and of a scripted NVIDIA driver."""

import asyncio
import shutil
import socket

import pytest

from stallwatch import __version__
from stallwatch.model import xids
from stallwatch.service.doctor.coordinator import check_coordinator
from stallwatch.service.doctor.gpus import check_gpus
from stallwatch.service.doctor.variables import check_variables
from stallwatch.settings.gpu import GpuSettings
from stallwatch.settings.load import SettingsError
from stallwatch.settings.schema import Settings
from stallwatch.wire import versions
from tests.agent.gpu import fakes
from tests.support.certificates import certificate, token
from tests.support.coordinator import coordinator_in, in_loop


@pytest.mark.parametrize(
    ("name", "value", "detail", "fix"),
    [
        ("STALLWATCH", "enabled", "expected 1, true, yes, on", "set STALLWATCH=1"),
        ("STALLWATCH_WORKER_SERVER", "never", "or auto, not 'never'", "set STALLWATCH_WORKER_SERVER=auto"),
        ("STALLWATCH_STALL_AFTER", "25 moments", "expected a duration", "correct STALLWATCH_STALL_AFTER"),
        ("STALLWATCH_ON_INCIDENT", "kill", "'abort', not 'kill'", "correct STALLWATCH_ON_INCIDENT"),
        ("STALLWATCH_ON_INCIDENT", "ABROT", "not 'abrot'", "set STALLWATCH_ON_INCIDENT=abort"),
        ("STALLWATCH_GPU_INTERVAL", "10", "at least twice interval", "correct STALLWATCH_GPU_INTERVAL"),
        ("STALLWATCH_STAL_AFTER", "9", "no such variable", "did you mean STALLWATCH_STALL_AFTER?"),
        ("STALLWATCH_JOB_NAME", "a", "no such variable", "did you mean STALLWATCH_JOB?"),
        ("stallwatch_job", "a", "no such variable", "did you mean STALLWATCH_JOB?"),
        ("STALLWATCHJOB", "a", "no such variable", "did you mean STALLWATCH_JOB?"),
        ("STALWATCH_SOCKET", "a", "no such variable", "did you mean STALLWATCH_SOCKET?"),
        ("STALL_WATCH", "1", "no such variable", "did you mean STALLWATCH?"),
        ("STALLWATCH_XYZZY", "1", "no such variable", "unset it;"),
    ],
)
def test_a_bad_variable_is_named_with_its_fix(name, value, detail, fix):
    (result,), _ = check_variables(None, {name: value})
    assert (result.ok, result.detail.startswith(name), detail in result.detail) == (False, True, True), result
    assert fix in result.fix


def test_all_bad_variables_are_named_and_the_good_ones_still_count():
    variables = {"STALLWATCH_NOED": "a", "STALLWATCH_INSECURE": "2", "STALLWATCH_HTTP": "a", "STALLWATCH_NODE": "b"}
    results, settings = check_variables(None, variables)
    assert ([result.ok for result in results], settings.node) == ([False] * 3, "b")


def test_good_variables_and_those_of_other_programs_pass():
    ours = {"STALLWATCH": "True", "STALLWATCH_STALL_AFTER": "25M", "STALLWATCH_WORKER_SERVER": "Auto"}
    others = dict.fromkeys(["STOPWATCH", "CLOUDWATCH_GROUP", "STALL_AFTER", "INSTALL_PATH", "_"], "1")
    others |= dict.fromkeys(["STALLWATCH_SERVICE_HOST", "STALLWATCH_COORDINATOR_SERVICE_PORT_HTTP"], "1")
    others |= {"STALLWATCH_COORDINATOR_PORT": "tcp://a:1", "STALLWATCH_COORDINATOR_PORT_9474_TCP_PROTO": "tcp"}
    (result,), _ = check_variables(None, ours | others)
    assert (result.ok, result.detail) == (True, "no mistake in 3 variables; STALLWATCH is on")
    assert "only under `stallwatch run`" in check_variables(None, {"STALLWATCH": "off"})[0][0].detail


def test_a_bad_file_is_not_blamed_on_a_variable(tmp_path):
    (tmp_path / "s.yaml").write_text("stall_after: soon")
    with pytest.raises(SettingsError, match=r"s\.yaml:1"):
        check_variables(tmp_path / "s.yaml", {"STALLWATCH_HTTP": "a"})


async def tried(address, **settings):
    return await asyncio.to_thread(check_coordinator, Settings(coordinator=address, **settings))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@in_loop
async def test_each_way_of_failing_to_join_has_its_own_fix(tmp_path):
    (chain, key), secret = certificate(tmp_path, "ours", "127.0.0.1"), token(tmp_path)
    other_chain, _ = certificate(tmp_path, "theirs", "127.0.0.1")
    async with coordinator_in(tmp_path, tls_cert=chain, tls_key=key, agent_token_file=secret) as rig:
        good = await tried(rig.address, tls_ca=chain, agent_token_file=secret)
        assert good.ok
        assert good.detail.endswith(f"Both run {__version__}, protocol {versions.PROTOCOL}")
        for settings, detail, fix in [
            ({"tls_ca": chain}, "no token", "set agent_token_file"),
            ({"tls_ca": chain, "agent_token_file": token(tmp_path, "wrong")}, "wrong token", "set agent_token_file"),
            ({"tls_ca": chain, "agent_token_file": tmp_path / "absent"}, "absent", "may read those files"),
            ({"tls_ca": other_chain, "agent_token_file": secret}, "answers with TLS", "tls_ca must have signed"),
            ({"agent_token_file": secret}, "answers without TLS", "Use TLS on both sides"),
        ]:
            result = await tried(rig.address, **settings)
            assert (result.ok, detail in result.detail, fix in result.fix) == (False, True, True), result
        assert not rig.coordinator.agents


@in_loop
async def test_a_coordinator_of_another_version_is_named_and_is_no_failure(tmp_path, monkeypatch):
    monkeypatch.setattr("stallwatch.coordinator.rpc.__version__", "9.9")
    async with coordinator_in(tmp_path) as rig:
        result = await tried(rig.address)
    assert result.ok
    assert f"It runs 9.9, protocol {versions.PROTOCOL}, and this node {__version__}" in result.detail


def test_a_closed_port_fails_and_no_coordinator_at_all_does_not():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = check_coordinator(Settings(coordinator=f"127.0.0.1:{closed.getsockname()[1]}"))
    assert (result.ok, "nothing listens" in result.detail, "--listen" in result.fix) == (False, True, True)
    assert check_coordinator(Settings()).ok


@pytest.fixture
def driver(tmp_path, monkeypatch):
    driver = fakes.FakeDriver(tmp_path / "driver")
    for name, value in driver.env.items():
        monkeypatch.setenv(name, value)
    return driver


def gpus(devices, stale_after=60):
    return asyncio.run(check_gpus(GpuSettings(interval=0.1, stale_after=stale_after), devices))


def test_healthy_gpus_pass_despite_old_errors_in_their_counters(driver, tmp_path):
    assert [(each.ok, each.detail) for each in gpus(tmp_path)] == [(True, "NVML reads 2 GPUs and shows no fault")]


@pytest.mark.parametrize(
    ("answers", "fix"), [({"temperature": fakes.LOST}, "reboot"), ({"remap_failed": 1}, xids.REPLACE)]
)
def test_a_faulty_gpu_fails_with_what_to_do(driver, tmp_path, answers, fix):
    driver.set(1, **answers)
    (result,) = gpus(tmp_path)
    assert (result.ok, result.detail[:6]) == (False, "GPU 1 ")
    assert fix in result.fix


def test_no_driver_fails_only_on_a_node_that_has_gpus(driver, tmp_path):
    driver.set(-1, init=fakes.DRIVER_NOT_LOADED)
    assert [each.ok for each in gpus(tmp_path)] == [True]
    (tmp_path / "nvidia0").touch()
    assert [each.ok for each in gpus(tmp_path)] == [False]


def test_a_broken_driver_fails(driver, tmp_path):
    driver.set(-1, init=fakes.VERSION_MISMATCH)
    (result,) = gpus(tmp_path)
    assert (result.ok, "mismatch" in result.detail, "reboot" in result.fix) == (False, True, True)


def test_a_hung_driver_does_not_hang_doctor(driver, tmp_path):
    driver.set(-1, init=fakes.HANG)
    assert [(x.ok, x.detail) for x in gpus(tmp_path, 0.5)] == [(False, "the NVIDIA driver gave no answer within 0.5 s")]
