"""The project's own rules: its docstrings, its map of the code, and how its tests are set up and run."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stallwatch.coordinator.monitor.states import PUBLIC_WORDS, State

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "daemon/stallwatch"


def test_every_module_and_public_class_says_what_it_is():
    silent = []
    for file in set(PACKAGE.rglob("*.py")) - set(PACKAGE.rglob("*_pb2.py")):
        module = ast.parse(file.read_text())
        classes = [node for node in ast.walk(module) if isinstance(node, ast.ClassDef) and node.name[0] != "_"]
        silent += [(file.name, getattr(node, "name", "")) for node in (module, *classes) if not ast.get_docstring(node)]
    assert silent == []


def test_the_architecture_page_has_the_states_of_the_code():
    rows = re.findall(r"^\| `([A-Z_]+)` \| (.*) \| `(\w+)` \|$", (ROOT / "docs/architecture.md").read_text(), re.M)
    assert rows == [(state.name, state.value, PUBLIC_WORDS[state]) for state in State]


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"`([\w/.-]+/(?:[\w.-]+\.\w+)?)`", (ROOT / page).read_text())
    folders = (ROOT, PACKAGE, PACKAGE / "coordinator")
    assert paths
    assert [x for x in paths if not x.startswith(("../", "/")) and not any((at / x).exists() for at in folders)] == []


@pytest.mark.parametrize(("has_shared", "outcome"), [(True, "1 failed, 1 skipped"), (False, "2 skipped")])
def test_a_skipped_test_on_real_dumps_fails_where_the_shared_folder_exists(tmp_path, has_shared, outcome):
    checkout = tmp_path / "checkout"
    (checkout / "tests/support").mkdir(parents=True)
    for file in ("pyproject.toml", "tests/conftest.py", "tests/support/shared.py"):
        shutil.copy(ROOT / file, checkout / file)
    (checkout / "tests/test_it.py").write_text(
        "import pytest\n"
        "from tests.support.shared import real_dumps\n"
        "@pytest.mark.real_dumps\n"
        "def test_on_dumps(): real_dumps('renamed')\n"
        "def test_other(): pytest.skip('for another reason')\n"
    )
    if has_shared:
        (tmp_path / "shared").mkdir()
    result = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=checkout, capture_output=True, text=True)
    assert (result.stdout.splitlines()[-1].split(" in ")[0], result.returncode) == (outcome, int(has_shared))


@pytest.mark.parametrize("sources_without_it", [0, 1, 2])
def test_torch_is_installed_as_a_cpu_build_wherever_one_can_be_had(tmp_path, sources_without_it):
    python, calls = tmp_path / "python", tmp_path / "calls"
    python.write_text(f'#!/bin/sh\necho "$*" >> {calls}\n[ "$(wc -l < {calls})" -gt {sources_without_it} ]\n')
    python.chmod(0o755)
    subprocess.run([ROOT / "scripts/install-torch", python, "torch==2.13.0"], check=True, capture_output=True)
    asked = [(line.split()[-1], "/whl/cpu" in line) for line in calls.read_text().splitlines()]
    in_order = [("torch==2.13.0+cpu", False), ("torch==2.13.0", True), ("torch==2.13.0", False)]
    assert asked == in_order[: sources_without_it + 1]
