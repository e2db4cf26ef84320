"""The hook that `stallwatch run` and the image bring to a Python that has torch and nothing of ours."""

import ast
import json
import os
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest
from typer.testing import CliRunner

import stallwatch
from stallwatch import bundle
from stallwatch.bundle.path import _stallwatch_loader as loader
from stallwatch.cli.app import app
from stallwatch.model.spelling import parse_switch
from stallwatch.service.doctor.node import check_torch
from tests.scenarios import harness

ROOT = Path(__file__).parents[2]
# What torch does at the end of its import.
AUTOLOAD = """
from importlib.metadata import entry_points
for each in entry_points(group="torch.backends"):
    each.load()()
"""
MISMATCH = """
import json, logging, sys
import stallwatch  # before torch, as a sorter of imports would have it
logging.basicConfig(level=logging.DEBUG)
import torch, torch.distributed as dist
dist.init_process_group("gloo")
with stallwatch.pause("start", minutes=1):
    dist.all_reduce(torch.ones(1))
import google.protobuf, sitecustomize
from importlib.util import find_spec
ours = [x.__file__ for name, x in list(sys.modules.items()) if "stallwatch" in name and getattr(x, "__file__", "")]
if dist.get_rank() == 0:
    compiled = [file for file in ours if not file.endswith(".py")]
    print(json.dumps([google.protobuf.OWNER, sitecustomize.OWNER, find_spec("grpclib"), compiled]), flush=True)
    dist.barrier()
dist.all_reduce(torch.ones(1))
"""


class JobsPython:
    """An empty virtual environment."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.program, self.packages = folder / "bin/python", next(folder.glob("lib/*/site-packages"))

    def add(self, files):
        for name, text in files.items():
            (self.packages / name).parent.mkdir(parents=True, exist_ok=True)
            (self.packages / name).write_text(text)

    def run(self, code, **variables):
        env = {**bundle.variables({}), **variables}
        done = subprocess.run([self.program, "-c", code], env=env, cwd=self.packages, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done


@pytest.fixture
def python(tmp_path):
    return JobsPython(tmp_path / "venv")


@pytest.mark.slow
@pytest.mark.parametrize("brought_by", ["run", "image"])
def test_a_job_without_stallwatch_is_diagnosed_and_keeps_its_own_packages(tmp_path, python, brought_by):
    for name in ("torch", "torchgen", "typing_extensions.py"):
        (python.packages / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    python.add({"google/protobuf/__init__.py": "OWNER = 'job'", "sitecustomize.py": "OWNER = 'job'"})
    (tmp_path / "train.py").write_text(MISMATCH)
    path = '"${PYTHONPATH##*:}"'  # only what `run` has added, as the tests may run with the checkout on the path
    if brought_by == "image":
        subprocess.run([sys.executable, ROOT / "deploy/image/bundle_hook.py", tmp_path / "hook"], check=True)
        path = f"{tmp_path / 'hook'} {loader.FOLDERS_VARIABLE}="
    ranks = f"for rank in 0 1; do RANK=$rank PYTHONPATH={path} {python.program} train.py & done; wait"
    env = harness.environment(WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=harness.free_port())
    env["PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"] = "upb"
    with harness.start_run(tmp_path, ["sh", "-c", ranks], "--on-incident", "abort", env=env, cwd=tmp_path) as run:
        run.wait()
    assert [x["cause"] for x in run.incidents()] == ["mismatch"], run.stderr
    assert json.loads(run.printed) == ["job", "job", None, []]
    assert "hpack" not in run.stderr


def as_under_pipx(python, monkeypatch):
    """Our own Python has no torch, and the job's is on the PATH."""
    monkeypatch.setattr(bundle, "find_spec", lambda name: None if name == "torch" else find_spec(name))
    monkeypatch.setenv("PATH", str(Path(python.program).parent))
    monkeypatch.delenv("PYTHONPATH", raising=False)


def test_the_demo_looks_for_torch_in_the_jobs_python(python, monkeypatch):
    as_under_pipx(python, monkeypatch)
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 2
    assert f"the demo needs torch, which {python.program} lacks" in result.output


@pytest.mark.slow
def test_doctor_tries_the_jobs_python_if_its_own_has_no_torch(python, monkeypatch):
    for name in ("torch", "torchgen", "typing_extensions.py"):
        (python.packages / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    as_under_pipx(python, monkeypatch)
    hook, recorder = check_torch()
    assert (hook.ok, recorder.ok) == (True, True)
    assert f"tried in {python.program}" in hook.detail


@pytest.mark.parametrize("is_installed", [False, True])
def test_the_jobs_own_stallwatch_wins_and_is_started_once(python, is_installed):
    python.add({"own/stallwatch/__init__.py": "def _autoload(): print('own')", "own.pth": "own"})
    if is_installed:
        about = {"METADATA": "Name: stallwatch", "entry_points.txt": "[torch.backends]\nsw = stallwatch:_autoload"}
        python.add({f"own/stallwatch-9.dist-info/{name}": text for name, text in about.items()})
    assert python.run(AUTOLOAD, STALLWATCH="1").stdout == "own\n"


def test_a_folder_that_is_only_named_stallwatch_is_not_the_jobs_own(python):
    python.add({"stallwatch/README.md": ""})
    assert python.run("import stallwatch; print(stallwatch.__file__)").stdout == f"{stallwatch.__file__}\n"


@pytest.mark.parametrize(
    ("value", "loads"), [("", False), (" Off ", False), ("0", False), ("TRUE", True), ("ture", True)]
)
def test_the_package_judges_every_value_that_is_not_off(python, value, loads):
    done = python.run(f"{AUTOLOAD}import sys; print('stallwatch' in sys.modules)", STALLWATCH=value)
    assert done.stdout == f"{loads}\n"
    assert not any(parse_switch(word) for word in loader.OFF if word)


def test_a_hook_that_cannot_load_says_so_and_raises_nothing(python):
    done = python.run(f"import sys; sys.version_info = (3, 9)\n{AUTOLOAD}", STALLWATCH="1")
    assert "\nstallwatch: this process is not watched" in done.stderr and "needs Python 3.10" in done.stderr


def test_the_path_keeps_the_jobs_folders_first_and_gains_no_empty_one():
    assert bundle.variables({"PYTHONPATH": "a:b"})["PYTHONPATH"] == f"a:b:{bundle.LOADER_FOLDER}"
    assert bundle.variables({"PYTHONPATH": ""})["PYTHONPATH"] == str(bundle.LOADER_FOLDER)


@pytest.mark.slow
def test_the_copy_is_source_that_the_oldest_python_can_parse(tmp_path):
    """It fails when a new release of a library uses newer syntax. Then pyproject.toml must exclude that release."""
    bundle.copy_to(tmp_path)
    assert set(os.listdir(tmp_path / loader.COPIES)) == {"stallwatch", *(x.split(".")[0] for x in loader.LIBRARIES)}
    assert not list(tmp_path.rglob("*.so"))
    for file in tmp_path.rglob("*.py"):
        ast.parse(file.read_bytes(), file, feature_version=(3, 10))


def test_a_job_keeps_the_shared_hook_that_it_began_with_when_the_agent_is_upgraded(tmp_path, python, monkeypatch):
    def copy_newer(target):
        copy_to(target)
        (target / loader.COPIES / "stallwatch/model/text.py").write_text("IS_NEWER = True")

    (folder := tmp_path / "python311.zip").mkdir()  # as the chart mounts it
    umask, copy_to = os.umask(0o077), bundle.copy_to
    try:
        bundle.share_in(folder)
        bundle.share_in(folder)
    finally:
        os.umask(umask)
    assert len(list(folder.glob(f"{loader.COPIES}-*"))) == 1
    assert all(path.stat().st_mode & 0o004 for path in folder.rglob("*"))

    code = "import stallwatch; print(flush=True); input(); from stallwatch.model import text"
    code += "; print(hasattr(text, 'IS_NEWER'))"
    options = {"env": {"PYTHONPATH": str(folder)}, "cwd": python.packages, "text": True, "stdout": subprocess.PIPE}
    with subprocess.Popen([python.program, "-c", code], stdin=subprocess.PIPE, **options) as running:
        running.stdout.readline()
        monkeypatch.setattr(bundle, "copy_to", copy_newer)
        bundle.share_in(folder)
        assert running.communicate("\n")[0].strip() == "False"
    assert subprocess.run([python.program, "-c", code], input="\n", **options).stdout.strip() == "True"
