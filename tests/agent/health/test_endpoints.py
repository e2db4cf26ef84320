import asyncio
import os
import socket
from pathlib import Path

import pydantic
import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer

from stallwatch.agent.health.endpoints import EndpointProbe
from stallwatch.agent.health.worker import validate
from stallwatch.checks.schemas import schema_text
from stallwatch.settings.checks import CheckSettings, Endpoint
from tests.agent.health.rig import GOOD, NAN, SCHEMA, Rig, in_a_loop, ranks_of, until

CHAT = {"model": "small", "prompt": "How sure are you?"}


def server(handler):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    return TestServer(app)


def endpoint(url, **fields):
    return {"name": "served", "url": str(url), "schema": SCHEMA, "every_seconds": 0.01, **fields}


@in_a_loop
async def test_an_openai_server_is_probed_while_its_job_is_on_the_node(monkeypatch):
    monkeypatch.setenv("SERVER_KEY", "k3y")
    seen = []

    async def chat(request):
        seen.append((request.headers["Authorization"], await request.json()))
        return web.json_response({"choices": [{"message": {"content": NAN if len(seen) == 2 else GOOD}}]})

    async with server(chat) as running:
        fields = {"openai": CHAT, "body": {"temperature": 0}, "token_env": "SERVER_KEY", "job": "rl"}
        rig = Rig(endpoints=[endpoint(running.make_url("/v1/chat/completions"), **fields)])
        async with rig.running() as client:
            await until(lambda: rig.requests)
            assert not seen
            rig.ranks = ranks_of("rl", 1)
            await until(lambda: rig.warnings)
            assert (await client.get("/checks/health/rl")).status == 503
    messages = [{"role": "user", "content": CHAT["prompt"]}]
    assert seen[0] == ("Bearer k3y", {"model": "small", "messages": messages, "max_tokens": 256, "temperature": 0})
    assert rig.warnings[0][:2] == ("probe_failed", -1)
    assert "Probe 'served' failed: non-finite at $.confidence" in rig.warnings[0][2]


@in_a_loop
async def test_a_plain_endpoint_has_its_own_health_and_metrics():
    async def answer(request):
        return web.Response(body=b"\xef\xbb\xbf" + GOOD.encode())

    async with server(answer) as running:
        rig = Rig(endpoints=[endpoint(running.make_url("/"))])
        async with rig.running() as client:
            await until(lambda: rig.metric("stallwatch_probe_pass_ratio", job_name="served", rank=""))
            assert (await client.get("/checks/health/served")).status == 200
    assert not rig.warnings


@in_a_loop
async def test_a_schema_file_that_hangs_fails_the_probe_in_time(tmp_path):
    os.mkfifo(pipe := tmp_path / "schema.json")
    probe = EndpointProbe(Endpoint(**endpoint("http://127.0.0.1:1", schema=pipe, timeout_seconds=0.05)))
    try:
        run = await asyncio.wait_for(probe.run(0), 30)
    finally:
        os.close(os.open(pipe, os.O_RDWR))  # lets the blocked thread end
    assert (run.failure.result, run.failure.detail) == (
        "probe_error",
        "its schema cannot be read: no answer within 0.05 s",
    )


async def misbehave(request):
    match request.match_info["path"]:
        case "slow":
            await asyncio.Event().wait()
        case "moved":
            raise web.HTTPFound("/fine")
        case "huge":
            return web.Response(text=" " * (1 << 20))
        case "cut":
            response = web.StreamResponse(headers={"Content-Length": "100"})
            await response.prepare(request)
            await response.write(b"{")
            request.transport.close()
            return response
    return web.Response(text=GOOD)


@pytest.mark.parametrize(
    ("path", "fields", "result", "detail"),
    [
        ("/slow", {"timeout_seconds": 0.05}, "timeout", "no answer in 0.05 s"),
        ("/moved", {}, "probe_error", "HTTP status 302"),
        ("/huge", {}, "too_large", "larger than"),
        ("/cut", {}, "truncated", "closed before the answer was complete"),
        ("/fine", {"openai": CHAT}, "probe_error", "no choices"),
        ("/fine", {"token_env": "NO_SUCH_VARIABLE"}, "probe_error", "NO_SUCH_VARIABLE"),
        ("/fine", {"schema": "no-such-schema.json"}, "probe_error", "no-such-schema.json"),
    ],
)
@in_a_loop
async def test_each_way_to_fail(path, fields, result, detail):
    async with server(misbehave) as running:
        run = await EndpointProbe(Endpoint(**endpoint(running.make_url(path), startup_seconds=0, **fields))).run(0)
    assert run.failure.result == result
    assert detail in run.failure.detail


@in_a_loop
async def test_a_server_gets_time_to_start():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        probe = EndpointProbe(Endpoint(**endpoint(f"http://127.0.0.1:{not_listening.getsockname()[1]}/?key=secret")))
        assert [await probe.run(now) for now in (50, 349)] == [None, None]
        failure = (await probe.run(350)).failure
    assert failure.result == "probe_error"
    assert "secret" not in str(failure)


@pytest.mark.parametrize(
    "endpoints",
    [
        [endpoint("file:///schema.json")],
        [endpoint("http://127.0.0.1/", every_seconds=0)],
        [endpoint("http://127.0.0.1/", shema={})],
        [endpoint("http://127.0.0.1/")] * 2,
    ],
)
def test_bad_settings_are_refused(endpoints):
    with pytest.raises(pydantic.ValidationError):
        CheckSettings(endpoints=endpoints)


def test_the_example_settings_are_valid():
    example = Path(__file__).parents[3] / "examples" / "checks" / "agent.yaml"
    (served,) = CheckSettings(**yaml.safe_load(example.read_text())["checks"]).endpoints
    assert validate(schema_text(served.json_schema), '{"sentiment": "positive", "confidence": 1}').result == "passed"
