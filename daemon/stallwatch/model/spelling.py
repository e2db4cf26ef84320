"""Reads durations and switches as people type them.

The hook and the settings share these functions, so a value means the same in a job as in a YAML file or a flag.
"""

import math
import re

_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")
_UNITS = {
    0.001: ("ms", "msec", "millisecond", "milliseconds"),
    1.0: ("s", "sec", "secs", "second", "seconds"),
    60.0: ("m", "min", "mins", "minute", "minutes"),
    3600.0: ("h", "hr", "hrs", "hour", "hours"),
    86400.0: ("d", "day", "days"),
}
_SECONDS_PER_UNIT = {name: seconds for seconds, names in _UNITS.items() for name in names}
_PART = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)")
_MAX_LENGTH = 64


def parse_switch(text: str) -> bool:
    """Reads on or off, in any of the usual words and any letter case. Raises ValueError."""
    word = text.strip().lower()
    if word not in _ON + _OFF:
        raise ValueError(f"expected {', '.join(_ON)}, or {', '.join(_OFF)}")
    return word in _ON


def is_on(text: str | None) -> bool:
    """Whether the text turns something on. One that cannot be read does not."""
    return (text or "").strip().lower() in _ON


def parse_duration(text: str) -> float:
    """Reads a duration such as 90, 90s, 25m, 1.5h, 7d or 1h30m, and returns seconds. Raises ValueError."""
    text = text.strip().lower()
    try:
        seconds = float(text)
    except ValueError:
        seconds = _sum_of_parts(text)
    if not math.isfinite(seconds):
        raise ValueError("expected a duration, such as 90, 90s, 25m, 1.5h or 7d")
    return seconds


def _sum_of_parts(text: str) -> float:
    """NaN if the text is not a list of numbers with units."""
    if not text or len(text) > _MAX_LENGTH or _PART.sub("", text):
        return math.nan
    return sum(float(number) * _SECONDS_PER_UNIT.get(unit, math.nan) for number, unit in _PART.findall(text))
