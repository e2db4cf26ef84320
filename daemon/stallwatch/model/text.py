"""Small helpers that turn values into text for people."""

import re
import signal
from collections.abc import Sequence


def printable(text: str, limit: int = 2000) -> str:
    """One line that is safe for a terminal or a label: control characters are escaped, and long text is cut."""
    shown = text[:limit]
    if not shown.isprintable():
        shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shown)
    return shown + "..." if len(text) > limit else shown


def escape_surrogates(text: str) -> str:
    """Valid Unicode for a file name whose bytes are not UTF-8. They are shown as Python's tracebacks show them."""
    return text.encode(errors="backslashreplace").decode()


def restore_surrogates(text: str) -> str:
    """The file name that `escape_surrogates` was given."""
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda match: chr(int(match[1], 16)), text)


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def step_time(seconds: float) -> str:
    """A duration with three digits, as a small change in it matters."""
    return (
        f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s" if seconds < 999 else duration(seconds)
    )


def sentence(text: str) -> str:
    """The text with a capital first letter."""
    return text[:1].upper() + text[1:]


def counted(number: int, noun: str) -> str:
    """Such as '1 rank' or '3 ranks'."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str], limit: int = 4) -> str:
    """Such as 'a, b and 3 more'."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def source_lines(source: str) -> list[str]:
    """The lines as Python numbers them. str.splitlines would also split at a form feed."""
    return re.split(r"\r\n|\r|\n", source.removeprefix("\ufeff"))
