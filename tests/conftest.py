"""Sorts the tests into the quick set and the rest, and keeps the tests on real dumps from being skipped unnoticed.

It also keeps the tests away from any stallwatch that they did not start.
"""

import os
import tempfile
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


@pytest.fixture(scope="session", autouse=True)
def private_sockets():
    """A command without --http asks every socket that it finds, so this run has a folder of sockets to itself."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        os.chmod(folder, 0o1777)  # some tests start processes as other users
        patch.setenv("STALLWATCH_TMPDIR", folder)
        patch.setattr("stallwatch.service.sockets.SYSTEM_SOCKET", f"{folder}/no-agent.sock")
        yield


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
