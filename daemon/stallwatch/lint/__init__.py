"""A static check for collectives that only some ranks will reach. The code is parsed, never imported or run.

Each file is analysed alone, in these steps:

1. `source` parses it, and `scopes` lists its functions and classes.

2. `statements`, `expressions` and `calls` walk each function. For each expression they work out a `values.Value`, which
says whether it can differ between ranks. They reduce the function to its collectives, branches and loops, as described
in `flow`.

3. A condition that can differ between ranks is called a guard. `divergence` compares the collectives on the two sides
of each guard.

4. `analysis` drops the differences that other code makes up for, and turns the rest into findings.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from stallwatch.lint.analysis import analyse
from stallwatch.lint.findings import RULES, Finding, Hop, Report, Rule, Unreadable
from stallwatch.lint.output import as_json, as_sarif, as_text, printable
from stallwatch.lint.source import SourceError, python_files, read

__all__ = [
    "RULES",
    "Finding",
    "Hop",
    "Report",
    "Rule",
    "Unreadable",
    "as_json",
    "as_sarif",
    "as_text",
    "lint_paths",
    "printable",
]


def lint_paths(paths: Iterable[str | os.PathLike[str]]) -> Report:
    """Lints files and folders. A path that cannot be read is listed in the report, and does not stop the others."""
    reports = [
        _lint_file(entry) if isinstance(entry, Path) else Report(unreadable=(entry,)) for entry in python_files(paths)
    ]
    return Report(
        findings=tuple(finding for report in reports for finding in report.findings),
        unreadable=tuple(entry for report in reports for entry in report.unreadable),
        files=sum(report.files for report in reports),
        lines=sum(report.lines for report in reports),
        suppressed=sum(report.suppressed for report in reports),
    )


def _lint_file(path: Path) -> Report:
    try:
        return analyse(read(path))
    except SourceError as error:
        return Report(unreadable=(Unreadable(str(path), str(error)),))
