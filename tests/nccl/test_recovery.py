"""`--on-incident recover` on torch's two NCCL backends."""

import pytest

from tests.scenarios.backends import ON_RIG
from tests.scenarios.recovery import check_a_mismatch, check_a_passing_stall


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
@pytest.mark.parametrize("backend", ON_RIG, ids=str)
@pytest.mark.parametrize("check", [check_a_passing_stall, check_a_mismatch])
def test_recover(tmp_path, backend, check):
    check(tmp_path, backend=backend)
