"""Pages and API: who may ask, and what they show."""

import asyncio
import base64
import json
import re
from datetime import timedelta
from types import SimpleNamespace
from urllib.parse import urljoin

import pytest
from aiohttp import ClientSession
from aiohttp.test_utils import RawTestServer, make_mocked_request
from aiohttp.web import HTTPForbidden, Response
from typer.testing import CliRunner

from stallwatch.cli.app import app
from stallwatch.coordinator.web import metrics
from stallwatch.model.incident import parse_timestamp
from stallwatch.service import client, sockets
from stallwatch.service.http import HttpServer
from stallwatch.settings.schema import Settings
from stallwatch.wire.credentials import BadCredentials
from tests.scenarios.harness import Watcher, environment, free_port, socket_path, start_agent
from tests.support.certificates import token
from tests.support.coordinator import coordinator_in, in_loop
from tests.support.simulated_nodes import Job, joined

GUARDED = (
    "/",
    "/summary",
    "/warnings",
    "/snapshots",
    "/api/summary",
    "/nodes",
    "/incidents",
    "/api/jobs",
    "/api/incidents",
    "/api/warnings",
)


@in_loop
async def test_with_a_token_all_but_metrics_and_health_need_it(tmp_path):
    secret = token(tmp_path).read_text().strip()
    browser = "Basic " + base64.b64encode(f"anyone:{secret}".encode()).decode()
    async with coordinator_in(tmp_path, http_token_file=tmp_path / "token") as rig:
        assert [(await rig.ask(path))[0] for path in ("/metrics", "/healthz")] == [200, 200]
        for path in (*GUARDED, "/incidents/20260101T000000Z-abcd/report", "/metrics/x"):
            assert (await rig.ask(path))[0] == 401
        for wrong in ("Bearer " + "0" * 32, "Bearer ", "Basic !", "Basic Og==", "Basic é", secret):
            assert (await rig.ask("/api/jobs", Authorization=wrong))[0] == 401
        for path in GUARDED:
            assert [(await rig.ask(path, Authorization=x))[0] for x in (f"Bearer {secret}", browser)] == [200, 200]
        assert (await rig.ask("/api/jobs/x/dump", "POST", Authorization=browser, Origin="https://x.test"))[0] == 403


@in_loop
async def test_a_setting_puts_the_metrics_behind_the_token(tmp_path):
    secret = token(tmp_path).read_text().strip()
    async with coordinator_in(tmp_path, http_token_file=tmp_path / "token", metrics_need_token=True) as rig:
        assert [(await rig.ask(path))[0] for path in ("/metrics", "/healthz")] == [401, 200]
        assert (await rig.ask("/metrics", Authorization=f"Bearer {secret}"))[0] == 200
    with pytest.raises(BadCredentials, match="set http_token_file"):
        HttpServer(Settings(metrics_need_token=True))


@in_loop
async def test_without_a_token_only_loopback_by_its_own_name_is_served(tmp_path):
    async with coordinator_in(tmp_path) as rig:
        assert (await rig.ask("/api/jobs"))[0] == 200
        assert [(await rig.ask("/api/jobs", Host=name))[0] for name in ("rebound.test", "[", "")] == [403] * 3


@pytest.mark.parametrize(("size", "status"), [(60_000, 404), (70_000, 413)])
@pytest.mark.parametrize("chunked", [None, True])
@in_loop
async def test_a_body_over_the_limit_is_refused_though_no_route_reads_it(tmp_path, size, status, chunked):
    async with coordinator_in(tmp_path) as rig, ClientSession() as session:
        reply = await session.post(f"http://{rig.http}/api/jobs/none/dump", data=b"x" * size, chunked=chunked)
        assert reply.status == status


@in_loop
async def test_grpc_sent_to_the_http_port_is_logged_once_without_a_traceback(tmp_path, caplog):
    async with coordinator_in(tmp_path) as rig:
        for _ in range(3):
            reader, writer = await asyncio.open_connection(*rig.http.split(":"))
            writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0")
            assert b" 400 " in await reader.readline()
            writer.close()
    assert caplog.text.count("--listen port") == 1
    assert "Traceback" not in caplog.text


@in_loop
async def test_an_incident_is_recent_for_two_minutes(tmp_path, monkeypatch):
    job = Job()
    async with coordinator_in(tmp_path) as rig, joined(*rig.nodes(job)):
        await rig.monitor_of(job)
        job.strike("mismatch", 2)
        detected_at = parse_timestamp((await rig.incident_of(job))["detected_at"])
        for age_s, series in ((119, 1), (121, 0)):
            now = detected_at + timedelta(seconds=age_s)
            monkeypatch.setattr(metrics, "time", SimpleNamespace(time=now.timestamp))
            assert (await rig.ask("/metrics"))[1].count("stallwatch_incident_recent{") == series


def test_off_loopback_it_takes_a_flag_to_do_without_a_token():
    request = make_mocked_request("GET", "/api/jobs", {"Host": "127.0.0.1"})
    with pytest.raises(HTTPForbidden):
        HttpServer(Settings())._admit(request, "0.0.0.0")
    assert HttpServer(Settings(insecure=True))._admit(request, "0.0.0.0") is None


@in_loop
async def test_commands_work_against_a_coordinator_with_its_token(tmp_path):
    async def command(*words, address=None, secret=tmp_path / "token"):
        env = {"STALLWATCH_HTTP_TOKEN_FILE": str(secret or "")}
        result = await asyncio.to_thread(CliRunner().invoke, app, [*words, "--http", address or rig.http], env=env)
        return result.exit_code, result.output

    async with coordinator_in(tmp_path, http_token_file=token(tmp_path)) as rig, joined(*rig.nodes(job := Job())):
        await rig.monitor_of(job)
        status, text = await command("status", secret=None)
        assert (status, "http_token_file" in text) == (1, True)
        assert "4 of 4 ranks watched" in (await command("status", address=f"http://{rig.http}/"))[1]
        assert json.loads((await command("dump", job.name, "--json"))[1])["dumps"] == 4
        job.strike("mismatch", 1)
        incident = await rig.incident_of(job)
        assert incident["id"] in (await command("incidents"))[1]
        assert "metrics.py:25" in (await command("incidents", "show", "last"))[1]


@in_loop
async def test_a_proxys_error_page_is_not_printed():
    async def proxy(request):
        return Response(status=502, text="<html>Bad Gateway</html>", content_type="text/html")

    async with RawTestServer(proxy) as server:
        address = f"127.0.0.1:{server.port}"
        result = await asyncio.to_thread(CliRunner().invoke, app, ["status", "--http", address])
    assert (result.exit_code, result.output) == (1, f"stallwatch: {address} answered with status 502\n")


def test_a_coordinator_says_where_to_ask_for_a_probe(tmp_path):
    with Watcher("coordinator", ["--listen", "127.0.0.1:0"], tmp_path, "coordinator", environment()) as coordinator:
        coordinator.until(coordinator.metrics)
        result = CliRunner().invoke(app, ["probe", "answer", "--http", coordinator.http])
    assert (result.exit_code, "ask the agent on the job's node" in result.output) == (1, True)


def api_socket_of(watcher):
    own = f"api-{watcher.process.pid}-*.sock"
    return watcher.until(lambda: next(filter(lambda path: path.match(own), sockets.api_sockets()), None))


@pytest.mark.slow
def test_an_agent_and_a_coordinator_on_one_host_do_not_refer_to_each_other(tmp_path, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    with (
        socket_path() as path,
        Watcher("coordinator", ["--listen", address], tmp_path, "coordinator", environment()) as coordinator,
        start_agent(tmp_path, path, "--coordinator", address) as agent,
    ):
        agent.until(lambda: "joined the coordinator" in agent.stderr)
        ours = [api_socket_of(agent), api_socket_of(coordinator)]
        monkeypatch.setattr(client, "api_sockets", lambda: ours)
        outputs = [CliRunner().invoke(app, command).output for command in (["dump", "sft"], ["probe", "answer"])]
        del ours[1]
        alone = CliRunner().invoke(app, ["incidents", "fetch", "last"]).output
    assert [len(output.splitlines()) for output in outputs] == [1, 1], outputs
    assert "no live job is called 'sft'" in outputs[0]
    assert "has a probe 'answer'" in outputs[1]
    assert f"reports to the coordinator at {address}" in alone


@pytest.mark.slow
@in_loop
async def test_every_page_can_be_reached_and_a_jobs_text_stays_text(tmp_path):
    job = Job("<script>alert(1)</script>\x1b", nodes=30, per_node=8, stall_after=0.5)
    async with coordinator_in(tmp_path) as rig, joined(*rig.nodes(job)):
        await rig.monitor_of(job)
        job.strike("stalled", 235)
        name = (await rig.incident_of(job))["id"]
        pages, queue, kinds = {}, ["/"], set()
        while queue:
            # Filters combine in hundreds of ways, so one link with each set of them will do.
            kind = re.sub(r"(by|since|order)=[^&]*&?", "", path := queue.pop()).rstrip("?&")
            if kind not in kinds and not path.endswith("/archive"):
                kinds.add(kind)
                status, pages[path] = await rig.ask(path)
                assert status == 200, path
                links = re.findall(r'href="(?!#|data:)([^"]*)"', pages[path])
                assert not any(link.startswith("/") for link in links)
                queue += [urljoin(path, link.replace("&amp;", "&")) for link in links]
        missing = (
            "/jobs/x",
            "/incidents/x",
            "/incidents/..%2F..%2Fx/report",
            "/incidents/20260101T000000Z-abcd/report",
        )
        assert [(await rig.ask(path))[0] for path in missing] == [404] * 4
        assert (await rig.ask(f"/jobs/{job.id}?page=%C2%B2"))[0] == 200
    assert {"/incidents", "/nodes", f"/incidents/{name}/report", f"/jobs/{job.id}?page=2&live=1"} <= kinds
    assert not any("<script>" in page or "\x1b" in page for page in pages.values())
    assert re.search(r'<td class="number">(\d+)', pages[f"/jobs/{job.id}"])[1] == "235"
    assert "/srv/metrics.py:25 in compute" in pages[f"/incidents/{name}"]
    assert "\\x1b-29" in pages["/nodes"]
