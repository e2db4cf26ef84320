"""The end of a job's log, on torch's two NCCL backends."""

import pytest

from tests.scenarios.backends import ON_RIG
from tests.scenarios.job_log import CASES, check_log


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ON_RIG, ids=str)
@pytest.mark.parametrize(("name", "culprit", "has_line", "way"), CASES)
def test_the_end_of_the_log_names_the_culprit(tmp_path, backend, name, culprit, has_line, way):
    check_log(tmp_path, backend, name, culprit, has_line, way)
