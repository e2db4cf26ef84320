"""The generated reference pages are up to date and complete."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from stallwatch.settings.load import keys, variable_name
from tests.release.released import frozen

ROOT = Path(__file__).parents[2]
PAGES = ROOT / "docs/reference"
NOT_OURS = {"STALLWATCH_SERVICE_HOST"}  # Kubernetes sets it, and a comment mentions it


def check(root):
    command = [sys.executable, root / "scripts/generate-reference", "--check"]
    return subprocess.run(command, capture_output=True, text=True)


def found_in_source(pattern):
    return {name for file in (ROOT / "daemon").rglob("*.py") for name in re.findall(pattern, file.read_text())}


def documented_metrics():
    """The type and the labels of each metric, by the process that serves it and its name without `_total`."""
    sections = {"the agent": ["agent"], "the coordinator": ["coordinator"], "both": ["agent", "coordinator"]}
    page, metrics = (PAGES / "metrics.md").read_text(), {}
    for title, processes in sections.items():
        section = page.partition(f"## Served by {title}\n")[2].partition("\n## ")[0]
        for name, kind, labels in re.findall(r"(?m)^\| `(\w+)` \| (\w+) \|(.*?)\|", section):
            for process in processes:
                metrics[process, name.removesuffix("_total")] = kind, re.findall(r"\w+", labels)
    return metrics


def test_the_pages_are_up_to_date():
    result = check(ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_check_names_a_stale_page_and_does_not_rewrite_it(tmp_path):
    for folder in ("scripts", "docs/reference"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    page = tmp_path / "docs/reference/metrics.md"
    page.write_text("old")
    result = check(tmp_path)
    assert result.returncode == 1
    assert "docs/reference/metrics.md is out of date: run scripts/generate-reference" in result.stdout
    assert page.read_text() == "old"


def test_every_variable_is_documented():
    variables = found_in_source(r"\bSTALLWATCH(?:_[A-Z0-9]+)*\b") - NOT_OURS
    assert "STALLWATCH_JOB" in variables
    variables |= set(map(variable_name, keys()))
    documented = set(re.findall(r"`(STALLWATCH\w*)`", (PAGES / "settings.md").read_text()))
    assert variables - documented == set()


def test_every_released_metric_is_documented_with_its_process_type_and_labels():
    facts = set()
    for (process, name), (kind, labels) in documented_metrics().items():
        samples = {"counter": ["_total"], "histogram": ["_bucket", "_count", "_sum"]}.get(kind, [""])
        for role in (process, "agent alone"):
            facts.add(f"{role}: {name} is a {kind}")
            facts.update(f"{role}: {name}{end} has the label {label}" for end in samples for label in labels)
            facts.update([f"{role}: {name}_bucket has the label le"] * (kind == "histogram"))
    assert set(frozen("live_surface")["metrics"]) - facts == set()


def test_every_metric_that_the_source_or_the_page_names_has_a_row():
    """Catches a metric that is built only in a state which the script's idle processes never reach."""
    names = found_in_source(r'MetricFamily\(\s*"(stallwatch_\w+)"')
    assert "stallwatch_task_up" in names
    names |= set(re.findall(r"\bstallwatch_\w+\b(?!\*)", (PAGES / "metrics.md").read_text()))
    assert {name.removesuffix("_total") for name in names} - {name for _, name in documented_metrics()} == set()
