import asyncio
import json
from dataclasses import asdict, replace

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallwatch.agent.health import service, validator
from stallwatch.model.checks import TOPIC, BadNumber, Breach, Outcome, ProbeRefusal, ProbeState, Result
from tests.agent.health.rig import GOOD, NAN, Rig, in_a_loop, ranks_of, run_of, until

RUNAWAY = run_of(f'"{"a" * 64}!"', schema={"pattern": "^(a+)+$"})
RAISED = Outcome(Result.PROBE_ERROR, "", "it raised KeyError", "'secret'")


@pytest.fixture(autouse=True)
def patient_drain(monkeypatch):
    monkeypatch.setattr(service, "DRAIN_S", 200)


def workers():
    """Living ones: a dead child that is not yet collected has no command line."""
    return [child for child in psutil.Process().children() if "checks.worker" in str(child.as_dict(["cmdline"]))]


@in_a_loop
async def test_a_failure_warns_once_and_shows_in_metrics_and_health():
    rig = Rig()
    async with rig.running() as client:
        assert (await client.get("/checks/health/sft")).status == 200
        assert not workers()
        rig.send(0, *[run_of(GOOD)] * 4)
        rig.send(1, run_of(GOOD), run_of(NAN, 20), run_of(NAN, 30), run_of(NAN, 40))
        await rig.checks.drain()
        assert rig.warnings == [
            (
                "probe_failed",
                1,
                "Probe 'answer' failed on rank 1 at step 20: non-finite at $.confidence: "
                'NaN and Infinity are not JSON. Excerpt: {"confidence": NaN}',
            )
        ]
        assert rig.metric("stallwatch_probe_pass_ratio") == [1, 0.25]
        assert rig.metric("stallwatch_probe_runs_total", rank="1", result="non_finite") == [3]
        assert rig.metric("stallwatch_probe_duration_seconds_bucket", rank="0") == [0, 0] + [4] * 7
        health = await client.get("/checks/health/sft-id")
        assert (health.status, (await health.json())["probes"]["answer"]["pass_rate"]) == (503, 5 / 8)

        rig.time += 300
        rig.send(1, run_of(NAN, 50), *[run_of(GOOD)] * 100)
        await rig.checks.drain()
        assert rig.warnings[1][2].endswith("[2 more like it since the last warning]")
        assert (await client.get("/checks/health/sft")).status == 200

        rig.ranks = []
        assert not list(rig.checks.collect())
        assert (await client.get("/checks/health/sft")).status == 404
    await until(lambda: not workers())


@pytest.mark.parametrize(("setting", "own"), [(0.03, None), (0.0, 0.03)])
def test_a_tolerated_rate(setting, own):
    rig = Rig(tolerated_failure_rate=setting)
    rig.send(0, *[run_of("", failure=RAISED, tolerated_failure_rate=own)] * 3)
    assert not rig.warnings
    rig.send(1, run_of("", failure=RAISED, tolerated_failure_rate=own))
    assert "4 of its latest 4 runs failed; 3 in 100 are tolerated" in rig.warnings[0][2]


@in_a_loop
async def test_excerpts_can_be_withheld():
    rig = Rig(excerpts=False)
    async with rig.running() as client:
        rig.send(0, run_of("", failure=RAISED), run_of("secret"), run_of('{"confidence": "secret"}'))
        await rig.checks.drain()
        assert len(rig.warnings) == 3
        assert "secret" not in str(rig.warnings) + await (await client.get("/checks/health/sft")).text()


@in_a_loop
async def test_a_runaway_pattern_times_out_and_delays_other_jobs_by_one_turn():
    rig = Rig(validation_seconds=0.2)
    rig.ranks = ranks_of("greedy", 1) + ranks_of("sft", 1)
    async with rig.running():
        rig.send(0, *[replace(RUNAWAY, probe=name) for name in "ab"])
        rig.send(1, run_of(NAN))
        await rig.checks.drain()
    assert [message.split(": ")[1] for _, _, message in rig.warnings] == [
        "timeout",
        "non-finite at $.confidence",
        "timeout",
    ]


@in_a_loop
async def test_trouble_in_the_agent_is_not_held_against_the_job(monkeypatch):
    monkeypatch.setattr(validator, "MAX_QUEUED_CHARS", 2000)
    monkeypatch.setattr(validator, "_BOOT", "raise SystemExit(1)")
    rig = Rig()
    async with rig.running():
        rig.send(0, *[run_of(GOOD)] * 3)
        await rig.checks.drain()
    assert not rig.warnings
    assert rig.metric("stallwatch_probe_runs_total", result="unjudged") == [3]


@in_a_loop
async def test_a_backlog_does_not_hold_up_the_agents_exit(monkeypatch):
    monkeypatch.setattr(service, "DRAIN_S", 0)
    rig = Rig(validation_seconds=0.2)
    async with rig.running():
        rig.send(0, *[RUNAWAY] * 500)
        await rig.checks.drain()
        assert sum(rig.metric("stallwatch_probe_runs_total")) < 500
    await until(lambda: not workers())


def test_a_switched_off_probe_is_reported_once_whatever_is_tolerated():
    rig = Rig(tolerated_failure_rate=1)
    for rank in (0, 1):
        rig.send(rank, ProbeState("answer", "it calls collectives"))
    ((kind, _, message),) = rig.warnings
    assert (kind, rig.metric("stallwatch_checks_healthy")) == ("probe_failed", [0])
    assert "calls collectives" in message


@in_a_loop
async def test_on_demand():
    rig = Rig()
    async with rig.running() as client:
        await until(lambda: rig.requests)
        assert sorted(process for process, _ in rig.requests) == ["sft-0", "sft-1"]
        rig.requests.clear()
        for rank in (0, 1):
            rig.send(rank, ProbeState("answer"))
        asking = asyncio.ensure_future(client.post("/checks/probe?name=answer&wait=600"))
        await until(lambda: rig.requests)
        request = rig.requests[0][1]["id"]
        rig.send(0, run_of(NAN), run_of(GOOD, requests=(request,)))
        rig.send(1, ProbeRefusal(request, "it calls collectives"))
        answer = await (await asking).json()
        assert (answer["passed"], [rank["result"] for rank in answer["ranks"]]) == (False, ["passed", "refused"])

        silent = await (await client.post("/checks/probe?name=answer&wait=0")).json()
        assert [rank["result"] for rank in silent["ranks"]] == ["timeout"] * 2
        rig.ranks = rig.ranks + ranks_of("other", 1)
        rig.send(2, ProbeState("answer"))
        queries = ("name=nope", "name=answer&job=nope", "name=answer", "name=answer&wait=nan")
        assert [(await client.post(f"/checks/probe?{query}")).status for query in queries] == [404, 404, 409, 400]


def settled(rig):
    rig.time += 10
    rig.checks.tick()
    return rig.warnings


def test_the_rank_whose_loss_went_first_is_named_though_its_report_comes_last():
    rig = Rig()
    rig.send(0, BadNumber("gradient norm", 37, "nan"), BadNumber("loss", 38, "nan"))
    rig.checks.tick()
    rig.send(1, BadNumber("loss", 37, "nan"), BadNumber("gradient norm", 37, "nan"))
    assert settled(rig) == [("non_finite", 1, "The loss became nan first on rank 1, at step 37.")]
    rig.send(0, BadNumber("loss", 90, "nan"))
    assert len(settled(rig)) == 1


def test_a_late_report_of_an_earlier_step_is_not_folded_away():
    rig = Rig()
    rig.send(0, BadNumber("gradient norm", 37, "nan"))
    settled(rig)
    rig.send(1, BadNumber("loss", 37, "nan"))
    assert [rank for _, rank, _ in settled(rig)] == [-1, 1]


def test_a_tie_blames_nobody_and_a_job_that_ends_is_still_reported():
    rig = Rig()
    rig.ranks = ranks_of("sft", 2, world_size=4)
    for rank in (0, 1):
        rig.send(rank, BadNumber("loss", 5, "inf"))
    rig.ranks = []
    rig.checks.tick()
    ((_, rank, message),) = rig.warnings
    assert rank == -1
    assert "ranks 0-1" in message
    assert "another node may report an earlier step" in message


def test_a_breach_is_folded_printable_and_forgotten():
    rig = Rig()
    for rank in (1, 0):
        rig.send(rank, Breach("length", "too \x1b[31mshort"))
    assert rig.warnings == [("data_contract", 1, "too \\x1b[31mshort (rank 1).")]
    assert rig.metric("stallwatch_checks_healthy") == [0]
    rig.time += 301
    assert rig.metric("stallwatch_checks_healthy") == [1]


@pytest.mark.parametrize("name", ["", "x" * 65, "two\nlines", "\x9b31m"])
def test_a_name_that_cannot_be_a_label_is_passed_over(name):
    rig = Rig()
    rig.send(0, ProbeState(name), ProbeState("answer"))
    assert len(rig.metric("stallwatch_probe_duration_seconds_count")) == 1


def test_a_job_cannot_make_labels_or_warnings_without_end():
    rig = Rig()
    rig.send(0, *(ProbeState(f"probe {number}") for number in range(500)))
    rig.send(0, *(Breach(str(number), "broken") for number in range(500)))
    assert len(rig.metric("stallwatch_probe_duration_seconds_count")) == 32
    assert len(rig.warnings) == 1 + 65


junk = st.none() | st.integers() | st.floats() | st.text() | st.lists(st.integers()) | st.just(10**400)
RECORDS = [run_of("", failure=RAISED), BadNumber("loss", 1, "nan"), Breach("a", "b"), ProbeState("a", "off")]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sampled_from(RECORDS), st.data())
def test_a_damaged_record_spoils_no_other(record, data):
    fields = asdict(record)
    fields[data.draw(st.sampled_from(sorted(fields)))] = data.draw(junk)
    lines = [json.dumps(fields).encode(), data.draw(st.binary()), b"[" * 5000, json.dumps(asdict(RECORDS[2])).encode()]
    rig = Rig()
    rig.checks.on_hook_message(rig.ranks[0], TOPIC, b"\n".join(lines))
    assert "data_contract" in [kind for kind, _, _ in settled(rig)]
    assert all(message.isprintable() for _, _, message in rig.warnings)
    assert rig.metric("stallwatch_checks_healthy") == [0]
