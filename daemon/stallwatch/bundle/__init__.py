"""Brings the hook to a job whose Python environment does not have stallwatch.

The folder `path/` goes on the job's PYTHONPATH. It holds only a loader, and the metadata that makes torch call it, so
it hides none of the job's packages and leaves `sitecustomize` alone. `stallwatch run` uses the folder where it is
installed. The image has a copy of it, with the package and its libraries inside. An agent can put such a copy beside
its socket, so that a container gets both with one mount.
"""

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from stallwatch.bundle.path._stallwatch_loader import COPIES, FOLDERS_VARIABLE, LIBRARIES

LOADER_FOLDER = Path(__file__).absolute().with_name("path")
_PACKAGE = LOADER_FOLDER.parents[1]


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What to change in a job's environment, so that it finds this installation's hook."""
    changes = {"PYTHONPATH": os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(LOADER_FOLDER)]))}
    folders = dict.fromkeys(folder.parents[name.count(".")] for name, folder in _library_folders().items())
    if list(folders) != [_PACKAGE.parent]:
        changes[FOLDERS_VARIABLE] = os.pathsep.join(map(str, folders))
    return changes


def job_python() -> str:
    """The Python in which to try a job: our own if it has torch, or else, as under pipx, the one on the PATH."""
    on_path = shutil.which("python") or shutil.which("python3")
    return on_path if on_path and not find_spec("torch") else sys.executable


def copy_to(target: Path) -> None:
    """Makes a folder for PYTHONPATH that needs nothing of this installation."""
    compiled = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(LOADER_FOLDER, target, ignore=compiled, dirs_exist_ok=True)
    for name, folder in {"stallwatch": _PACKAGE, **_library_folders()}.items():
        shutil.copytree(folder, target.joinpath(COPIES, *name.split(".")), ignore=compiled)


def share_in(folder: Path) -> None:
    """Puts a copy into a folder from which running jobs may be importing an earlier one.

    Each version of the package gets a folder of its own, which stays. A link names the latest, and a job follows it
    only once.
    """
    with tempfile.TemporaryDirectory(dir=folder, prefix=".draft-") as temporary:
        copy_to(draft := Path(temporary, "hook"))
        digest = hashlib.sha256()
        for path in sorted(draft.rglob("*")):
            path.chmod(0o755 if path.is_dir() else 0o644)
            digest.update(bytes(path.relative_to(draft)) + (path.read_bytes() if path.is_file() else b""))
        version = f"{COPIES}-{digest.hexdigest()[:12]}"
        (draft / COPIES).rename(Path(temporary, version) if (folder / version).exists() else folder / version)
        Path(temporary, COPIES).symlink_to(version)
        Path(temporary, COPIES).replace(folder / COPIES)
        # In order of name, so that the metadata, which makes torch call the loader, comes last.
        for path in sorted(draft.rglob("*")):
            target = folder / path.relative_to(draft)
            if path.is_dir():
                target.mkdir(exist_ok=True)
                target.chmod(0o755)
            else:
                path.replace(target)


def _library_folders() -> dict[str, Path]:
    specs = {name: find_spec(name) for name in LIBRARIES}
    return {name: Path(spec.origin).absolute().parent for name, spec in specs.items() if spec and spec.origin}
