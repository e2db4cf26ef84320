"""Names the rank, the line and the cause of a distributed PyTorch hang.

Torch imports this module in every process of the environment, so it imports nothing until it is needed.
"""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stallwatch.checks import *  # noqa: F403
    from stallwatch.hook.pause import pause as pause

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name == "pause":
        return import_module("stallwatch.hook.pause").pause
    if not name.startswith("_") and not os.path.isdir(os.path.join(os.path.dirname(__file__), name)):
        checks = import_module("stallwatch.checks")
        if name in checks.__all__:
            return getattr(checks, name)
    raise AttributeError(f"module 'stallwatch' has no attribute {name!r}")


def _autoload() -> None:
    """Torch calls this at the end of its import, which would fail for the user if this raised."""
    if not os.environ.get("STALLWATCH"):
        return
    try:
        from stallwatch.hook.startup import start

        start()
    except Exception as error:
        import contextlib
        import sys

        with contextlib.suppress(Exception):
            print(f"stallwatch: the hook is off: {error!r}", file=sys.stderr)
