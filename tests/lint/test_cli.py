import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml
from typer.testing import CliRunner

from stallwatch.cli.lint import lint
from stallwatch.lint import RULES

ROOT = Path(__file__).parents[2]
FAULTY = """\
import torch.distributed as dist

def sync():
    dist.barrier()

if dist.get_rank() == 0:
    sync()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("faulty.py").write_text(FAULTY)
    Path("clean.py").write_text("print(1)\n")
    app = typer.Typer()
    app.command()(lint)
    return lambda *arguments: CliRunner().invoke(app, arguments)


def test_text_shows_the_condition_the_path_and_the_fix(run):
    result = run("faulty.py")
    assert result.exit_code == 1
    assert result.stdout.splitlines() == [
        "faulty.py:6:4: rank-branch: only some ranks reach barrier, depending on the rank",
        "    condition  if dist.get_rank() == 0:",
        "    path       line 7 in <module>: sync()",
        "               line 4 in sync: dist.barrier()",
        "    fix        Call the collective on every rank. Put only the code that uses its result under the condition.",
        "",
        "1 finding in 1 file",
    ]


def test_nothing_found_exits_zero(run):
    result = run("clean.py")
    assert (result.exit_code, result.stdout) == (0, "0 findings in 1 file\n")


def test_a_file_that_does_not_parse_is_named_and_the_rest_go_on(run):
    Path("broken.py").write_text("x = 1\ndef (:\n")
    result = run(".")
    assert result.exit_code == 2
    assert "broken.py: does not parse: line 2" in result.stderr
    assert "faulty.py:6:4" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Missing argument"),
        (["absent.py"], "absent.py: No such file"),
        (["empty"], "no Python files under empty"),
        (["clean.py", "--format", "xml"], "xml"),
        (["clean.py", "--json", "--format", "sarif"], "not both"),
    ],
)
def test_bad_usage_or_input_exits_two(run, arguments, cause):
    Path("empty").mkdir()
    result = run(*arguments)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_json(run):
    document = json.loads(run("faulty.py", "absent.py", "--json").stdout)
    (finding,) = document["findings"]
    assert (finding["file"], finding["line"], finding["collective"]) == ("faulty.py", 6, "barrier")
    assert finding["path"][-1] == {"line": 4, "function": "sync", "code": "dist.barrier()"}
    assert [entry["file"] for entry in document["unreadable"]] == ["absent.py"]


def test_sarif(run):
    Path("faulty.py").rename("my job.py")
    (analysis,) = json.loads(run("my job.py", "--format", "sarif").stdout)["runs"]
    (result,) = analysis["results"]
    assert result["ruleId"] in [rule["id"] for rule in analysis["tool"]["driver"]["rules"]]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "my%20job.py"},
        "region": {"startLine": 6, "startColumn": 4},
    }
    steps = result["codeFlows"][0]["threadFlows"][0]["locations"]
    assert [step["location"]["physicalLocation"]["region"]["startLine"] for step in steps] == [6, 7, 4]


def test_control_characters_are_escaped(run):
    Path("a\x1b[2J.py").write_text(FAULTY.replace("== 0:", "== 0:  # \x1b]0;title\x07 \u202e [red]"))
    Path(os.fsdecode(b"b\x07\xff.py")).write_text("(")
    result = run(".")
    assert r"a\x1b[2J.py:6" in result.stdout
    assert r"\x1b]0;title\x07 \u202e [red]" in result.stdout
    assert r"b\x07\udcff.py" in result.stderr


def test_neither_torch_nor_the_linted_code_is_imported(tmp_path):
    (tmp_path / "job.py").write_text(FAULTY + "raise SystemExit(9)\n")
    script = (
        "import sys, stallwatch.lint as lint;"
        "print(len(lint.lint_paths(['job.py']).findings), 'torch' in sys.modules, 'job' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "1 False False\n"


def test_the_pre_commit_hook_runs_lint_on_python_files():
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert (hook["entry"], hook["language"], hook["types"]) == ("stallwatch lint", "python", ["python"])


def test_the_manual_lists_every_rule():
    manual = (ROOT / "docs/reference/lint-rules.md").read_text()
    assert [rule.id for rule in RULES if f"`{rule.id}`" not in manual] == []
