"""Formats a lint report as terminal text, JSON or SARIF."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from urllib.parse import quote

from stallwatch.lint.findings import RULES, Finding, Report
from stallwatch.model.text import counted


def printable(text: str) -> str:
    """Escapes control characters. Source lines and file names may contain them, and a terminal would act on them."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def as_text(report: Report) -> str:
    lines = []
    for finding in report.findings:
        lines.append(f"{finding.file}:{finding.line}:{finding.column}: {finding.rule}: {finding.message}")
        lines.append(f"    condition  {finding.condition}")
        for position, hop in enumerate(finding.path):
            lines.append(f"    {'' if position else 'path':<9}  line {hop.line} in {hop.function}: {hop.code}")
        lines += [f"    fix        {finding.fix}", ""]
    total = f"{counted(len(report.findings), 'finding')} in {counted(report.files, 'file')}"
    if report.suppressed:
        total += f", {report.suppressed:,} suppressed"
    if report.unreadable:
        total += f"; {counted(len(report.unreadable), 'path')} could not be read"
    return "\n".join(map(printable, [*lines, total]))


def as_json(report: Report) -> str:
    return json.dumps({"format": 1, **asdict(report)}, indent=2)


def as_sarif(report: Report) -> str:
    rules = [{"id": rule.id, "shortDescription": {"text": rule.title}, "help": {"text": rule.fix}} for rule in RULES]
    problems = [
        {"level": "error", "message": {"text": entry.reason}, "locations": [_location(entry.file)]}
        for entry in report.unreadable
    ]
    run = {
        "tool": {"driver": {"name": "stallwatch", "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "invocations": [{"executionSuccessful": not problems, "toolExecutionNotifications": problems}],
        "results": [_result(finding) for finding in report.findings],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)


def _result(finding: Finding) -> dict[str, object]:
    guard = _location(finding.file, startLine=finding.line, startColumn=finding.column)
    steps = [(finding.line, finding.condition), *((hop.line, hop.code) for hop in finding.path)]
    flow = [
        {"location": {**_location(finding.file, startLine=line), "message": {"text": code}}} for line, code in steps
    ]
    return {
        "ruleId": finding.rule,
        "level": "warning",
        "message": {"text": f"{finding.message}. {finding.fix}"},
        "locations": [guard],
        "codeFlows": [{"threadFlows": [{"locations": flow}]}],
    }


def _location(file: str, **region: int) -> dict[str, object]:
    path = Path(file)
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, **({"region": region} if region else {})}}
