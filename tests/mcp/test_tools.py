import json
import random
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from stallwatch.mcp import code
from stallwatch.mcp.replies import MAX_REPLY_BYTES, paged
from tests.mcp.agent import in_process
from tests.scenarios.harness import STALLWATCH, environment
from tests.support.incidents import TRAIN, everything, mismatch
from tests.support.saved import FIRST, HISTORY, SECOND, save
from tests.support.shared import real_dumps

ABOUT_AN_INCIDENT = ("get_verdict", "compare_ranks", "get_stacks", "get_gpu_history")


@pytest.fixture
def agent(tmp_path):
    with in_process(tmp_path, state_dir=tmp_path) as connected:
        yield connected


def test_every_tool_is_read_only_and_warns_of_untrusted_text(agent):
    tools = agent.tools()
    names = {"list_jobs", "list_incidents", "get_source", "analyze_dumps", "lint", *ABOUT_AN_INCIDENT}
    assert {tool.name for tool in tools} == names | {"get_summary", "list_warnings"}
    for tool in tools:
        assert tool.annotations.read_only_hint
        assert "untrusted" in tool.description
        assert {"offset", "limit"} <= tool.input_schema["properties"].keys()


def test_incidents_are_found_by_id_part_or_last(agent, tmp_path):
    assert "no incidents match 'last'" in agent.refusal("get_verdict")
    save(tmp_path, *mismatch())
    incident, evidence = mismatch(culprit=3)
    folder = save(tmp_path, replace(incident, job="other"), evidence, SECOND)
    assert [x["id"] for x in agent.every("incidents", "list_incidents", limit=1)] == [SECOND, FIRST]
    assert [x["culprit_ranks"] for x in agent.ask("list_incidents", job="other")["incidents"]] == ["3"]
    for name in ("last", SECOND, "C3D4", str(folder), str(folder / "incident.json")):
        assert agent.ask("get_verdict", incident=name)["id"] == SECOND
    assert "2 incidents match" in agent.refusal("get_verdict", incident="2026")


def test_a_verdict_has_its_revisions_and_actions(agent, tmp_path):
    save(tmp_path, *mismatch())
    save(tmp_path, *mismatch(), SECOND, **HISTORY)
    plain, revised = (agent.ask("get_verdict", incident=name) for name in (FIRST, SECOND))
    assert (plain["revisions"], plain["actions"]) == ([], [])
    assert revised["actions"] == HISTORY["actions"]
    (old,) = revised["revisions"]
    assert (old["cause"], old["replaced_at"], old["culprits"][0]["rank"]) == ("stalled", "2026-12-25T05:13:03.000Z", 1)


def test_a_verdict_needs_no_evidence_and_damage_is_named(agent, tmp_path):
    folder = save(tmp_path, *mismatch())
    assert agent.ask("get_stacks")["stacks"]
    (folder / "evidence.binpb").write_bytes(b"\xff" * 9)
    assert agent.ask("get_verdict")["cause"] == "mismatch"
    assert "evidence.binpb" in agent.refusal("get_stacks")
    (folder / "incident.json").write_text('{"id": ')
    assert "is not JSON" in agent.ask("list_incidents")["incidents"][0]["problem"]
    for tool in ABOUT_AN_INCIDENT:
        assert "incident.json is damaged" in agent.refusal(tool)


def test_ranks_are_compared_in_any_group_at_any_collective(agent, tmp_path):
    save(tmp_path, *mismatch(16, culprit=5))
    reply = agent.ask("compare_ranks", around=0)
    assert (reply["group"], reply["collective"]) == ("default_pg", 10)
    assert [(x["ranks"], x["role"], x["operation"], x["arguments"], x["line"]) for x in reply["collectives"]] == [
        ("5", "culprit", "all_gather", "float32[2]", 3),
        ("0-4, 6-15", None, "all_reduce", "bfloat16[4096]", 7),
    ]
    rows = agent.ask("compare_ranks", group=reply["groups"][-1], collective=10, around=1)["collectives"]
    assert [(x["collective"], x["ranks"], x["state"]) for x in rows] == [
        (9, "8-15", "done"),
        (10, "8-15", "not issued"),
    ]
    assert "default_pg; tp (1)" in agent.refusal("compare_ranks", group="pp")


def test_a_gap_in_the_evidence_is_not_held_against_a_rank(agent, tmp_path):
    incident, evidence = mismatch(5)
    ranks = {**evidence.ranks, 2: replace(evidence.ranks[2], entries=())}
    ranks[3] = replace(ranks[3], entries=(), groups=[replace(x, issued=4) for x in ranks[3].groups], current=False)
    del ranks[4]
    save(tmp_path, incident, replace(evidence, ranks=ranks))
    reply = agent.ask("compare_ranks", collective=10, around=0)
    assert [(x["ranks"], x["state"]) for x in reply["collectives"][2:]] == [
        ("2", "issued, entry not kept"),
        ("3-4", "unknown"),
    ]
    assert (reply["maybe_out_of_date"], reply["no_evidence_from"]) == ("3", "4")
    assert "no evidence from rank 4" in agent.refusal("get_stacks", rank=4)


def test_stacks_transfers_and_gpus(agent, tmp_path):
    save(tmp_path, *everything())
    now, failure, thread = agent.ask("get_stacks", rank=1)["stacks"]
    assert {"was killed by SIGKILL", "gap1"} <= set(now["facts"])
    assert now["frames"][-1] == {
        "file": "/srv/file1.py",
        "line": 2,
        "function": "function",
        "user_code": True,
        "code": "source",
    }
    assert (failure["what"], thread["what"]) == ("raised Error", "thread worker")
    assert failure["message"].startswith("message")
    (transfer,) = agent.ask("compare_ranks", group="pair1")["unfinished_transfers"]
    assert (transfer["ranks"], transfer["operation"]) == ("1", "send to rank 2")
    gpus = agent.ask("get_gpu_history")["gpus"]
    assert [gpu["rank"] for gpu in gpus] == [0, 2, 1, 3]
    assert gpus[0]["faults"] == [{"what": "its GPU fell off bus 0", "action": "reboot", "age_s": 40.0}]
    assert gpus[0]["series"][0] == {"name": "temperature", "unit": "C", "latest": 65, "min": 30, "max": 65}
    readings = agent.every("readings", "get_gpu_history", rank=0)
    assert [x["age_s"] for x in readings] == list(range(5, 301, 5))
    assert readings[0]["values"] == {"temperature": 65, "power": 65}


def test_no_gpu_readings_does_not_mean_healthy_gpus(agent, tmp_path):
    save(tmp_path, *mismatch())
    assert "No GPU readings" in agent.ask("get_gpu_history")["note"]


def test_a_large_noisy_incident_comes_whole_in_bounded_pages(agent, tmp_path):
    save(tmp_path, *everything("\x1b[2J\u202e\U000e0041" + "é" * 700, world_size=20))
    assert [x["rank"] for x in agent.every("culprits", "get_verdict", limit=500)] == list(range(0, 20, 2))
    assert len(agent.every("stacks", "get_stacks", limit=500)) == 40
    assert sorted(x["rank"] for x in agent.every("gpus", "get_gpu_history")) == list(range(20))
    for tool in ("list_incidents", *ABOUT_AN_INCIDENT):
        text = json.dumps(agent.ask(tool), ensure_ascii=False)
        assert text.isprintable()
        assert "\\u001b" not in text
        assert "too large" not in text


def test_pages_are_bounded_and_lose_no_item():
    chance = random.Random(8)

    def text():
        return chance.choice('a"\0\ud800😀') * chance.choice((0, 5, 900, 3000))

    for _ in range(15):
        lists = {
            name: [{"n": n, "texts": [text()] * chance.choice((1, 1, 70))} for n in range(chance.randrange(8))]
            for name in "abcdefg"[: chance.randint(1, 7)]
        }
        seen, offset = {name: [] for name in lists}, 0
        while offset is not None:
            page = paged({"head": [text()] * 20}, lists, offset, chance.randint(1, 9))
            assert len(page.encode()) <= MAX_REPLY_BYTES
            for name in lists:
                seen[name] += [item["n"] for item in json.loads(page)[name]]
            offset = json.loads(page)["next_offset"]
        assert seen == {name: list(range(len(items))) for name, items in lists.items()}


@pytest.mark.parametrize(
    "data",
    [
        "# one\f\nx = 'é'\n".encode(),
        "\ufeff# one\r\nx = 'é'\r\n".encode(),
        "# coding: latin-1\nx = 'é'".encode("latin-1"),
    ],
)
def test_source_reads_as_python_reads_it(agent, tmp_path, data):
    (tmp_path / "a.py").write_bytes(data)
    first, second = agent.ask("get_source", file="a.py", line=2)["lines"]
    assert first["text"].startswith("# ")
    assert second == {"line": 2, "text": "x = 'é'"}
    assert "the file has 2" in agent.refusal("get_source", file="a.py", line=3)


def test_saved_source_is_found_by_the_end_of_its_path(agent, tmp_path):
    save(tmp_path, *mismatch())
    reply = agent.ask("get_source", incident="last", file="train.py", line=8, around=0)
    assert (reply["file"], reply["lines"][0]["text"]) == (TRAIN, "    if rank == 0 and step % 6 == 0:")


def test_bad_requests_name_their_cause(agent, tmp_path, monkeypatch):
    assert "no Flight Recorder dump" in agent.refusal("analyze_dumps", path=".")
    assert "no Python files" in agent.refusal("lint", path=".")
    assert "does not exist" in agent.refusal("lint", path="absent")
    assert "not a valid path" in agent.refusal("lint", path="a\0b")
    assert "too long" in agent.refusal("analyze_dumps", path="x" * 300)
    assert "limit" in agent.refusal("list_incidents", limit=10**6)
    assert "offset" in agent.refusal("list_incidents", offset=-1)
    (tmp_path / "a.py").write_text("def (")
    assert "does not parse" in agent.ask("lint", path=".")["unreadable"][0]["reason"]
    monkeypatch.setattr(code, "MAX_LINTED_BYTES", 3)
    assert "give one of its subfolders or files" in agent.refusal("lint", path=".")


def test_without_a_running_stallwatch_it_points_to_the_incidents(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with in_process(state_dir=tmp_path, http=f"127.0.0.1:{deaf.getsockname()[1]}") as agent:
            assert "list_incidents" in agent.refusal("list_jobs")


@pytest.mark.real_dumps
def test_real_nccl_dumps(tmp_path):
    with in_process(real_dumps("nvrx_gpu_error_1st"), state_dir=tmp_path) as agent:
        verdict = agent.ask("analyze_dumps", path=".")
        blamed = [str(culprit["rank"]) for culprit in verdict["culprits"]]
        assert blamed
        rows = agent.ask("compare_ranks", incident=".", around=0)["collectives"]
        assert (rows[0]["ranks"], rows[0]["state"]) == (blamed[0], "outstanding")
        assert [x["ranks"] for x in agent.every("stacks", "get_stacks", incident=".") if x["role"]] == blamed


def test_the_command_explains_a_missing_folder_and_a_missing_extra(tmp_path):
    without_sdk = "import sys; sys.modules['mcp'] = None; from stallwatch.cli import main; main()"
    for command, said in (
        ([*STALLWATCH, "mcp", "absent"], "absent is not a folder"),
        ([sys.executable, "-c", without_sdk, "mcp"], "pip install '.[mcp]'"),
    ):
        options = {"cwd": tmp_path, "env": environment(), "stdin": subprocess.DEVNULL}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert (done.returncode, done.stdout) == (2, "")
        assert said in done.stderr
        assert "Traceback" not in done.stderr
