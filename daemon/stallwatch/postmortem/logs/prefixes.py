"""Splits a line of a log into its messages, and reads who wrote each and when from the prefixes before it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from stallwatch.model.collectives import UNKNOWN

# Colour codes, also as they look once a pager, syslog or a clipboard has replaced or dropped the escape character.
_COLOUR = re.compile(r"(?:\x1b|\^\[|#033|\\x1b|\\u001b)\[[0-9;?]{0,20}[A-Za-z]|\[[0-9;]{1,12}m|[\0\ufeff]")
_LABEL = re.compile(
    r" {0,8}(?:> )?(?:"
    r"(?P<task>\d{1,6}):(?: |$)"  # srun -l
    r"|\[pod/(?P<pod>[^/\]\s]{1,253})/[^\]\s]{1,63}\] ?"  # kubectl logs --prefix
    r"|\((?P<ray>[^()]{0,100}pid=\d{1,8}(?:, ip=(?P<ip>[\w.:]{1,45}))?)\) ?"
    r"|\[\d{1,6},(?P<mpi>\d{1,6})\]<std(?:out|err)>:"  # mpirun --tag-output
    r"|(?![\w.-]*(?:Error|Exception):)(?P<host>(?=[\w.-]*\d|[a-z][\w.-]*: \[)[A-Za-z0-9][\w.-]{0,100}):(?: |$)"  # pdsh
    r")"
)
_STAMP = re.compile(r" {0,8}\d{4}-\d\d-\d\dT[\d:.,]{8,20}(?:Z|[+-][\d:]{4,5})? (?:std(?:out|err) [FP] )?")
# torchrun --tee puts [default3]: before a line, with the local rank. Torch itself puts [rank11]: after that.
_TAGS = re.compile(r"(?:\[[a-z_]{1,20}\d{1,7}\]: ?){1,4}")
_TAG = re.compile(r"\[([a-z_]+)(\d+)\]:")
_MESSAGE_START = re.compile(
    r"(?<!\]:)(?:\[[a-z_]{1,20}\d{1,7}\]:){1,4}|(?<!\]:)\[[EWIF](?:\d{3,4} \d\d:| \w{1,40}\.cpp:)"
)
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_DAYS_BEFORE = (0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334)
# The fraction of a second is left out. In torch's C++ lines it comes from another clock than the seconds do.
_CLOCK = r"(\d\d):(\d\d):(\d\d)"
_TIMES = (
    re.compile(rf"\b[EWIF](1[0-2]|0?[1-9])([0-3]\d) {_CLOCK}"),
    re.compile(rf"\d{{4}}[-/](1[0-2]|0[1-9])[-/]([0-3]\d)[ T_]{_CLOCK}"),
    re.compile(rf"({'|'.join(_MONTHS)}) {{1,2}}(\d\d?) {_CLOCK}"),
)


class Message(NamedTuple):
    """What one process wrote on a line."""

    text: str  # with its prefixes
    body: str
    label: str
    host: str
    rank: int
    local_rank: int
    is_uncaught: bool  # it has the prefix that torch gives to each line of an exception that ends the rank


def without_colours(line: str) -> str:
    return _COLOUR.sub("", line).replace("\xa0", " ")


def messages(line: str) -> Iterator[Message]:
    """There may be several, as ranks write at the same time, and after a progress bar that has not ended its line."""
    line = without_colours(line).rstrip()
    label = host = ""
    for drawn in line.split("\r"):
        stamp = _STAMP.match(drawn)
        at = stamp.end() if stamp else 0
        if found := _LABEL.match(drawn, at):
            label, host = found[found.lastgroup or 0], found["pod"] or found["ip"] or found["host"] or ""
            stamp = _STAMP.match(drawn, found.end())
            at = (stamp or found).end()
        starts = [at, *(x.start() for x in _MESSAGE_START.finditer(drawn, at + 1))]
        for start, end in zip(starts, [*starts[1:], len(drawn)], strict=True):
            tags = _TAGS.match(drawn, start, end)
            rank = local_rank = UNKNOWN
            for name, number in _TAG.findall(tags[0]) if tags else ():
                if name == "rank":
                    rank = int(number)
                else:
                    local_rank = int(number)
            body = drawn[tags.end() if tags else start : end]
            is_uncaught = bool(tags and rank != UNKNOWN and tags[0].endswith(" "))
            yield Message(drawn[:at] + drawn[start:end], body, label, host, rank, local_rank, is_uncaught)


def time_in(text: str) -> float | None:
    """The time near the start of a text, in seconds since the start of the year. Torch's own stamp is preferred."""
    for pattern in _TIMES:
        if found := pattern.search(text, 0, 200):
            month = _MONTHS.index(found[1]) if found[1] in _MONTHS else int(found[1]) - 1
            day, hour, minute, second = map(int, found.groups()[1:])
            return float((((_DAYS_BEFORE[month] + day) * 24 + hour) * 60 + minute) * 60 + second)
    return None
