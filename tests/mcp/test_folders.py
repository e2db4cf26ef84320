"""The tools read only under the folders that the user gave."""

import json
import os
import random
from pathlib import Path

import pytest

from stallwatch.mcp.folders import Folders, Refused
from stallwatch.settings.schema import Settings
from tests.mcp.agent import in_process
from tests.support.incidents import TRAIN, mismatch
from tests.support.saved import FIRST, SECOND, save

OUTSIDE = "does not lead into the folders"
FAULTY = "import torch.distributed as dist\nif dist.get_rank() == 0:  # private\n    dist.barrier()\n"


@pytest.fixture
def other(tmp_path):
    """Its name starts with the project's."""
    folder = tmp_path.resolve() / "project-other"
    save(folder, *mismatch(), SECOND)
    (folder / "private.py").write_text(FAULTY)
    return folder


@pytest.fixture
def project(tmp_path):
    folder = tmp_path.resolve() / "project"
    save(folder / ".stallwatch", *mismatch())
    (folder / "train.py").write_text("print(1)\n")
    return folder


@pytest.fixture
def agent(project, monkeypatch):
    monkeypatch.chdir(project)
    with in_process(project) as connected:
        yield connected


@pytest.mark.parametrize("start", ["{other}", "../project-other", "link", "link/../project-other", "loop/../link"])
def test_no_tool_follows_a_path_that_leaves(agent, project, other, start):
    (project / "link").symlink_to(other)
    (project / "loop").symlink_to("loop")
    start = start.format(other=other)
    incident = f"{start}/incidents/{SECOND}"
    assert OUTSIDE in agent.refusal("lint", path=start)
    assert OUTSIDE in agent.refusal("analyze_dumps", path=incident)
    for tool in ("get_verdict", "compare_ranks", "get_stacks", "get_gpu_history"):
        assert OUTSIDE in agent.refusal(tool, incident=incident)
    assert OUTSIDE in agent.refusal("get_source", incident=incident, file=TRAIN, line=1)
    there, absent = (agent.refusal("get_source", file=f"{start}/{name}.py", line=1) for name in ("private", "absent"))
    assert OUTSIDE in there
    assert there.replace("private.py", "absent.py") == absent


@pytest.mark.parametrize("name", ["incident.json", "evidence.binpb", "dumps", "dumps/trace_0", "trace_0"])
def test_a_link_inside_an_incident_is_not_followed_out(agent, project, other, name):
    assert agent.ask("get_stacks")["stacks"]
    link = project / ".stallwatch" / "incidents" / FIRST / name
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(other / "incidents" / SECOND / name)
    assert OUTSIDE in agent.refusal("get_stacks")
    assert OUTSIDE in agent.refusal("analyze_dumps", path=f".stallwatch/incidents/{FIRST}")


def test_a_linked_incident_is_listed_as_a_problem(agent, project, other):
    (project / ".stallwatch" / "incidents" / SECOND).symlink_to(other / "incidents" / SECOND)
    (project / "incidents").symlink_to(other / "incidents")
    linked, own = agent.ask("list_incidents")["incidents"]
    assert (set(linked), own["id"]) == ({"id", "problem"}, FIRST)
    assert OUTSIDE in agent.refusal("get_verdict", incident=SECOND)


def test_lint_leaves_out_links(agent, project, other):
    (project / "linked.py").symlink_to(other / "private.py")
    (project / "package").symlink_to(other)
    reply = agent.ask("lint", path=".")
    assert (reply["files"], reply["findings"]) == (1, [])
    assert OUTSIDE in agent.refusal("lint", path="linked.py")


def test_a_link_that_stays_inside_works(agent, project):
    (project / "latest").symlink_to(f".stallwatch/incidents/{FIRST}")
    assert agent.ask("get_verdict", incident="latest")["id"] == FIRST


def test_a_path_named_by_an_incident_is_not_opened(agent, project, other):
    file = project / ".stallwatch" / "incidents" / FIRST / "incident.json"
    file.write_text(file.read_text().replace(TRAIN, str(other / "private.py")))
    named = agent.ask("get_verdict")["culprits"][0]["file"]
    refusal = agent.refusal("get_source", incident=FIRST, file=named, line=2)
    assert "has no copy" in refusal
    assert OUTSIDE in refusal


def test_only_python_files_are_shown(agent, project):
    (project / ".env").write_text("KEY = 'private'\n")
    (project / "env.py").symlink_to(".env")
    for name in (".env", "env.py"):
        assert "not a .py file" in agent.refusal("get_source", file=name, line=1)
        assert "not a .py file" in agent.refusal("lint", path=name)


def test_a_pipe_blocks_nothing(agent, project):
    os.mkfifo(project / "pipe.py")
    os.mkfifo(project / "incident.json")
    assert "not a regular file" in agent.refusal("get_source", file="pipe.py", line=1)
    assert "not a regular file" in agent.refusal("analyze_dumps", path=".")
    assert agent.ask("lint", path="pipe.py")["unreadable"][0]["reason"] == "not a regular file"


def test_a_folder_called_incident_json_does_not_stand_for_its_parent(other):
    (other / "incident.json").mkdir()
    with in_process(other / "incident.json") as agent:
        assert OUTSIDE in agent.refusal("analyze_dumps", path=".")


def test_the_default_state_folder_cannot_be_a_way_out(tmp_path, other, monkeypatch):
    clone = tmp_path / "clone"
    clone.mkdir()
    (clone / ".stallwatch").symlink_to(other)
    monkeypatch.chdir(clone)
    with in_process() as agent:
        assert agent.ask("list_incidents")["incidents"] == []
        assert OUTSIDE in agent.refusal("lint", path=str(other))
    with in_process(state_dir=Path(".stallwatch")) as agent:
        assert agent.ask("get_verdict")["id"] == SECOND


def test_the_tools_change_no_file(agent, project):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in project.rglob("*")}

    before = contents()
    for tool in ("list_incidents", "get_verdict", "compare_ranks", "get_stacks", "get_gpu_history"):
        agent.ask(tool)
    agent.ask("lint", path=".")
    assert contents() == before


def test_whatever_is_resolved_lies_inside(project, other):
    for name, target in {"out": other, "up": "..", "here": ".", "loop": "loop", "gone": other / "gone"}.items():
        (project / name).symlink_to(target)
    parts = ["..", ".", "", "out", "up", "here", "loop", "gone", "project", "project-other", "private.py", "train.py"]
    parts += ["\0", "\ud800", "x" * 300, "~"]
    folders, chance, accepted = Folders([project], Settings(state_dir=project)), random.Random(8), 0
    for _ in range(3000):
        path = "./" + "/".join(chance.choices(parts, k=chance.randint(1, 5)))
        try:
            real = folders.resolve(path)
        except Refused:
            continue
        accepted += 1
        assert Path(os.path.realpath(real)).is_relative_to(project), json.dumps(path)
    assert accepted > 100
