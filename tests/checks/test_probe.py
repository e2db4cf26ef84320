import json
import random
import subprocess
import sys

import numpy
import pydantic
import pytest
import torch
from torch import nn

from stallwatch.checks import Probe
from stallwatch.checks import probe as probe_module
from stallwatch.hook import mailbox
from stallwatch.model.checks import MAX_OUTPUT_BYTES, TOPIC, ProbeRefusal, ProbeRun, ProbeState, Result
from stallwatch.model.heartbeat import ExtensionMessage

SCHEMA = {"type": "object"}


def steps(probe, count):
    for _ in range(count):
        probe.step()


def ask(name, request=7):
    mailbox.deliver(ExtensionMessage(TOPIC, json.dumps({"probe": name, "id": request}).encode()))


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(probe_module.time, "monotonic", lambda: now[0])
    return now


@pytest.fixture
def collectives(monkeypatch):
    """A counter in place of the process groups'. test_harmless.py uses the real ones."""
    issued = []
    monkeypatch.setattr("stallwatch.checks.collectives.issued", lambda wrappers: {"default": len(issued)})
    return issued


def test_every_steps_fires_on_its_multiples(sent):
    steps(Probe("answer", lambda: "{}", SCHEMA, every_steps=3), 10)
    assert [(run.step, run.output) for run in sent(ProbeRun)] == [(3, "{}"), (6, "{}"), (9, "{}")]


def test_with_the_hook_off_it_never_runs(sent, monkeypatch):
    monkeypatch.delenv("STALLWATCH")
    calls = []
    steps(Probe("answer", lambda: calls.append(1), SCHEMA, every_steps=1, every_seconds=1e-9), 5)
    assert not calls
    assert not sent()


def test_importing_the_checks_is_light():
    heavy = "{'torch', 'numpy', 'pydantic', 'jsonschema', 'grpc', 'aiohttp'}"
    code = f"import sys, stallwatch.checks; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_burst_between_two_heartbeats_loses_nothing(sent):
    mailbox.post("other", b"kept")
    steps(Probe("answer", lambda: "{}", SCHEMA, every_steps=1), 2000)
    assert mailbox.outbox[0] == ExtensionMessage("other", b"kept")
    assert [run.step for run in sent(ProbeRun)] == list(range(1, 2001))


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("error", "result"),
    [(KeyError("x"), Result.PROBE_ERROR), (Unprintable(), Result.PROBE_ERROR), (TimeoutError(), Result.TIMEOUT)],
)
def test_a_probe_that_raises_is_a_failed_check(sent, error, result):
    def run():
        raise error

    steps(Probe("answer", run, SCHEMA, every_steps=1), 2)
    assert [run.failure.result for run in sent(ProbeRun)] == [result] * 2


def test_ctrl_c_still_ends_the_job(sent):
    def run():
        raise KeyboardInterrupt

    model = nn.Dropout()
    with pytest.raises(KeyboardInterrupt):
        Probe("answer", run, SCHEMA, every_steps=1, model=model).step()
    assert model.training


@pytest.mark.parametrize("output", ["x" * (MAX_OUTPUT_BYTES + 1), "\0" * MAX_OUTPUT_BYTES], ids=["long", "escaped"])
def test_an_oversized_output_is_reported_not_sent(sent, output):
    Probe("answer", lambda: output, SCHEMA, every_steps=1).step()
    (run,) = sent(ProbeRun)
    assert (run.failure.result, run.output) == (Result.TOO_LARGE, "")


def test_an_output_that_is_not_text_keeps_its_nan(sent):
    Probe("answer", lambda: {"scores": torch.tensor([1.0, torch.nan])}, SCHEMA, every_steps=1).step()
    assert sent(ProbeRun)[0].output == '{"scores": [1.0, NaN]}'


def test_every_seconds_runs_at_the_first_step_then_by_the_clock(sent, clock):
    probe = Probe("answer", lambda: "{}", SCHEMA, every_seconds=60)
    steps(probe, 5)
    clock[0] += 60
    steps(probe, 5)
    assert [run.step for run in sent(ProbeRun)] == [1, 6]


def test_a_timed_probe_that_communicates_is_switched_off(sent, clock, collectives):
    probe = Probe("answer", lambda: collectives.append(1) or "{}", SCHEMA, every_seconds=1)
    probe.step()
    assert "calls collectives" in sent(ProbeState)[-1].switched_off
    clock[0] += 60
    ask("answer")
    steps(probe, 50)
    assert len(collectives) == 1
    assert [type(record) for record in sent()] == [ProbeRefusal]


def test_its_fixed_steps_go_on_when_its_timer_is_off(sent, clock, collectives):
    probe = Probe("answer", lambda: collectives.append(1) or "{}", SCHEMA, every_steps=4, every_seconds=1)
    for _ in range(9):
        clock[0] += 60
        probe.step()
    assert [run.step for run in sent(ProbeRun)] == [4, 8]


def test_a_first_run_that_raises_proves_nothing(sent, clock):
    outputs = ["{}"]
    ready = []
    probe = Probe("answer", lambda: ready[0], SCHEMA, every_seconds=1)
    for step in range(1, 10):
        clock[0] += 60
        ready[:] = outputs if step > 4 else []
        probe.step()
    assert [run.step for run in sent(ProbeRun)] == [1, 2, 4, 8, 9]


def test_on_demand_waits_for_a_step_and_leaves_the_schedule_alone(sent):
    probe = Probe("answer", lambda: "{}", SCHEMA, every_steps=4)
    ask("answer")
    assert "not yet" in sent(ProbeRefusal)[0].reason
    steps(probe, 5)
    sent()
    ask("answer")
    assert not sent()
    steps(probe, 3)
    assert [(run.step, run.requests) for run in sent(ProbeRun)] == [(6, (7,)), (8, ())]


def test_it_declares_itself_to_a_new_agent(sent):
    probe = Probe("declared", lambda: "{}", SCHEMA, every_steps=4)
    sent()
    ask("")
    assert ProbeState(probe.name) in sent()


def test_random_state_is_put_back(sent):
    def draw():
        return [random.random(), numpy.random.normal(), torch.rand(1).item()]

    def seed():
        random.seed(1), numpy.random.seed(1), torch.manual_seed(1)

    seed()
    expected = [draw(), draw()]
    seed()
    first = draw()
    Probe("answer", draw, SCHEMA, every_steps=1).step()
    assert sent(ProbeRun)[0].failure is None
    assert [first, draw()] == expected


def test_modes_and_buffers_are_put_back_even_after_an_exception(sent):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout().eval())
    model.register_buffer("cache", torch.zeros(2))
    model.register_buffer("positions", torch.arange(3).expand(2, 3))
    model[1].register_buffer("graph", torch.eye(2).to_sparse())
    model.cached_length = 2
    before = {name: (buffer, buffer.clone()) for name, buffer in model.named_buffers()}
    seen = []

    def run():
        seen.extend([torch.is_grad_enabled(), *(module.training for module in model.modules())])
        model.train()(torch.randn(4, 2))
        model.cache, model.cached_length = torch.ones(5), 5
        model[0].register_buffer("added", torch.ones(1))
        raise LookupError

    Probe("answer", run, SCHEMA, every_steps=1, model=model).step()
    assert sent(ProbeRun)[0].failure.detail == "it raised LookupError"
    assert seen == [False] * 4
    assert [module.training for module in model.modules()] == [True, True, False]
    assert model.cached_length == 2
    for name, buffer in model.named_buffers():
        assert buffer is before[name][0]
        assert torch.equal(buffer.to_dense(), before[name][1].to_dense())


def test_a_probe_between_forward_and_backward_breaks_neither_autograd_nor_autocast(sent):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    probe = Probe("answer", lambda: model(torch.ones(4, 2)), SCHEMA, every_steps=1, model=model)
    with torch.autocast("cpu", torch.bfloat16):
        probe.step()
        loss = model(torch.randn(4, 2)).sum()
        probe.step()
    loss.backward()
    assert [run.failure for run in sent(ProbeRun)] == [None, None]
    assert model[0].weight.grad is not None


def test_only_gpus_in_use_are_synchronised_and_before_the_output_is_read(sent, monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda device: device == 3, raising=False)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: events.append(("sync", device)))
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: "state")
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: events.append((state, device)))

    class Output:
        def tolist(self):
            events.append("read")

    Probe("answer", lambda: events.append("run") or Output(), SCHEMA, every_steps=1).step()
    assert events == [("sync", 3), "run", ("sync", 3), "read", ("state", 3)]


def test_a_schema_may_be_a_file_or_a_pydantic_model(sent, tmp_path):
    class Answer(pydantic.BaseModel):
        confidence: float

    file = tmp_path / "schema.json"
    file.write_bytes(b'\xef\xbb\xbf{\r\n"type": "object"\r\n}\r\n')
    for schema in (file, str(file), Answer):
        Probe("answer", lambda: "{}", schema, every_steps=1).step()
    assert [json.loads(run.schema) for run in sent(ProbeRun)] == [SCHEMA, SCHEMA, Answer.model_json_schema()]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"name": "two\nlines"}, "name"),
        ({"run": "{}"}, "function"),
        ({"schema": [1]}, "a schema is"),
        ({"schema": "no-such-file.json"}, "no-such-file.json"),
        ({"schema": __file__}, "not JSON"),
        ({"schema": {"maximum": float("nan")}}, "not JSON"),
        ({"schema": {"title": "x" * 50_000}}, "limit"),
        ({"every_steps": 0}, "every_steps"),
        ({"every_seconds": float("nan")}, "every_seconds"),
        ({"tolerated_failure_rate": 5}, "tolerated_failure_rate"),
        ({"model": "gpt"}, "model"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, complaint):
    with pytest.raises((TypeError, ValueError, OSError), match=complaint):
        Probe(**{"name": "answer", "run": dict, "schema": SCHEMA, **arguments})
