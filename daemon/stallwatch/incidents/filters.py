"""Selects incidents. The command line, the API, the pages and the MCP server share these filters."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from stallwatch.incidents.rows import OPEN, Row
from stallwatch.model.spelling import parse_duration
from stallwatch.model.text import printable
from stallwatch.model.vocabulary import Cause, Reason

UNKNOWN = "unknown"  # as a team, a node or a bug, it selects the incidents that have none
MAX_LENGTH = 400


class BadFilter(ValueError):
    """A filter's value cannot be used. The message names the filter and says what it takes."""


class Filter(NamedTuple):
    """What an incident must match. An empty field matches all. Values are compared as text, never as patterns."""

    job: str = ""  # a name or an id
    namespace: str = ""
    node: str = ""  # of a culprit
    cause: str = ""  # or a reason
    team: str = ""
    bug: str = ""  # a fingerprint
    search: str = ""  # words that must all occur, in any letter case
    since: str = ""  # a duration

    @classmethod
    def parse(cls, given: Mapping[str, str | None]) -> "Filter":
        """Takes the values as a user has typed them, and ignores other keys. Raises BadFilter."""
        values = {name: given.get(name) or "" for name in cls._fields}
        for name, value in values.items():
            if len(value) > MAX_LENGTH:
                raise BadFilter(f"{name} is longer than {MAX_LENGTH} characters")
        wanted = cls(**{name: printable(value.strip(), MAX_LENGTH) for name, value in values.items()})
        wanted = wanted._replace(cause=wanted.cause.lower(), bug=wanted.bug.lower())
        if wanted.cause not in ("", *Cause, *Reason):
            raise BadFilter(
                f"cause should be one of {', '.join(Cause)}, or a reason such as {Reason.GPU_FAULT}, "
                f"not '{wanted.cause[:60]}'"
            )
        try:
            if wanted.since and parse_duration(wanted.since) < 0:
                raise ValueError("should not be negative")
        except ValueError as error:
            raise BadFilter(f"since: {error}, not '{wanted.since[:60]}'") from None
        return wanted

    @property
    def given(self) -> dict[str, str]:
        """The fields that are set, as in a URL's query."""
        return {name: value for name, value in self._asdict().items() if value}

    def apply(self, rows: Iterable[Row], now_s: float) -> list[Row]:
        """The rows that match, each as of now."""
        for test in self._tests(now_s):
            rows = filter(test, rows)
        return [row.as_of(now_s) if row.state == OPEN else row for row in rows]

    def _tests(self, now_s: float) -> Iterator[Callable[[Row], bool]]:
        if self.since:
            start_s = now_s - parse_duration(self.since)
            yield lambda row: row.at >= start_s
        if self.job:
            yield lambda row: self.job in (row.job.strip(), row.name.strip(), row.job_id)
        if self.namespace:
            yield lambda row: row.namespace == self.namespace
        if node := self.node.lower():
            yield lambda row: node in map(str.lower, row.nodes or (UNKNOWN,))
        if self.cause:
            yield lambda row: self.cause in (row.cause, row.reason)
        if self.team:
            yield lambda row: (row.team or UNKNOWN) == self.team
        if self.bug:
            yield lambda row: (row.fingerprint or UNKNOWN) == self.bug
        if words := set(self.search.lower().split()):
            yield lambda row: all(map(_searched_text(row).__contains__, words))


def _searched_text(row: Row) -> str:
    owner = f"{row.job} {row.namespace} {row.user} {row.team}"
    fault = f"{row.cause} {row.reason} {row.fingerprint} {row.place} {row.summary}"
    return f"{row.id} {owner} {fault} {' '.join(row.nodes)}".lower()
