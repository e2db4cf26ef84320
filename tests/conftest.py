"""Sorts the tests into the quick set and the rest, and keeps the tests on real dumps from being skipped unnoticed."""

from pathlib import Path

import pytest

from tests.support.shared import SHARED

TESTS = Path(__file__).parent
# Whole files and folders that `make test` leaves to `make test-all`. A single test uses the marker `slow`.
SLOW = (
    "checks/test_harmless.py",
    "cluster",
    "scenarios",
    "mcp/test_real_incident.py",
    "release/test_mixed_versions.py",
    "release/test_released_state.py",
    "report/test_html_browser.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(item.path.is_relative_to(TESTS / name) for name in SLOW):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("real_dumps") and SHARED.is_dir():
        report.outcome, report.longrepr = "failed", f"skipped although {SHARED} is there: {report.longrepr[-1]}"
    return report
