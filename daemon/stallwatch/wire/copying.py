"""Copies frozen values quickly. `dataclasses.replace` would take most of the time to read a large job's evidence."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def copier(kind: type[T], *changed: str) -> Callable[..., T]:
    """A function that takes a value of a frozen class with slots, and then a new value for each of these fields."""
    slots: tuple[str, ...] = vars(kind)["__slots__"]
    # As in codec.py: fill a class of the same layout that is not frozen. The source comes from our classes alone.
    scope: dict[str, Any] = {"kind": kind, "Thawed": type("Thawed", (), {"__slots__": slots})}
    fill = [f"new.{name} = {name if name in changed else f'old.{name}'}" for name in slots]
    lines = [f"def copy(old, {', '.join(changed)}):", "new = Thawed()", *fill, "new.__class__ = kind", "return new"]
    exec("\n    ".join(lines), scope)
    copy: Callable[..., T] = scope["copy"]
    return copy
