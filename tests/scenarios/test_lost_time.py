"""The sums agree with the known lengths of planted hangs."""

import pytest

from tests.scenarios.backends import GLOO
from tests.scenarios.lost_time import check_lost_time


@pytest.mark.exhaustive  # CI runs the same check on NCCL
@pytest.mark.parametrize("restarts", [True, False])
def test_the_sum_is_within_a_tenth_of_the_planted_hang(tmp_path, restarts):
    check_lost_time(tmp_path, GLOO, restarts)
