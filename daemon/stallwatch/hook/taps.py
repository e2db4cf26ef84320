"""A tap is a wrapper that tells the hook about each call of one of torch.distributed's private helpers.

Only helpers that return at once are tapped, and never a collective.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from stallwatch.hook import problems

Listener = Callable[[FrameType, tuple[Any, ...], Any], None]
"""It is given the helper's caller, its positional arguments and its result."""


def tap(module: Any, name: str, listener: Listener) -> bool:
    """Wraps `module.name`, so that the listener is called after it. Returns whether the helper exists."""
    original = getattr(module, name, None)
    if original is None:
        return False
    is_compiling = sys.modules["torch"].compiler.is_compiling

    @functools.wraps(original)
    def tapped(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        if not is_compiling():
            try:
                listener(sys._getframe(1), arguments, result)
            except Exception as error:
                problems.report_failure(f"following {name}", error)
        return result

    setattr(module, name, tapped)
    return True
