"""The report in real Chromium, opened from a file as its reader would."""

import pytest

from stallwatch.diagnosis import diagnose
from stallwatch.report.html import render_report
from tests.support.browser import LOWEST_CONTRAST, MIN_CONTRAST, PATIENCE_MS, PHONE, SIDEWAYS, chromium
from tests.support.dumps import load_folder
from tests.support.incidents import everything, incident_of, mismatch
from tests.support.shared import real_dumps

MARKUP = "</title><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and afterwards checks that it asked for nothing and caused no complaint."""
    file = tmp_path / "report.html"
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.set_default_timeout(PATIENCE_MS)
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def open_report(incident, evidence):
        file.write_text(render_report(incident, evidence), encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield open_report
    page.close()
    assert requests == [file.as_uri()]
    assert complaints == []


def test_at_1024_ranks_the_verdict_and_the_odd_cell_are_on_the_first_screen(show):
    page = show(*mismatch(1024, entries=200, culprit=517))
    assert page.inner_text("h1") == "Rank 517 made a different call"
    odd = page.locator(".grid .odd")
    assert odd.count() == 1
    box = odd.bounding_box()
    assert box["x"] + box["width"] < 1280
    assert box["y"] + box["height"] < 900
    assert odd.evaluate("cell => getComputedStyle(cell, '::before').content") == '"≠"'


def test_markup_in_a_job_name_file_name_or_source_line_shows_as_text(show):
    page = show(*everything(MARKUP))
    assert page.locator("img").count() == 0
    assert page.inner_text(".job") == f"job{MARKUP}"
    assert f"/srv/file{MARKUP}0.py:2" in page.inner_text(".own")
    assert f"source{MARKUP}" in page.inner_text(".here")


def test_a_folded_group_opens_on_a_click(show):
    group = show(*mismatch()).locator(".group").nth(1)
    assert not group.locator(".grid").is_visible()
    group.locator("summary").click()
    assert group.locator(".grid").is_visible()


@pytest.mark.parametrize("width", [390, 1280])
def test_long_names_do_not_widen_the_page(show, width):
    page = show(*everything("W" * 300))
    page.set_viewport_size({"width": width, "height": 900})
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_text_is_legible_in_light_and_dark(show):
    page = show(*everything(world_size=10))
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        contrast, where = page.evaluate(LOWEST_CONTRAST)
        assert contrast >= MIN_CONTRAST, (scheme, where)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


@pytest.fixture
def real_evidence():
    """A fixture, so that without the dumps a test is skipped before `show` has begun to expect a page."""
    return load_folder(real_dumps("nvrx_lock_gil_2nd")).evidence


@pytest.mark.real_dumps
def test_on_a_phone_a_real_nccl_report_shows_the_fault_without_scrolling_sideways(real_evidence, show):
    page = show(incident_of(real_evidence, diagnose(real_evidence)), real_evidence)
    page.set_viewport_size({"width": PHONE, "height": 850})
    box = page.locator(".grid .focus").bounding_box()
    assert box["x"] + box["width"] < PHONE
    assert [each for each in page.evaluate(SIDEWAYS) if isinstance(each, str) and each != "grid"] == []
