"""The kinds of value that settings have. Each reads a value as people type it, wherever it was set."""

import unicodedata
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from stallwatch.model.spelling import parse_duration

_DAY_S = 86400.0


def _refuse_boolean(value: object) -> object:
    """Pydantic would accept True and False as 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _read_seconds(value: object) -> object:
    return parse_duration(value) if isinstance(value, str) else _refuse_boolean(value)


def _read_days(value: object) -> object:
    if not isinstance(value, str):
        return _refuse_boolean(value)
    try:
        return float(value)
    except ValueError:
        return parse_duration(value) / _DAY_S


def _refuse_control_characters(text: str) -> str:
    if any(unicodedata.category(char) in ("Cc", "Cs") for char in text):  # Cs stands for a byte that is not UTF-8
        raise ValueError("expected UTF-8 text without control characters")
    return text


def expand_home(path: Path) -> Path:
    """Replaces a leading `~` or `~user`, which no shell has done in a file or after `--flag=`. Raises ValueError."""
    if "\0" in str(path):
        raise ValueError("a path cannot hold a NUL character")
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError("expected ~ to name a user who has a home folder here, or else a full path") from None


ANY_CASE = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)
SECONDS, DAYS = BeforeValidator(_read_seconds), BeforeValidator(_read_days)

Seconds = Annotated[float, SECONDS]
Days = Annotated[float, DAYS]
Number = Annotated[float, BeforeValidator(_refuse_boolean)]
Name = Annotated[str, AfterValidator(_refuse_control_characters)]  # it ends up in labels, logs and terminals
Location = Annotated[Path, AfterValidator(expand_home)]
