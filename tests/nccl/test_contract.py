"""The rig itself, and the contract of backends on it."""

import pytest

from tests.hook import contract
from tests.scenarios.backends import ON_RIG, RIG
from tests.scenarios.harness import Started

pytestmark = pytest.mark.parametrize("backend", ON_RIG, ids=str)


def test_the_rig_passes_its_own_checks(tmp_path, backend):
    with Started(backend.command(RIG.with_name("selftest.py"), ranks=3), tmp_path, "job", backend.environment()) as job:
        assert job.wait() == 0, job.stderr


def test_the_backend_keeps_the_contract(tmp_path, backend):
    contract.check(tmp_path, backend)
