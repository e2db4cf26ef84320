"""Lost time, the pages and the report for live jobs on torch's two NCCL backends."""

import pytest

from tests.scenarios.backends import ON_RIG
from tests.scenarios.lost_time import check_lost_time
from tests.support.browser import PHONE, check_layout, site_on

CASES = [
    pytest.param(backend, restarts, marks=[] if (backend, restarts) == (ON_RIG[0], True) else [pytest.mark.exhaustive])
    for backend in ON_RIG
    for restarts in (True, False)
]


@pytest.mark.parametrize(("backend", "restarts"), CASES, ids=str)
def test_a_planted_hang_is_counted_and_its_job_and_report_fit_a_phone(tmp_path, backend, restarts):
    with site_on(tmp_path, check_lost_time(tmp_path, backend, restarts)) as site:
        page = site.open("jobs/sft")
        assert page.locator("#attempts tbody tr").count() == 1 + restarts
        assert page.locator("#steps polyline").count() == 1
        check_layout(page, f"job-{backend}")
        for link in ("#incidents tbody a", "text=Open the report"):
            site.follow(link)
        assert page.inner_text("h1") == "The job is waiting for rank 1"
        assert page.locator("#verdict .listing").count() == 1
        check_layout(page, f"report-{backend}")
        page.set_viewport_size({"width": PHONE, "height": 850})
        box = page.locator(".grid .focus").bounding_box()
        assert box["x"] + box["width"] < PHONE
