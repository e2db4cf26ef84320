"""The probe of an OpenAI-compatible server: what it sends, and what it makes of each kind of reply."""

import asyncio
import json
import os
import shutil
from pathlib import Path

import pytest
import yaml
from aiohttp import web

from stallwatch.agent.health import chat
from stallwatch.agent.health.endpoints import EndpointProbe
from stallwatch.agent.health.worker import validate
from stallwatch.model.checks import Result
from stallwatch.settings.checks import Chat, Endpoint
from tests.agent.health.rig import GOOD, Rig, in_a_loop, until
from tests.agent.health.test_endpoints import CHAT, endpoint, server
from tests.scenarios import harness

EXAMPLE = yaml.safe_load((Path(__file__).parents[3] / "examples/checks/agent.yaml").read_text())["checks"]["endpoints"][
    0
]


def test_the_new_settings_change_the_request():
    body = chat.request(Chat(**CHAT, structured_output=True, max_completion_tokens=900), '{"type": "object"}')
    assert body.pop("response_format")["json_schema"]["schema"] == {"type": "object"}
    assert (body["max_completion_tokens"], "max_tokens" in body) == (900, False)


def call(arguments):
    return [{"type": "function", "function": {"name": "answer", "arguments": arguments}}]


@pytest.mark.parametrize(
    ("message", "ending", "result", "words"),
    [
        ({"content": '{"a": '}, "length", Result.TRUNCATED, "before its end"),
        ({"content": None, "reasoning_content": "Hm"}, "length", Result.TRUNCATED, "still reasoning"),
        ({"content": "", "reasoning": "Hm"}, "length", Result.TRUNCATED, "still reasoning"),
        ({"content": None, "tool_calls": call('{"a"')}, "length", Result.TRUNCATED, "before its end"),
        ({"content": None, "refusal": "I cannot."}, "stop", Result.PROBE_ERROR, "refused"),
        ({"content": ""}, "content_filter", Result.PROBE_ERROR, "refused"),
        ({"content": None, "tool_calls": [{}]}, "tool_calls", Result.PROBE_ERROR, "has no choices"),
        ([], "stop", Result.PROBE_ERROR, "has no choices"),
    ],
)
def test_a_reply_without_an_output_says_why(message, ending, result, words):
    outcome = chat.output_of(json.dumps({"choices": [{"message": message, "finish_reason": ending}]}))
    assert outcome.result is result
    assert words in outcome.detail


@pytest.mark.parametrize(
    ("message", "ending"),
    [
        ({"content": GOOD, "reasoning_content": "Hm", "refusal": None, "tool_calls": []}, "stop"),
        ({"content": GOOD}, "length"),
        ({"content": None, "tool_calls": call(GOOD)}, "tool_calls"),
        ({"content": "Calling it.", "tool_calls": call(json.loads(GOOD))}, "tool_calls"),
    ],
)
def test_the_output_is_the_content_or_a_tool_calls_arguments(message, ending):
    output = chat.output_of(json.dumps({"choices": [{"message": message, "finish_reason": ending}]}))
    assert json.loads(output) == json.loads(GOOD)


@in_a_loop
async def test_a_busy_server_is_not_a_failing_one():
    async def refuse(request):
        return web.Response(status=429)

    async with server(refuse) as running:
        rig = Rig(endpoints=[endpoint(running.make_url("/"), openai=CHAT, startup_seconds=0)])
        async with rig.running() as client:
            await until(lambda: rig.metric("stallwatch_probe_runs_total", result="unjudged"))
            assert (await client.get("/checks/health/served")).status == 200
    assert not rig.warnings


@pytest.mark.slow
def test_the_example_against_llama_cpp(tmp_path):
    program, model = shutil.which("llama-server"), os.environ.get("TEST_GGUF_MODEL")
    if not (program and model):
        pytest.skip("needs llama-server, and a small chat model's file in TEST_GGUF_MODEL")
    port = harness.free_port()

    def probe(**changes):
        fields = {"url": f"http://127.0.0.1:{port}/v1/chat/completions", "timeout_seconds": harness.PATIENCE_S}
        settings = Endpoint(**EXAMPLE | fields | {"openai": EXAMPLE["openai"] | changes})
        run = asyncio.run(EndpointProbe(settings).run(0))
        print(changes, run.output or run.failure)
        return (run.failure or validate(run.schema, run.output)).result

    command = [program, "--model", model, "--host", "127.0.0.1", "--port", port, "--threads", 1, "--ctx-size", 512]
    with harness.Started(command, tmp_path, "llama") as llama:
        harness.wait_until(lambda: harness.get(f"127.0.0.1:{port}", "/health"), lambda: llama.stderr[-3000:])
        assert probe() is Result.PASSED
        assert probe(max_completion_tokens=3) is Result.TRUNCATED
        assert probe(structured_output=False, max_tokens=48) is not Result.PASSED  # a tiny model needs the grammar
