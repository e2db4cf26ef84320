"""Values as short, safe text. The templates use these as filters."""

import re
from collections.abc import Iterable

from markupsafe import Markup

from stallwatch.model.collectives import SEND, UNKNOWN, Call, Entry, numbered
from stallwatch.model.incident import timestamp
from stallwatch.model.text import duration, printable

MAX_NAMES = 4
MAX_MESSAGE_LINES = 30

_PACKAGES = re.compile(r"/(?:site|dist)-packages/")


def clip(value: object, limit: int = 120) -> str:
    """A value as printable text of at most `limit` characters and an ellipsis. Escaping comes before cutting."""
    text = str(value)
    shown = printable(text[: limit + 1], limit + 1)
    return shown[:limit] + "…" if len(shown) > limit else shown


def path(file: str, limit: int = 160) -> str:
    """A file's path, shortened: the part below site-packages, and no more than its last `limit` characters."""
    file = _PACKAGES.split(file)[-1]
    shown = printable(file[-limit - 1 :], limit + 1)
    return "…" + shown[-limit:] if len(shown) > limit else shown


def with_code(text: str) -> Markup:
    """A sentence as HTML, in which the parts between backticks are set as code."""
    parts = re.split(r"`([^`]+)`", clip(text, 2000))
    return Markup().join(Markup("<code>{}</code>").format(x) if index % 2 else x for index, x in enumerate(parts))


def message_lines(message: str) -> list[str]:
    lines = message.strip().replace("\r\n", "\n").split("\n", MAX_MESSAGE_LINES)
    shown = [clip(line.replace("\t", "    "), 600) for line in lines[:MAX_MESSAGE_LINES]]
    return [*shown, "…"] if len(lines) > MAX_MESSAGE_LINES else shown


def names(values: Iterable[str]) -> str:
    """The first few distinct values, such as 'a, b, c, d and 3 more'."""
    distinct = [value for value in dict.fromkeys(values) if value]
    text = ", ".join(clip(value, 64) for value in distinct[:MAX_NAMES])
    return f"{text} and {len(distinct) - MAX_NAMES:,} more" if len(distinct) > MAX_NAMES else text


def clock(unix_s: float) -> str:
    """Such as '2026-12-25 05:12:32.100 UTC'. It is empty for a time that is out of range."""
    try:
        return (timestamp(unix_s) or "").replace("T", " ").replace("Z", " UTC")
    except (OverflowError, OSError, ValueError):
        return ""


def brief_duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if 0 < seconds < 0.9995 else duration(seconds)


def duration_range(seconds: Iterable[float]) -> str:
    ordered = sorted(seconds)
    if not ordered or not ordered[-1] > 0:
        return ""
    return " to ".join(dict.fromkeys((duration(ordered[0]), duration(ordered[-1]))))


def transfer(operation: str, peer: int) -> str:
    direction = "to" if operation == SEND else "from"
    return f"{operation} {direction} {'an unknown rank' if peer == UNKNOWN else f'rank {peer}'}"


def call_name(call: Call) -> str:
    return transfer(call.operation, call.peer) if call.is_transfer else call.operation


def entry_name(entry: Entry, limit: int) -> str:
    """Such as 'all_reduce #51' or 'send to rank 2'. `limit` is for the name, so the position is never cut."""
    return numbered(clip(call_name(entry.call), limit), 0 if entry.call.is_transfer else entry.position)
