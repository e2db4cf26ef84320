"""Loads the hook in a Python environment that does not have stallwatch. Torch calls `load` as it is imported.

If the job has a stallwatch of its own, that one is used. Otherwise ours is imported from where it lies, and its
libraries are imported under a private name. So the job never sees our protobuf, and the hook never sees the job's.
Only Python source is loaded, because compiled modules fit one version of Python and one kind of processor.

This file runs on any Python that the job starts, so it uses only the standard library and old syntax.
"""

from __future__ import annotations

import builtins
import contextlib
import logging
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

LIBRARIES = ("google.protobuf", "grpclib", "h2", "hpack", "hyperframe", "multidict")
COPIES = "stallwatch-libraries"  # a folder beside this file, if the package and its libraries were copied with it
FOLDERS_VARIABLE = "_STALLWATCH_LIBRARIES"  # where the libraries are, if they are not beside the package
OFF = ("", "0", "false", "no", "off")

_PRIVATE = "_stallwatch_libraries"
_TOP_NAMES = {name.partition(".")[0] for name in LIBRARIES}
_HERE = os.path.dirname(os.path.abspath(__file__))
_OLDEST_PYTHON = (3, 10)


def load() -> None:
    """The job's `import torch` would fail if this raised."""
    if os.environ.get("STALLWATCH", "").strip().lower() in OFF:
        return
    try:
        import stallwatch

        if isinstance(stallwatch.__loader__, _Loader) or not _is_installed():  # else torch calls it too
            stallwatch._autoload()
    except Exception as error:
        with contextlib.suppress(OSError):
            os.write(2, f"\nstallwatch: this process is not watched: cannot load the hook: {error!r}\n".encode())


def _is_installed() -> bool:
    from importlib import metadata

    return any(True for _ in metadata.distributions(name="stallwatch"))


def import_package() -> None:
    """Puts the real package into `sys.modules`, in place of the stand-in that calls this."""
    spec = _find_jobs_own() or _prepare_ours()
    assert spec.loader is not None
    sys.modules["stallwatch"] = package = module_from_spec(spec)
    spec.loader.exec_module(package)


def _find_jobs_own() -> ModuleSpec | None:
    # There can be two folders like this one: `stallwatch run` may be used in a pod that has the image's copy.
    path = [folder for folder in sys.path if not os.path.exists(os.path.join(folder, os.path.basename(__file__)))]
    finder: Any
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec"):
            spec: ModuleSpec | None = finder.find_spec("stallwatch", path if finder is PathFinder else None)
            # A folder that is only named stallwatch, such as a clone, has no origin.
            if spec and spec.origin and not spec.origin.startswith(_HERE + os.sep):
                return spec
    return None


def _prepare_ours() -> ModuleSpec:
    if sys.version_info < _OLDEST_PYTHON:
        raise ImportError(f"stallwatch needs Python 3.10 or newer, and this is {sys.version.split()[0]}")
    home = os.path.join(_HERE, COPIES)
    folders = [home]
    if not os.path.isdir(home):
        home = os.path.normpath(os.path.join(_HERE, "../../.."))
        folders = [*filter(None, os.environ.get(FOLDERS_VARIABLE, "").split(os.pathsep)), home]
    spec = _find_source("stallwatch", [home])
    _add_module(_PRIVATE, __path__=folders)
    _add_module(f"{_PRIVATE}.google", __path__=[os.path.join(folder, "google") for folder in folders])
    # protobuf's own version of this module would look for the job's compiled protobuf, and obey the job's variables.
    _add_module(
        f"{_PRIVATE}.google.protobuf.internal.api_implementation",
        Type=lambda: "python",
        IsPythonDefaultSerializationDeterministic=lambda: False,
        _c_module=None,
    )
    logger = logging.getLogger(_PRIVATE)  # the libraries must not write to the job's log
    logger.propagate = False
    logger.addHandler(logging.NullHandler())
    sys.meta_path.insert(0, _Finder())
    return spec


def _add_module(name: str, **attributes: object) -> None:
    sys.modules[name] = module = module_from_spec(ModuleSpec(name, None))
    vars(module).update(attributes)


def _find_source(name: str, path: Sequence[str] | None) -> ModuleSpec:
    spec = PathFinder.find_spec(name, path)
    if spec is None or not (spec.origin or "").endswith(".py"):
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    spec.loader = _Loader(name, str(spec.origin))
    return spec


class _Finder:
    """Finds the modules inside our package and its libraries, and no others."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        return _find_source(name, path) if name.startswith(("stallwatch.", f"{_PRIVATE}.")) else None


class _Loader(SourceFileLoader):
    """Gives a module its own `__import__`, which is what its import statements call."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = _BUILTINS
        super().exec_module(module)


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    top = name.partition(".")[0]
    if not level and top in _TOP_NAMES:
        module = __import__(f"{_PRIVATE}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{_PRIVATE}.{top}"]
    if not level and name == "typing" and not all(hasattr(__import__(name), each) for each in fromlist or ()):
        # The libraries were installed for stallwatch's Python, which may be newer. Torch depends on this backport.
        name = "typing_extensions"
    return __import__(name, globals, locals, fromlist, level)


_BUILTINS = {**vars(builtins), "__import__": _import}
