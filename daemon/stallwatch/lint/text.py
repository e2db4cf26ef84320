"""Lints source text that is already in memory. The diagnosis uses it on the files that a job's ranks have sent."""

from stallwatch.lint.analysis import analyse
from stallwatch.lint.findings import Finding
from stallwatch.lint.source import Source, SourceError


def lint_text(text: str) -> tuple[Finding, ...]:
    """Text that does not parse has no findings."""
    try:
        return analyse(Source("", text)).findings
    except SourceError:
        return ()
