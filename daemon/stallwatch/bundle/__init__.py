"""Brings the hook to a job whose Python environment does not have stallwatch.

The folder `path/` goes on the job's PYTHONPATH. It holds only a loader, and the metadata that makes torch call it, so
it hides none of the job's packages and leaves `sitecustomize` alone. `stallwatch run` uses the folder where it is
installed. The image has a copy of it, with the package and its libraries inside.
"""

import os
import shutil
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


def copy_to(target: Path) -> None:
    """Makes a folder for PYTHONPATH that needs nothing of this installation."""
    compiled = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(LOADER_FOLDER, target, ignore=compiled, dirs_exist_ok=True)
    for name, folder in {"stallwatch": _PACKAGE, **_library_folders()}.items():
        shutil.copytree(folder, target.joinpath(COPIES, *name.split(".")), ignore=compiled)


def _library_folders() -> dict[str, Path]:
    specs = {name: find_spec(name) for name in LIBRARIES}
    return {name: Path(spec.origin).absolute().parent for name, spec in specs.items() if spec and spec.origin}
