"""Reports of real NCCL dumps, which hold only unfinished entries and no frames."""

import pytest

from stallwatch.diagnosis import diagnose
from tests.report.page import page_of
from tests.support.dumps import load_folder
from tests.support.incidents import incident_of
from tests.support.shared import real_dumps


@pytest.mark.real_dumps
@pytest.mark.parametrize(
    ("name", "injected"), [("nvrx_gpu_error_1st", ["rank 12", "rank 14"]), ("nvrx_lock_gil_1st", ["rank 9", "rank 14"])]
)
def test_the_waits_lead_to_the_injected_ranks_and_no_cell_is_called_odd(name, injected):
    evidence = load_folder(real_dumps(name)).evidence
    page = page_of(incident_of(evidence, diagnose(evidence)), evidence)
    assert [node.one("title").text for node in page.all(".node") if ".culprit" in node.names()] == injected
    assert page.one(".grid").all(".outstanding")
    assert not page.all(".odd")
